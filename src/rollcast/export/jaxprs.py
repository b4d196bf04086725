"""What a JAX equation holds: its shapes, and the inner functions of calls, branches and loops.

JAX renames the parameters of its primitives between versions. So the layout of an equation is
worked out from its shapes, and only the keywords of `jax.lax.scan` are read by name.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import Shaped

Variable = Var | Literal


class Function(NamedTuple):
    """A traced function: its equations, and the values of its constant variables."""

    jaxpr: Jaxpr
    constants: list[Shaped[np.ndarray, "..."]]


class Scan(NamedTuple):
    """A scan, whose operands are the constants, the carry, and the arrays that are scanned."""

    body: Function
    n_constants: int
    n_carried: int
    length: int
    direction: int  # −1 if it goes from the last row to the first, and otherwise 1


class While(NamedTuple):
    """A while loop, whose operands are the condition's constants, the body's, and the carry."""

    condition: Function
    body: Function
    n_condition_constants: int


def function_of(traced: Any) -> Function:
    """Unwrap a jaxpr. Some versions of JAX keep it and its constants in a second object."""
    jaxpr = traced if hasattr(traced, "constvars") else traced.jaxpr
    return Function(jaxpr, [np.asarray(value) for value in getattr(traced, "consts", ())])


def shape_of(variable: Variable) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def dtype_of(variable: Variable) -> np.dtype[np.generic]:
    return getattr(variable.aval, "dtype", np.dtype(float))


def inner_functions(equation: JaxprEqn) -> dict[str, Function]:
    """Return the functions among the equation's parameters, each under its place there."""
    return {
        jax.tree_util.keystr(path): function_of(value)
        for path, value in jax.tree.leaves_with_path(dict(equation.params))
        if hasattr(value, "eqns")
    }


def called(equation: JaxprEqn) -> Function | None:
    """Return the function that the equation just calls, as `jit` and `custom_jvp` do, if any."""
    functions = list(inner_functions(equation).values())
    if len(functions) != 1 or is_scan(equation):
        return None
    inner = functions[0].jaxpr
    takes_the_same = _shapes(equation.invars) == _shapes(inner.invars)
    gives_the_same = _shapes(equation.outvars) == _shapes(inner.outvars)
    return functions[0] if takes_the_same and gives_the_same else None


def is_scan(equation: JaxprEqn) -> bool:
    return {"length", "reverse"} <= equation.params.keys()


def scan_of(equation: JaxprEqn) -> Scan:
    """Return a scan's layout. What is scanned or stacked has one more axis outside the body."""
    (body,) = inner_functions(equation).values()
    n_carried = _count_alike(equation.outvars, body.jaxpr.outvars)
    n_constants = _count_alike(equation.invars, body.jaxpr.invars) - n_carried
    direction = -1 if equation.params["reverse"] else 1
    return Scan(body, n_constants, n_carried, equation.params["length"], direction)


def while_of(equation: JaxprEqn) -> While:
    functions = inner_functions(equation)
    (body,) = (function for place, function in functions.items() if "body" in place)
    (condition,) = (function for place, function in functions.items() if "body" not in place)
    return While(condition, body, len(condition.jaxpr.invars) - len(equation.outvars))


def _shapes(variables: Sequence[Variable]) -> list[tuple[int, ...]]:
    return [shape_of(variable) for variable in variables]


def _count_alike(outer: Sequence[Variable], inner: Sequence[Variable]) -> int:
    return sum(a == b for a, b in zip(_shapes(outer), _shapes(inner), strict=True))
