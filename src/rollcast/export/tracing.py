"""From a JAX function to a `Program`, by running its equations on cells in place of numbers.

Calls are inlined, the body of a loop is traced once, and whatever depends on no input is computed
here and now. Every other equation goes to `primitives.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, Float, Shaped

from rollcast.core.errors import RollcastError
from rollcast.export import jaxprs, primitives
from rollcast.export.jaxprs import Function, Variable
from rollcast.export.program import (
    CELL,
    Builder,
    Cells,
    Program,
    Step,
    cells_of,
    every_node,
    is_number,
)

UNROLLED = 3  # the most steps of a loop that is written out

Value = Shaped[np.ndarray, "..."]  # cells if it depends on an input, and else an ordinary array


class _VaryingCountError(RollcastError):
    """The number of a while loop's steps is not known when the program is written."""


def program_of(
    function: Callable[..., Sequence[Array | float]], *arguments: Float[np.ndarray, "..."]
) -> Program:
    """Return the program of a function that takes arrays like `arguments`, and gives arrays."""
    builder = Builder()
    inputs = [builder.node("input", argument.shape) for argument in arguments]
    traced = jaxprs.function_of(jax.make_jaxpr(function)(*arguments))
    program = builder.program(_run(builder, traced, inputs))
    for number, _ in every_node(program.nodes):
        if name := builder.unsupported_names.get(number):
            raise RollcastError(
                f"this run cannot be exported: it computes with JAX's {name}, for which export has "
                "no rule. Write that part of the model or controller with other functions of "
                "jax.numpy, or add a rule to rollcast/export/primitives.py"
            )
    return program


