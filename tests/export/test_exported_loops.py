"""Loops and large matrices give in C and ONNX what JAX does, from code that does not grow."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from jax import lax
from programs import c_source, flat, in_c, in_onnx, onnx_bytes, unit_of

from rollcast import RollcastError
from rollcast.core.linalg import matmul, matvec, vecmat
from rollcast.export.program import every_node

pytestmark = pytest.mark.usefixtures("unoptimised")
RNG = np.random.default_rng(0)
INPUTS = np.float32([[0.5, -0.2, 0.9, 0], [-0.7, 0.4, 0.25, 1], [0.3, np.nan, 0.1, 2]])
A = np.float32(RNG.normal(size=(4, 4)) / 3)
TALL = np.float32(RNG.normal(size=(70, 12)) / 8)


def matrix(x, rows, columns):
    """It varies, and has no symmetry."""
    return jnp.sin(x[0] * np.arange(1, rows + 1)[:, None] + x[2] * np.arange(columns) ** 1.5) / 4


def rollout(x, length=9, reverse=False):
    """It has constants, rows that are known and that vary, and a carry that starts as numbers."""

    def step(carry, rows):
        state, S = carry
        state = jnp.tanh(A @ state + rows[0] * x[1] + rows[1])
        S = (1 - state[:, None] ** 2) * matmul(jnp.asarray(A), S) + rows[0] / length
        return (state, S), (state[:2], S.T, rows[1], 2.0, x[0])

    rows = np.arange(length, dtype=np.float32), jnp.tile(x, (length, 1)).at[0].set(1)
    return lax.scan(step, (x, jnp.zeros((4, 5))), rows, reverse=reverse)


def exchanges(x):
    """Each next carry is an old one, a rearrangement of one, a number or a constant."""

    def step(carry, _):
        a, b, c, d, e, empty = carry
        return (b, a + d, jnp.roll(c, 1), 1.0, x[::-1], empty), (a, e)

    return lax.scan(step, (x[:2], x[2:], jnp.append(x, 3.0), x[0], x, x[:0]), length=7)


def nested(x, length=5):
    def outer(state, gain):
        def inner(total, row):
            return 0.5 * total + gain * row * state + jnp.cos(x), total[0]

        total, firsts = lax.scan(inner, state, jnp.outer(jnp.arange(length), state), reverse=True)
        return jnp.tanh(total), firsts

    return lax.scan(outer, x, jnp.linspace(0, 1, length))


def counted(x, length=6):
    count, power = lax.while_loop(
        lambda at: at[0] < length, lambda at: (at[0] + 1, jnp.sin(at[1] * at[0]) + x), (0, x)
    )
    return count, power, lax.fori_loop(0, length, lambda i, y: 0.5 * y + x[i % 4], x)


def inverse(x, size=12):
    """Gauss and Jordan's elimination, which reads and writes at its counter."""

    def pivot(k, H):
        row, column = H[k].at[k].set(1) / H[k, k], H[:, k]
        return (H.at[:, k].set(0) - jnp.outer(column, row)).at[k].set(row)

    G = matrix(x, 20, size)
    return lax.fori_loop(0, size, pivot, G.T @ G + jnp.eye(size))


def partly_known(x, length=8):
    """As in a linear model, the sensitivities depend on no input."""

    def step(carry, _):
        state, S = A @ carry[0], A @ carry[1] + 1
        return (state, S), (state, S)

    return lax.scan(step, (x, jnp.eye(4)), length=length)


def only_unrolled(x):
    """These bodies can be exported only where their counters are known."""
    return [
        lax.fori_loop(0, 5, lambda i, y: y * jnp.sort(jnp.cos(i * A[0])), x),
        lax.fori_loop(0, 5, lambda i, y: lax.fori_loop(0, i, lambda _, z: jnp.sin(z) + x, y), x),
        lax.scan(lambda y, _: (2 * y, y), x, length=0),
    ]


def products(x):
    G, v = matrix(x, 70, 12), matrix(x, 1, 70)[0]
    joined, cube = jnp.concatenate([jnp.eye(12), G, -G[:9]]), G.reshape(7, 10, 12)
    return [
        [matmul(G.T * v, G), G.T @ TALL, TALL.T @ G, TALL @ G[0], v @ TALL, matvec(G, G[1])],
        [joined.T @ joined, joined @ G[2], vecmat(joined[:, 3], joined), (G * TALL).sum(axis=0)],
        [jnp.einsum("bij,bkj->kbi", cube, cube[:, :3]), matmul(TALL.reshape(7, 10, 12), cube.mT)],
        [v @ np.sign(TALL), G.reshape(10, 84) @ G.ravel()[:84], G.reshape(42, 20) @ v[:20]],
        [matmul(cube, TALL[:12]), cube.sum(axis=(0, 2)), jnp.einsum("bij,bik->jk", cube, cube)],
    ]


def arrangements(x):
    G = matrix(x, 40, 24)
    return [
        [G.T + TALL[:40, 0], G[::-1, 3:17] * x[0], G.T.ravel() - G.ravel(), G[::2] * G[1::2]],
        [-jnp.hstack([G[:, :1], 2 * G, G[:, 5:9]]), -jnp.pad(G, 2), -G.at[7, 9].set(x[0])],
        [
            -G[SHUFFLED_ROWS],
            -G.ravel()[SHUFFLED],
            G + np.eye(40, 24),
            G * np.arange(960).reshape(40, 24),
        ],
        [G.max(axis=0), G.argmin(axis=1), G.cumsum(axis=0), lax.cummax(G, axis=1, reverse=True)],
    ]


