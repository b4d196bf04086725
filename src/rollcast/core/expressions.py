"""Arithmetic that users write as text. Python parses it, and never evaluates it."""

import ast
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

from jaxtyping import Float

from rollcast.core.errors import RollcastError
from rollcast.core.scaling import Frame, Values
from rollcast.core.storable import storable

MAX_LENGTH, MAX_DEPTH = 500, 100
LARGEST, TINY = 3e38, 1e-20  # in float32

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_OF_ONE = ("sqrt", "exp", "log", "sin", "cos", "tanh", "abs", "sign")
_OF_SEVERAL = {"min": "minimum", "max": "maximum"}
_WORD = re.compile(r"[0-9][0-9A-Za-z_.]*|(`[^`]+`|[^\W\d]\w*)")
_ALLOWED = "only numbers, names, + - * / **, comparisons and functions are allowed"
_HINTS = {
    "^": "a power is written **",
    "`": "this backtick is not closed",
    "=": "equality is written ==",
    "−": "retype this minus sign",
}


@storable("expression")
@dataclass(frozen=True)
class Expression:
    """Checked as it is made. A name that is not one word goes between backticks."""

    text: str
    columns: tuple[int, ...] = ()  # where each of `names` is among the values
    # The result is centred and scaled by these.
    centre: float = 0.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        self._check(self._tree, 0)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(self._word, self._variables)))

    @cached_property
    def jumps(self) -> bool:
        nodes = list(ast.walk(self._tree))
        calls = [self._word(one.func) for one in nodes if isinstance(one, ast.Call)]
        return "sign" in calls or any(isinstance(one, ast.Compare) for one in nodes)

    def __call__(
        self, values: Float[Values, "*batch value"], guarded: bool = False
    ) -> Float[Any, "*batch"]:
        """If `guarded`, what is under a root or a logarithm stays above 0."""
        xp = values.__array_namespace__()
        result = (self._value(self._tree, values, xp, guarded) - self.centre) / self.scale
        return xp.broadcast_to(result, values.shape[:-1])

    def refusal(self, name: str, why: str) -> RollcastError:
        first = next(one for one in self._variables if self._word(one) == name)
        return self._error(first.col_offset, why)

    @cached_property
    def _tree(self) -> ast.expr:
        if len(self.text) > MAX_LENGTH:
            raise self._error(MAX_LENGTH, f"an expression is limited to {MAX_LENGTH} characters")
        # Names are masked, so that `in` and `T [°C]` are names too, and every place stays put.
        plain = _WORD.sub(lambda word: "_" * len(word[1]) if word[1] else word[0], self.text)
        plain = re.sub(r"\s", " ", plain)
        if stray := re.search(r"[^0-9A-Za-z_ .,()+\-*/<>=!]|(?<![<>=!])=(?!=)|//", plain):
            raise self._error(stray.start(), _HINTS.get(stray[0], _ALLOWED))
        if glued := re.search(r"(?<![\w.])(?>[\d.]+(?:[eE][+-]?\d+)?)[A-Za-z_]", plain):
            raise self._error(glued.end() - 1, "a product needs its *")
        indent = len(plain) - len(plain.lstrip())
        try:
            tree = ast.parse(plain[indent:], mode="eval").body
        except SyntaxError as error:
            place = indent + error.offset - 1 if error.offset else len(plain)
            raise self._error(place, error.msg.split(". ")[0]) from None
        for node in ast.walk(tree):
            if isinstance(node, ast.expr) and node.end_col_offset is not None:
                node.col_offset += indent
                node.end_col_offset += indent
        return tree

    @cached_property
    def _variables(self) -> list[ast.Name]:
        nodes = list(ast.walk(self._tree))
        called = [one.func for one in nodes if isinstance(one, ast.Call)]
        names = (one for one in nodes if isinstance(one, ast.Name) and one not in called)
        return sorted(names, key=lambda one: one.col_offset)

    def _check(self, node: ast.expr, depth: int) -> None:
        place = node.col_offset
        if depth > MAX_DEPTH:
            raise self._error(place, f"an expression is limited to a depth of {MAX_DEPTH}")
        match node:
            case ast.Constant(value=int() | float() as value):
                if value > LARGEST:
                    raise self._error(place, "this number is too large")
            case ast.Call(func=ast.Name() as function, args=arguments, keywords=[]):
                if (name := self._word(function)) not in (known := [*_OF_ONE, *_OF_SEVERAL]):
                    raise self._error(place, f"the functions are {', '.join(known)}")
                if (len(arguments) == 1) != (name in _OF_ONE) or not arguments:
                    wanted = "one argument" if name in _OF_ONE else "two arguments or more"
                    raise self._error(place, f"{name} takes {wanted}")
            case ast.BinOp(op=kind) | ast.UnaryOp(op=kind) if type(kind) in _OPERATORS:
                pass
            case ast.Name() | ast.Compare():
                pass
            case _:
                raise self._error(place, _ALLOWED)
        for part in _operands(node):
            self._check(part, depth + 1)

    def _value(self, node: ast.expr, values: Any, xp: Any, guarded: bool) -> Any:
        parts = [self._value(part, values, xp, guarded) for part in _operands(node)]
        if guarded and self._needs_positive(node):
            parts[0] = xp.where(parts[0] > TINY, parts[0], TINY)
        match node:
            case ast.Name():
                return values[..., self.columns[self.names.index(self._word(node))]]
            case ast.BinOp(op=kind) | ast.UnaryOp(op=kind):
                return _OPERATORS[type(kind)](*parts)
            case ast.Compare(ops=kinds):
                holds = (_OPERATORS[type(one)](*parts[i : i + 2]) for i, one in enumerate(kinds))
                return xp.asarray(reduce(operator.and_, holds), dtype=values.dtype)
            case ast.Call(func=function):
                if (name := self._word(function)) in _OF_ONE:
                    return getattr(xp, name)(*parts)
                return reduce(getattr(xp, _OF_SEVERAL[name]), parts)
        return xp.asarray(float(ast.literal_eval(node)), dtype=values.dtype)

    def _needs_positive(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(func=function):
                return self._word(function) in ("sqrt", "log")
            case ast.BinOp(op=ast.Pow(), right=power):
                size = power.operand if isinstance(power, ast.UnaryOp) else power
                return not isinstance(size, ast.Constant) or ast.literal_eval(size) % 1 != 0
        return False

    def _word(self, node: ast.expr) -> str:
        return self.text[node.col_offset : node.end_col_offset].strip("`")

    def _error(self, place: int, why: str) -> RollcastError:
        first = max(place - 50, 0)
        shown = re.sub(r"\s", " ", self.text[first : place + 30])
        return RollcastError(
            f"{why}, at character {place + 1}:\n    {shown}\n    {' ' * (place - first)}^"
        )


Expressions = tuple[Expression | None, ...]  # one for each value, or none at all


def in_place_of(
    fixed: Float[Values, "... value"], expressions: Expressions, signals: Any
) -> Float[Any, "... value"]:
    """`fixed`, but for the values that follow `signals`, if those are given."""
    if signals is None or not any(expressions):
        return fixed
    xp = signals.__array_namespace__()
    parts = [one(signals) if one else fixed[..., i] for i, one in enumerate(expressions)]
    return xp.stack(xp.broadcast_arrays(*parts), axis=-1)


def _operands(node: ast.expr) -> Sequence[ast.expr]:
    if isinstance(node, ast.Call):
        return node.args
    return [one for one in ast.iter_child_nodes(node) if isinstance(one, ast.expr)]


def scaled(expressions: Expressions, frame: Frame) -> Expressions:
    """`frame` has a column for each."""
    return tuple(
        one and replace(one, centre=frame.centre[i], scale=frame.scale[i])
        for i, one in enumerate(expressions)
    )
