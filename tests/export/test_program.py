"""JAX's operations, as a controller or its guard may use them, give the same in C and ONNX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from programs import c_source, flat, in_c, in_onnx, unit_of

from rollcast import RollcastError

pytestmark = pytest.mark.usefixtures("unoptimised")
MATRIX = np.float32([[1, 2, 0, -1], [0.5, 0, 3, 1]])
INPUTS = np.float32(
    [[0.5, -2, 3, 0], [-1.5, 4, 0.25, 1], [np.nan, 1, -np.inf, 2], [2, np.nan, 1, 1]]
)


def scanned(x, reverse):
    """It has a constant, a carry that is as long as the scan, and an output that is an input."""

    def step(carry, row):
        return (0.5 * carry[0] + row * x[1], carry[1]), (carry[0].sum(), row)

    return lax.scan(step, (x, x[2]), x, reverse=reverse)


def counted(x):
    return lax.while_loop(lambda at: at[0] < 3, lambda at: (at[0] + 1, at[1] * x[0]), (0, x))[1]


def delay_lines(x):
    """The ways to keep the last few actions, and to read a model's state from them."""
    line = jnp.outer(x, x[:2])
    return [
        jnp.roll(line, 1, axis=0).at[0].set(x[:2]),
        jnp.concatenate([x[None, :2], line[:-1]]),
        line.at[1:].set(line[:-1]).at[0].add(1),
        line[np.array([3, 1]), np.arange(2)],
        jnp.clip(jnp.where(x > 0, x, 0) @ line, -5, 5),
        jnp.convolve(x, MATRIX[0, :2]),
        jnp.convolve(x, x[:3], "valid"),
    ]