def _run(builder: Builder, function: Function, arguments: Sequence[Value]) -> list[Value]:
    jaxpr = function.jaxpr
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*function.constants, *arguments], strict=True))

    def read(variable: Variable) -> Value:
        value = np.asarray(variable.val if isinstance(variable, Literal) else values[variable])
        if _varies(value) and not is_number(value):
            return value
        return (value["number"] if _varies(value) else value).astype(jaxprs.dtype_of(variable))

    for equation in jaxpr.eqns:
        results = _apply(builder, equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(builder: Builder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    name = equation.primitive.name
    shapes = [jaxprs.shape_of(variable) for variable in equation.outvars]
    if not any(np.prod(shape) for shape in shapes):
        return [np.zeros(shape) for shape in shapes]
    is_known = not any(map(_varies, operands))
    if jaxprs.is_scan(equation) or name == "while":
        if is_known:
            return primitives.evaluate(equation, operands)
        return (_while if name == "while" else _scan)(builder, equation, operands)
    if name == "cond":
        return _branch(builder, equation, operands)
    expansion = None if is_known else _expansion_of(equation)
    if expansion is not None:
        trace = jax.make_jaxpr(partial(expansion, **equation.params))
        traced = trace(*(variable.aval for variable in equation.invars))
        return _run(builder, jaxprs.function_of(traced), operands)
    if name == "select_n" and not _varies(operands[0]) and np.ptp(operands[0].astype(int)) == 0:
        index, *cases = operands
        return [cases[int(index.flat[0])]]
    inner = jaxprs.called(equation)
    if inner is not None:
        return _run(builder, inner, operands)
    if is_known:
        return primitives.evaluate(equation, operands)
    return primitives.rewrite(builder, equation, [cells_of(operand) for operand in operands])


def _expansion_of(equation: JaxprEqn) -> Callable[..., object] | None:
    """Return the function that writes a primitive in terms of simpler ones, if there is one."""
    name = equation.primitive.name
    if name == "call_hi_primitive":  # as which newer versions of JAX trace `searchsorted`
        return equation.primitive.to_lojax
    if name == "custom_jvp_call":
        called = jaxprs.called(equation)
        # In the derivative of erf, newer versions work out exp(−x²) from a number's bits.
        if called is not None and called.jaxpr.debug_info.func_name.lstrip("_") == "exp_neg_sq":
            return lambda x, **parameters: jax.numpy.exp(-(x**2))
    # Diffrax's solvers use these primitives of Equinox.
    if name in ("maybe_set", "nonbatchable", "select_if_vmap", "vprim"):
        return equation.primitive.impl
    return None


def _branch(builder: Builder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """Run a `cond`. If an input picks the branch, all are run, so that a step's work is fixed."""
    branches = list(jaxprs.inner_functions(equation).values())
    index, *arguments = operands
    if not _varies(index):
        return _run(builder, branches[int(index)], arguments)
    results = [_run(builder, branch, arguments) for branch in branches]
    return [primitives.select(builder, index, cases) for cases in zip(*results, strict=True)]


def _scan(builder: Builder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    scan, first = jaxprs.scan_of(equation), len(builder.nodes)
    constants, rest = operands[: scan.n_constants], operands[scan.n_constants :]
    initial = rest[: scan.n_carried]
    scanned = [rows[:: scan.direction] for rows in rest[scan.n_carried :]]

    def step(carry: list[Value], rows: list[Value]) -> list[Value]:
        builder.open_scans += 1
        try:
            return _run(builder, scan.body, [*constants, *carry, *rows])
        finally:
            builder.open_scans -= 1

    looped = results = _as_loop(builder, scan.length, step, initial, scanned)
    if results is None:
        stacked = equation.outvars[scan.n_carried :]
        carry, stacks = initial, [np.zeros(jaxprs.shape_of(rows), CELL) for rows in stacked]
        for number in range(scan.length):
            found = step(carry, [rows[number] for rows in scanned])
            carry = found[: scan.n_carried]
            for stack, row in zip(stacks, found[scan.n_carried :], strict=True):
                stack[number] = cells_of(row)
        results = [*carry, *stacks]
    results[scan.n_carried :] = [rows[:: scan.direction] for rows in results[scan.n_carried :]]
    if looped:  # a result may depend on no input though others do, as a linear model's Jacobian
        known = [
            place
            for place, cells in enumerate(results)
            if not is_number(cells) and not builder.reads_before(cells, first)
        ]
        for place, value in zip(known, _some_results(equation, operands, known), strict=True):
            results[place] = value
    return results


def _some_results(equation: JaxprEqn, operands: list[Value], places: list[int]) -> list[Value]:
    """Return those results of an equation, which depend on no operand that varies."""

    def chosen(*arrays: Array) -> list[Array]:
        results = equation.primitive.bind(*arrays, **equation.params)
        return [results[place] for place in places]

    arrays = [
        value["number"].astype(jaxprs.dtype_of(variable)) if _varies(value) else value
        for value, variable in zip(operands, equation.invars, strict=True)
    ]
    return [np.asarray(result) for result in jax.jit(chosen)(*arrays)] if places else []


def _while(builder: Builder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """It is unrolled first, which shows its length and the results that depend on no input."""
    loop = jaxprs.while_of(equation)
    n_constants = len(operands) - len(equation.outvars)
    condition_constants = operands[: loop.n_condition_constants]
    body_constants = operands[loop.n_condition_constants : n_constants]

    def step(carry: list[Value], rows: list[Value]) -> list[Value]:
        return _run(builder, loop.body, [*body_constants, *carry])

    carry, length = operands[n_constants:], 0
    while True:
        (goes_on,) = _run(builder, loop.condition, [*condition_constants, *carry])
        if _varies(goes_on):
            raise _VaryingCountError(
                "this run cannot be exported: it has a while loop that takes a varying number of "
                "steps, as the solver of stiff equations does. A loop of your own needs a fixed "
                "count, as in jax.lax.scan"
            )
        if not goes_on:
            break
        carry, length = step(carry, []), length + 1
    looped = _as_loop(builder, length, step, operands[n_constants:], []) or carry
    return [new if _varies(old) else old for old, new in zip(carry, looped, strict=True)]


def _as_loop(
    builder: Builder, length: int, step: Step, initial: list[Value], scanned: list[Value]
) -> list[Cells] | None:
    """Return the results of a loop node, or None if the loop must be unrolled.

    A counter varies in a loop node, and is known in each unrolled step. So a body that sorts by it,
    or takes from it the length of an inner loop, can only be unrolled.
    """
    if length <= UNROLLED:
        return None
    first = len(builder.nodes)
    try:
        results = builder.loop(length, step, initial, scanned)
    except _VaryingCountError:
        return None
    own = {number for number in builder.needed(results, first) if number >= first}
    return results if own.isdisjoint(builder.unsupported_names) else None


def _varies(value: Value) -> bool:
    return value.dtype == CELL
