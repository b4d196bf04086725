"""Makes jaxtyping's checks cheap. Import it before any module of rollcast.

Its import hook builds a checker for each function that is defined, which for a nested function is
at every call of the outer one. Here those go unchecked, and the rest get theirs when first needed.
"""

import functools
import inspect

import jaxtyping

_jaxtyped = jaxtyping.jaxtyped


def _lazily(*, typechecker):
    def decorate(function):
        if not inspect.isfunction(function):
            return _jaxtyped(function, typechecker=typechecker)
        if "<locals>" in function.__qualname__:
            return function
        checked = functools.cache(lambda: _jaxtyped(function, typechecker=typechecker))

        @functools.wraps(function)
        def call(*arguments, **keywords):
            chosen = function if jaxtyping.config.jaxtyping_disable else checked()
            return chosen(*arguments, **keywords)

        return call

    return decorate


jaxtyping.jaxtyped = _lazily