def ring_buffers(x):
    """Places that depend on an input. `far` is out of bounds in two of the rows."""
    line, place = jnp.outer(x, x[:2]), jnp.int32(x[3])
    far = 5 * place - 1
    return [
        [x[place], x[far], line[(place - 3) % 4], jnp.asarray(MATRIX)[:, place], far // 2],
        [x.at[place].set(7), x.at[far].add(1), line.at[place].set(x[:2]), jnp.roll(x, place)],
        line[jnp.stack([place, 3 - place]), np.arange(2)],
        jnp.take(x, jnp.stack([place, far]), fill_value=9),
        line.at[far, place].get(mode="fill", fill_value=9),
        lax.dynamic_update_slice(x, x[:2], (far,)),
        jax.vmap(lambda row, at: row.at[at].multiply(2))(line.T, jnp.stack([place, far])),
    ]


def with_slopes(x):
    """Curves that a model's output may pass through, each with its derivative both ways."""
    knots, heights = np.float32([-1, 0.3, 1.5, 3.5]), np.float32([0, 2, 2.5, 4])
    curves = [
        lambda y: jnp.polyval(heights, y) + y**5,
        lambda y: jnp.interp(y, knots, heights),
        lambda y: jnp.tanh(y) + jax.nn.softplus(y) + jax.nn.sigmoid(y),
        lambda y: jnp.arctan(y) + jnp.arcsinh(y) + jax.scipy.special.erf(y),
    ]
    y = x[0]
    return [(jax.jvp(curve, [y], [1.0]), jax.grad(curve)(y)) for curve in curves]


OPERATIONS = {
    "delay lines": delay_lines,
    "ring buffers": ring_buffers,
    "curves": with_slopes,
    "tables": lambda x: [
        jnp.interp(x, MATRIX[1, 1:3], x[:2]),
        jnp.searchsorted(np.float32([-2, 0, 3]), x),
        jax.grad(lambda y: (y[np.array([0, 2, 0])] ** 2).sum())(x),
        jnp.take(x, np.array([1, 7]), fill_value=9),
    ],
    "functions": lambda x: [
        [f(x) for f in (jnp.tan, jnp.sinh, jnp.cosh, jnp.cbrt, jnp.exp2, lax.erfc, jnp.arccosh)],
        [f(x / 5) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh)],
        [jnp.arctan2(x, x[::-1]), x % 1.25, jnp.round(x), lax.round(x), x.argmax(), x.argmin()],
    ],
    "elementwise": lambda x: [jnp.sqrt(abs(x)), jnp.exp(x), jnp.log2(abs(x)), jnp.ceil(x)],
    "extremes": lambda x: [jnp.maximum(x, 1), jnp.minimum(1, x), jnp.clip(x, x[3], 2), jnp.sign(x)],
    "comparisons": lambda x: [x > 0, x >= 1, x != 1, jnp.isnan(x), jnp.isinf(x), jnp.isfinite(x)],
    "logic": lambda x: [(x > 0) & ~(x > 1), (x < 0) | (x > 2), (x > 0) ^ (x > 1)],
    "where": lambda x: [jnp.where(x > 0, x, -1), jnp.nan_to_num(x, posinf=9, neginf=-9)],
    "reductions": lambda x: [(x > 0).any(), (x > 0).all(), (x > 0).sum(), x.prod(), x.mean()],
    "running": lambda x: [x.cumsum(), lax.cummax(jnp.nan_to_num(x), reverse=True)],
    "products": lambda x: [MATRIX @ x, jnp.outer(x, x) @ x, jnp.trace(jnp.outer(x, x))],
    "moves": lambda x: [jnp.roll(x, 1), x[::-2], x.at[1].set(7), jnp.diag(x[:2]), jnp.tile(x, 2)],
    "derivatives": lambda x: [
        jax.jacfwd(function)(x[0])
        for function in (jnp.tanh, jnp.sin, jnp.exp, jnp.abs, jax.nn.silu)
    ],
    "scan": lambda x: [scanned(x, False), scanned(x, True), lax.map(jnp.tanh, x)],
    "loops": lambda x: [counted(x), lax.fori_loop(0, 2, lambda i, y: y + i * x, x)],
    "branches": lambda x: [
        lax.cond(x[3] > 0, jnp.cos, jnp.negative, x),
        lax.switch(jnp.int32(x[3]), [jnp.sin, jnp.square, jnp.abs], x),
    ],
    "calls": lambda x: [
        jax.checkpoint(jnp.sin)(x),
        jax.nn.relu(x),
        jax.jit(lambda y: MATRIX @ y)(x),
    ],
}


def everything(x):
    return [operation(x) for operation in OPERATIONS.values()]


@pytest.fixture(scope="module")
def unit():
    return unit_of(everything)


def in_jax(inputs):
    return np.array(jax.jit(jax.vmap(lambda x: flat(everything(x))))(inputs))


def test_onnx_computes_what_jax_does(unit):
    found = in_onnx(unit, INPUTS)
    np.testing.assert_allclose(found, in_jax(INPUTS), rtol=1e-5, atol=1e-6)


def test_c_computes_what_jax_does(unit, tmp_path):
    found = in_c(unit, INPUTS, tmp_path)
    read = np.where(np.isfinite(INPUTS), INPUTS, np.nan)  # as C reads an infinite input
    np.testing.assert_allclose(found, in_jax(read), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sort, "JAX's sort, .* add a rule to rollcast/export/primitives.py"),
        (lambda x: jnp.int32(x) & 2, "JAX's and on whole numbers"),
        (lambda x: lax.while_loop(lambda y: y > 1, jnp.sqrt, x[0]), "while loop .* fixed count"),
    ],
)
def test_an_operation_that_cannot_be_exported_is_named_with_its_fix(function, message):
    with pytest.raises(RollcastError, match=message):
        c_source(unit_of(function))


def test_an_operation_that_no_output_needs_is_no_obstacle():
    program = unit_of(lambda x: (jnp.sort(x), -x)[1]).program
    assert [node.kind for node in program.nodes.values()] == [*["input"] * 3, "neg", "copy"]
