"""How each of JAX's primitives is written in the operations of a `Program`.

To support another primitive, add one line to one of the two tables at the end of this file:

- `FORMULAS`, if it acts on each element and can be written with the `Elementwise` operations.
- `RULES`, if it needs its parameters or its operands' shapes.

ONNX, C and the FMU then all have it. Add an example to `tests/export/test_program.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Protocol, get_args

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Shaped

from rollcast.export import indexing
from rollcast.export.jaxprs import dtype_of, shape_of
from rollcast.export.program import Builder, Cells, Elementwise, Operand, cells_of


class Op(Protocol):
    """`Builder.elementwise`, in which the formulas are written."""

    def __call__(self, kind: Elementwise, *operands: Operand) -> Cells: ...


def rewrite(builder: Builder, equation: JaxprEqn, operands: list[Cells]) -> list[Cells]:
    """Add the nodes that compute an equation, and return its results."""
    name = equation.primitive.name
    shapes = [shape_of(variable) for variable in equation.outvars]
    if _only_moves(name):
        return _move(equation, operands)
    if _is_bitwise(equation):
        return [builder.unsupported(f"{name} on whole numbers", shapes[0])]
    if name in RULES:
        return [RULES[name](builder, equation, *operands).reshape(shapes[0])]
    if name in FORMULAS:
        return [FORMULAS[name](builder.elementwise, *operands).reshape(shapes[0])]
    for kind in get_args(Elementwise):
        if kind == name:
            return [builder.elementwise(kind, *operands).reshape(shapes[0])]
    return [builder.unsupported(name, shape) for shape in shapes]


def evaluate(
    equation: JaxprEqn, operands: Sequence[Shaped[np.ndarray, "..."]]
) -> list[Shaped[np.ndarray, "..."]]:
    """Return what JAX makes of an equation with ordinary arrays as its operands."""
    results = equation.primitive.bind(*operands, **equation.params)
    if not equation.primitive.multiple_results:
        results = [results]
    return [np.asarray(result) for result in results]


def select(builder: Builder, index: Cells, cases: Sequence[Operand]) -> Cells:
    """Return `cases[index]`, element by element."""
    chosen = cells_of(cases[0])
    for number, case in enumerate(cases[1:]):
        is_later = builder.elementwise("lt", number, index) if number else index
        chosen = builder.elementwise("select", is_later, case, chosen)
    return chosen


def _only_moves(name: str) -> bool:
    return name in {
        *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "split", "pad"),
        *("concatenate", "stack", "unstack", "tile", "stop_gradient", "copy", "stage"),
    }


def _is_bitwise(equation: JaxprEqn) -> bool:
    """The rules for logic hold for truth values. On whole numbers, JAX works bit by bit."""
    is_logic = equation.primitive.name in ("and", "or", "xor", "not", "reduce_or", "reduce_and")
    return is_logic and dtype_of(equation.outvars[0]).kind != "b"


def _move(equation: JaxprEqn, operands: list[Cells]) -> list[Cells]:
    """Rearrange cells: JAX moves each element's place among all the operands, and they follow."""
    pool = np.concatenate([cells.ravel() for cells in operands])
    starts = accumulate((cells.size for cells in operands), initial=0)
    places = [
        np.arange(start, start + cells.size, dtype=np.int32).reshape(cells.shape)
        for start, cells in zip(starts, operands, strict=False)
    ]
    return [pool[moved] for moved in evaluate(equation, places)]


def _select_n(builder: Builder, equation: JaxprEqn, index: Cells, *cases: Cells) -> Cells:
    return select(builder, index, cases)


def _convert(builder: Builder, equation: JaxprEqn, a: Cells) -> Cells:
    op = builder.elementwise
    before, after = dtype_of(equation.invars[0]).kind, dtype_of(equation.outvars[0]).kind
    if after == "b" and before != "b":
        return FORMULAS["ne"](op, a, 0)
    if after in "iu" and before == "f":
        return op("mul", op("sign", a), op("floor", op("abs", a)))
    return a


def _divide(builder: Builder, equation: JaxprEqn, a: Cells, b: Cells) -> Cells:
    """Of whole numbers, the quotient is rounded towards 0."""
    op = builder.elementwise
    if dtype_of(equation.outvars[0]).kind == "f":
        return op("div", a, b)
    return op("div", op("sub", a, op("rem", a, b)), b)


def _round(builder: Builder, equation: JaxprEqn, a: Cells) -> Cells:
    op = builder.elementwise
    if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return op("round", a)
    return op("mul", op("sign", a), op("floor", op("add", op("abs", a), 0.5)))