def chains(x):
    """Elementwise results that are read twice, transposed, broadcast, in part, or in a loop."""
    G = matrix(x, 9, 9)
    a, b, c, d, e = (jnp.cos(gain * G) for gain in range(2, 7))
    looped = lax.fori_loop(0, 5, lambda i, y: jnp.tanh(y * d + i).T, d + 1)
    return [
        a * a.T,
        jnp.clip(b, -b, 0.5) * b,
        c[2:7] + 1,
        looped,
        e[0] * G,
        -e,
        1 * G + 0,
        1 / e[0],
    ]


def sparse_rows(x, length=40):
    """Each step takes a mix of two neighbours from a plan."""
    hats = np.maximum(1 - abs(np.linspace(0, 29, length)[:, None] - np.arange(30)), 0)
    rows = np.float32(hats[:, None] * [[1], [0]])
    return lax.scan(lambda y, row: (0.9 * y + row, y[:, 0]), matrix(x, 2, 30), rows)


SHUFFLED_ROWS, SHUFFLED = RNG.permutation(40), RNG.permutation(960)
CASES = {
    "forwards": rollout,
    "backwards": lambda x: rollout(x, reverse=True),
    "rows in pieces": lambda x: rollout(x, length=80),
    "exchanges": exchanges,
    "nested": nested,
    "counted": counted,
    "inverse": inverse,
    "partly known": partly_known,
    "only unrolled": only_unrolled,
    "clips": lambda x: lax.scan(lambda y, _: (jnp.clip(y + x, -1, 2), y), x, length=5),
    "sparse rows": sparse_rows,
    "chains": chains,
    "products": products,
    "arrangements": arrangements,
}


@pytest.mark.parametrize("case", CASES)
def test_c_and_onnx_compute_what_jax_does(case, tmp_path):
    unit = unit_of(CASES[case])
    wanted = jax.jit(jax.vmap(lambda x: flat(CASES[case](x))))(INPUTS)
    assert np.isfinite(wanted[:2]).all()
    np.testing.assert_allclose(in_c(unit, INPUTS, tmp_path), wanted, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(in_onnx(unit, INPUTS), wanted, rtol=1e-4, atol=1e-4)


def sizes(function):
    """Return the count of names and numbers in the C, and the bytes of the ONNX."""
    unit = unit_of(function)
    return np.array([len(re.findall(r"[\w.]+", c_source(unit))), len(onnx_bytes(unit))])


def summed(x, length):
    _, rows = lax.scan(lambda y, _: (jnp.tanh(A @ y), y), x, length=length)
    return lax.scan(lambda y, row: (y * row + x, None), x, rows, reverse=True)[0]


def loop_in_loop(x, length):
    return lax.fori_loop(0, length, lambda i, y: summed(y + i, length), x)


@pytest.mark.parametrize("function", [summed, loop_in_loop, counted])
def test_the_code_does_not_grow_with_the_length_of_a_loop(function):
    short, long = (sizes(lambda x, n=length: function(x, n)) for length in (70, 140))
    assert long == pytest.approx(short, rel=0.01)


@pytest.mark.parametrize("product", [matmul, jnp.matmul])
def test_a_product_needs_no_table_and_no_array_of_its_terms(product):
    def gram(x):
        G = lax.scan(lambda row, _: (jnp.sin(row),) * 2, jnp.tile(x, 10), length=300)[1]
        return product(G.T, G).sum()

    source = c_source(unit_of(gram))
    assert int(re.search(r"float w\[(\d+)\]", source)[1]) < 1.05 * (300 * 40 + 40 * 40)
    assert np.all(sizes(gram) < [1000, 5000])


def test_a_constant_matrix_is_stored_once():
    def both_ways(x):
        y = TALL @ jnp.tile(x, 3)
        return (y @ TALL).sum() + jnp.sin(y[:5, None, None] * TALL).sum() + (y + TALL.T).max()

    unit = unit_of(both_ways)
    tables = re.findall(r"static const [^{]*{([^}]*)}", c_source(unit))
    assert [size for table in tables if (size := table.count(",") + 1) > 256] == [TALL.size]
    constants = onnx.load_from_string(onnx_bytes(unit)).graph.initializer
    assert [size for tensor in constants if (size := np.prod(tensor.dims)) > 256] == [TALL.size]


def test_only_the_entries_of_sparse_rows_are_stored():
    short, long = (sizes(lambda x, n=length: sparse_rows(x, n)[0]) for length in (100, 200))
    assert np.all((long - short) / 100 <= [5, 20])  # a place and a value for each of two entries


def test_what_depends_on_no_input_is_left_out_of_a_loop():
    def kinds(function):
        return [node.kind for _, node in every_node(unit_of(function).program.nodes)]

    assert kinds(partly_known).count("product") == 1
    assert "loop" not in kinds(lambda x: x * partly_known(jnp.ones(4), length=5000)[0][0])


def test_an_operation_that_cannot_be_exported_is_named_inside_a_loop_too():
    with pytest.raises(RollcastError, match="JAX's sort"):
        c_source(unit_of(lambda x: lax.fori_loop(0, 5, lambda i, y: jnp.sort(y * x), x)))
