"""Forecasts outside the data doubt where the plant bends, and nowhere else."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rollcast.core.protocols import window_of
from rollcast.data.layout import Layout
from rollcast.data.windows import Windows
from rollcast.identification.extrapolation import extrapolating
from rollcast.identification.lag_fitting import fit_dynamics
from rollcast.identification.options import ModelOptions
from rollcast.identification.registry import FITTERS
from rollcast.systems.extrapolation import beyond

pytestmark = pytest.mark.usefixtures("float64")


def change(states, actions):
    """The first state is linear. The second bends in itself, and does not feel the first."""
    return np.column_stack([0.1 * states[:, 1], actions[:, 0] - 0.5 * states[:, 1] ** 3])


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    states, actions = rng.uniform(-1, 1, (400, 2)), rng.uniform(-1, 1, (400, 1))
    rows = np.stack([states, states + change(states, actions)], axis=1)
    transitions = Windows(rows, actions[:, None], np.zeros(400, int))
    options = ModelOptions(model="ensemble", linear_base=True)
    with jax.enable_x64(True):
        layout = Layout(("position", "speed"), ("u",))
        fitted = fit_dynamics(layout, transitions, FITTERS["ensemble"], options, rng)
        return extrapolating(fitted, transitions, trust=1.0)


def doubt_and_error(model, *state):
    states, action = jnp.array([state], float), jnp.zeros((1, 1))
    window = window_of(states, 1)
    error = model.predict(window, action).mean - states - change(states, action)
    z = model.extrapolation.draw(jax.random.key(0), 20_000)
    by_path = np.sum(z * model.errors_outside(window, action)[:, 0], axis=1)
    return np.quantile(np.abs(by_path), 0.683, axis=0), np.abs(error[0])


def test_there_is_no_doubt_within_the_data(model):
    assert doubt_and_error(model, 0.9, -0.9)[0] == pytest.approx(0, abs=1e-12)


def test_the_doubt_is_as_large_as_the_error_where_the_plant_bends(model):
    doubt, error = doubt_and_error(model, 0, 2.5)
    assert error[1] > 1
    assert doubt[1] == pytest.approx(error[1], rel=0.3)
    assert doubt[0] < 1e-5


def test_the_doubt_is_small_as_far_out_where_it_does_not(model):
    assert doubt_and_error(model, 2.5, 0)[0][1] < 0.02 * doubt_and_error(model, 0, 2.5)[0][1]


def test_a_model_that_was_saved_with_no_rivals_goes_by_distance(model):
    found = replace(model.extrapolation, deviation=jnp.ones((3, 2)), rivals=None)
    doubt, _ = doubt_and_error(replace(model, extrapolation=found), 2.5, 0)
    x = model.inputs.on_host(np.array([[2.5, 0, 0]]))
    assert doubt == pytest.approx(beyond(np.asarray(found.edges), x)[0, 0], rel=0.03)


def test_each_path_lives_in_one_structure_with_its_share(model):
    shares = np.zeros((6, 2))
    shares[1], shares[4, 1] = 0.25, 0.5
    rivals = replace(model.extrapolation.rivals, shares=jnp.array(shares))
    z = np.asarray(replace(model.extrapolation, rivals=rivals).draw(jax.random.key(0), 40))
    of_inputs, of_rivals = np.split(z != 0, [3], axis=1)
    assert of_rivals.mean(axis=0) == pytest.approx(shares)
    assert np.all(of_inputs.all(axis=1) != of_rivals.any(axis=1))
    assert z.sum(axis=0) == pytest.approx(0)