def _integer_power(builder: Builder, equation: JaxprEqn, a: Cells) -> Cells:
    if equation.params["y"] == 2:
        return builder.elementwise("mul", a, a)
    return builder.elementwise("pow", a, equation.params["y"])


def _dot(builder: Builder, equation: JaxprEqn, a: Cells, b: Cells) -> Cells:
    (a_summed, b_summed), (a_batch, b_batch) = equation.params["dimension_numbers"]
    left, right = _rows(a, a_summed, a_batch), _rows(b, b_summed, b_batch)
    # The result's axes are the batch's, then a's own, and then b's own.
    a_own = range(len(a_batch), left.ndim - 1)
    right = np.expand_dims(right, tuple(a_own))
    return builder.row_products(
        np.expand_dims(left, tuple(range(a_own.stop, right.ndim - 1))), right
    )


def _convolve(builder: Builder, equation: JaxprEqn, signal: Cells, kernel: Cells) -> Cells:
    """Each output is a dot product of the kernel with some elements of the signal.

    JAX shows which: it convolves the signal's places, counted from 1, with each unit kernel.
    """
    own_places = np.arange(1, signal.size + 1, dtype=np.float32).reshape(signal.shape)
    unit_kernels = np.eye(kernel.size, dtype=np.float32).reshape(-1, *kernel.shape)
    met = [evaluate(equation, [own_places, unit])[0].ravel() for unit in unit_kernels]
    places = np.transpose(met).astype(int)  # 0 where an element of the kernel meets nothing
    left = np.append(cells_of(0), signal)[places]
    return builder.row_products(left, np.broadcast_to(kernel.ravel(), left.shape))


def _sum(builder: Builder, equation: JaxprEqn, a: Cells) -> Cells:
    return builder.row_sums(_rows_to_reduce(equation, a))


def _any(builder: Builder, equation: JaxprEqn, a: Cells) -> Cells:
    return builder.elementwise("le", 1, _sum(builder, equation, a))


def _all(builder: Builder, equation: JaxprEqn, a: Cells) -> Cells:
    rows = _rows_to_reduce(equation, a)
    return builder.elementwise("le", rows.shape[-1], builder.row_sums(rows))


def _fold(kind: Elementwise, builder: Builder, equation: JaxprEqn, a: Cells) -> Cells:
    return _by_halves(kind, builder, _rows_to_reduce(equation, a))


def _by_halves(kind: Elementwise, builder: Builder, rows: Cells) -> Cells:
    """Reduce the last axis, with a node for each time that it is halved."""
    while half := rows.shape[-1] // 2:
        pairs = builder.elementwise(kind, rows[..., :half], rows[..., half : 2 * half])
        rows = np.concatenate([pairs, rows[..., 2 * half :]], axis=-1)
    return rows[..., 0]


def _place_of_extreme(kind: Elementwise, builder: Builder, equation: JaxprEqn, a: Cells) -> Cells:
    """Return the first place that holds the extreme or, as in JAX, a NaN."""
    op, rows = builder.elementwise, _rows_to_reduce(equation, a)
    extremes = _by_halves(kind, builder, rows)[..., None]
    is_extreme = op("max", op("eq", rows, extremes), _is_nan(op, rows))
    places = op("select", is_extreme, np.arange(rows.shape[-1]), rows.shape[-1])
    return _by_halves("min", builder, places)


def _running(
    kind: Elementwise, builder: Builder, equation: JaxprEqn, a: Cells, few: int = 16
) -> Cells:
    axis, direction = equation.params["axis"], -1 if equation.params["reverse"] else 1
    rows, op = np.moveaxis(a, axis, 0)[::direction], partial(builder.elementwise, kind)
    if len(rows) <= few:
        totals = np.stack([cells_of(total) for total in accumulate(rows, op)])
    else:
        _, later = builder.loop(
            len(rows) - 1, lambda total, row: [op(*total, *row)] * 2, [rows[0]], [rows[1:]]
        )
        totals = np.concatenate([rows[:1], later])
    return np.moveaxis(totals[::direction], 0, axis)


def _rows_to_reduce(equation: JaxprEqn, cells: Cells) -> Cells:
    """Return a row for each element of a reduction's result."""
    return _rows(cells, equation.params["axes"])


