"""Runs in lockstep: what is stacked, what is not, and that no run harms another."""

from functools import partial

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters.batching import BatchTracer

from rollcast.core.lockstep import Lockstep, together


def doubling():
    """The function, and whether each of its traces was of a stack."""
    traces = []

    @together
    def doubled(x, power=1):
        traces.append(isinstance(x, BatchTracer))
        return (2 * eqx.error_if(x, (x < 0).any(), "negative")) ** power

    return doubled, traces


def repeated(function, start, times, **keywords):
    x = jnp.float32(start)
    try:
        for _ in range(times):
            x = function(x, **keywords)
    except Exception as error:
        return error
    return np.asarray(x).tolist()


def test_calls_of_one_shape_are_one_program_and_each_run_gets_its_own_result():
    doubled, traces = doubling()
    found = Lockstep().run([partial(repeated, doubled, start, 3) for start in (1, 2, 5)])
    assert (found, traces) == ([8, 16, 40], [True])


def test_other_shapes_and_other_static_values_are_not_stacked():
    doubled, traces = doubling()
    runs = [
        partial(repeated, doubled, 1, 1),
        partial(repeated, doubled, [1, 3], 1),
        partial(repeated, doubled, 3, 1, power=2),
    ]
    assert (Lockstep().run(runs), traces) == ([2, [2, 6], 36], [False] * 3)


def test_runs_of_any_length_end():
    doubled, _ = doubling()
    runs = [partial(repeated, doubled, 1, times) for times in (0, 4, 1, 4)]
    assert Lockstep().run(runs) == [1, 16, 2, 16]


@pytest.mark.parametrize("fault", [{"start": -1}, {"start": 1, "power": {2}}])
def test_a_call_that_fails_does_so_in_its_own_run_alone(fault):
    doubled, _ = doubling()
    sound = partial(repeated, doubled, 1, 2)
    first, failed, last = Lockstep().run(
        [sound, partial(repeated, doubled, times=2, **fault), sound]
    )
    assert (first, last) == (4, 4)
    assert isinstance(failed, Exception)


def test_the_turn_names_the_run_that_is_at_work():
    doubled, _ = doubling()
    lockstep = Lockstep()

    def turns():
        return {(doubled(jnp.float32(1)), lockstep.turn)[1] for _ in range(5)}

    assert lockstep.run([turns] * 3) == [{0}, {1}, {2}]