def _rows(cells: Cells, reduced: Sequence[int], first: Sequence[int] = ()) -> Cells:
    """Return the cells with the axes `first` in front, and those `reduced` as one last axis."""
    kept = [*first, *(axis for axis in range(cells.ndim) if axis not in (*first, *reduced))]
    return cells.transpose([*kept, *reduced]).reshape(*(cells.shape[axis] for axis in kept), -1)


def _is_nan(op: Op, a: Cells) -> Cells:
    return op("sub", 1, op("eq", a, a))


def _atan2(op: Op, y: Cells, x: Cells) -> Cells:
    slope = op("select", op("eq", y, 0), 0, op("div", y, x))
    half_turn = op("select", op("lt", y, 0), -np.pi, np.pi)
    return op("add", op("atan", slope), op("select", op("lt", x, 0), half_turn, 0))


def _polynomial(op: Op, x: Cells, *coefficients: Cells) -> Cells:
    """Horner's rule. The constant term comes first."""
    *lower, total = np.broadcast_arrays(x, *coefficients)[1:]
    for coefficient in reversed(lower):
        total = op("add", op("mul", total, x), coefficient)
    return total


# Each takes an `Op` and the operands. A primitive that is itself `Elementwise` needs no line.
FORMULAS: dict[str, Callable[..., Cells]] = {
    "add_any": lambda op, a, b: op("add", a, b),
    "and": lambda op, a, b: op("mul", a, b),
    "or": lambda op, a, b: op("max", a, b),
    "xor": lambda op, a, b: op("abs", op("sub", a, b)),
    "not": lambda op, a: op("sub", 1, a),
    "gt": lambda op, a, b: op("lt", b, a),
    "ge": lambda op, a, b: op("le", b, a),
    "ne": lambda op, a, b: op("sub", 1, op("eq", a, b)),
    # `interp` and `searchsorted` compare in a total order, in which NaN comes last.
    "le_to": lambda op, a, b: op("max", op("le", a, b), _is_nan(op, b)),
    "lt_to": lambda op, a, b: op("sub", 1, FORMULAS["le_to"](op, b, a)),
    "is_finite": lambda op, a: op("lt", op("abs", a), np.inf),
    "ceil": lambda op, a: op("neg", op("floor", op("neg", a))),
    "clamp": lambda op, low, a, high: op("min", op("max", a, low), high),
    "square": lambda op, a: op("mul", a, a),
    "one_minus_square": lambda op, a: op("mul", op("add", 1, a), op("sub", 1, a)),
    "fma": lambda op, a, b, c: op("add", op("mul", a, b), c),
    "fmuladd": lambda op, a, b, c: op("add", op("mul", a, b), c),
    "rsqrt": lambda op, a: op("div", 1, op("sqrt", a)),
    "cbrt": lambda op, a: op("mul", op("sign", a), op("pow", op("abs", a), 1 / 3)),
    "log2": lambda op, a: op("div", op("log", a), np.log(2)),
    "log1p": lambda op, a: op("log", op("add", a, 1)),
    "exp2": lambda op, a: op("pow", 2, a),
    "expm1": lambda op, a: op("sub", op("exp", a), 1),
    "logistic": lambda op, a: op("div", 1, op("add", 1, op("exp", op("neg", a)))),
    "erfc": lambda op, a: op("sub", 1, op("erf", a)),
    "atan2": _atan2,
    "polynomial": _polynomial,
}

# Each takes the builder, the equation and the operands, and returns the one result in any shape.
RULES: dict[str, Callable[..., Cells]] = {
    "select_n": _select_n,
    "convert_element_type": _convert,
    "div": _divide,
    "round": _round,
    "integer_pow": _integer_power,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "reduce_sum": _sum,
    "reduce_or": _any,
    "reduce_and": _all,
    "reduce_max": partial(_fold, "max"),
    "reduce_min": partial(_fold, "min"),
    "reduce_prod": partial(_fold, "mul"),
    "argmax": partial(_place_of_extreme, "max"),
    "argmin": partial(_place_of_extreme, "min"),
    "cumsum": partial(_running, "add"),
    "cumprod": partial(_running, "mul"),
    "cummax": partial(_running, "max"),
    "cummin": partial(_running, "min"),
    "gather": indexing.gather,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "scatter": partial(indexing.scatter, None),
    "scatter-add": partial(indexing.scatter, "add"),
    "scatter-sub": partial(indexing.scatter, "sub"),
    "scatter-mul": partial(indexing.scatter, "mul"),
    "scatter-max": partial(indexing.scatter, "max"),
    "scatter-min": partial(indexing.scatter, "min"),
}
