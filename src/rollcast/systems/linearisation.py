"""The one linearisation: any model as a linear one, near an operating point.

Call inside `jax.enable_x64`. An operating point is a reading and an action, both held.
"""

import numpy as np
from jaxtyping import Float

from rollcast.core.kalman import Measurement, Transition
from rollcast.core.linalg import covariance_root
from rollcast.core.scaling import wrap_scaled
from rollcast.data.windows import Windows
from rollcast.systems.dynamics import Dynamics
from rollcast.systems.features import acting
from rollcast.systems.lag_model import LagModel
from rollcast.systems.linear_models import Affine, Linearised
from rollcast.systems.on_host import OnHost
from rollcast.systems.posterior import Posterior
from rollcast.systems.steady import rest_map

Vector = Float[np.ndarray, " _"]


def linearise(
    model: Posterior,
    state: Float[np.ndarray, " state"],
    action: Float[np.ndarray, " action"],
    draws: int = 0,
) -> Linearised:
    """A, B and C of so many drawn systems; or, by default, of the nominal one.

    The nominal system is the plant alone, without the states of its loads and its noise. A lag
    model's state is its latest readings and then its earlier actions, newest first.
    """
    layout, parts = model.layout, []
    for dynamics in model.variants(draws) if draws else [model.mean]:
        A, B, C, *_ = affine_at(model, state, action, dynamics)
        if not layout.order:  # these states are signals, so they are given in their own units
            readings, actions = model.scalers
            scale = np.r_[
                np.tile(readings.scale, layout.lags + 1), np.tile(actions.scale, layout.lags)
            ]
            A, B, C = scale[:, None] * A / scale, scale[:, None] * B, C / scale
        kept = slice(None if draws or not layout.order else layout.order)
        parts.append((A[kept, kept], B[kept], C[:, kept]))
    return Linearised(*map(np.array, zip(*parts, strict=True)))


def affine_at(
    model: Posterior,
    state: Float[np.ndarray, " state"],
    action: Float[np.ndarray, " action"],
    dynamics: Dynamics | None = None,
    in_motion: bool = False,
) -> Affine:
    """One of the model's systems with its noise, by default the nominal one.

    Inputs and readings are in the model's own units. After the states of the `Dynamics` come the
    earlier inputs that it takes, and then its sensors' noise, if it has any. If it is `in_motion`,
    its slopes are those of `typical_state`.
    """
    dynamics = model.mean if dynamics is None else dynamics
    readings, actions = model.scalers
    u = np.tile(actions.on_host(action), dynamics.input_lags + 1)
    x = state_behind(model, dynamics, readings.on_host(state), u, model.reach(state, action))
    host = OnHost(dynamics)
    at = typical_state(dynamics, x, u) if in_motion else x
    measurement = host.linearised_h(at)._replace(y=host.h(x))
    plant = _affine(x, host.linearised_f(at, u)._replace(x=host.step(x, u)), measurement)
    plant = _with_sensor_noise(_with_input_register(plant, len(action)), np.asarray(measurement.R))
    return plant._replace(
        B=plant.B / actions.scale,
        C=readings.scale[:, None] * plant.C,
        reading=readings.scale * plant.reading + readings.mean,
    )


def mean_jacobians(
    model: LagModel, windows: Windows
) -> tuple[Float[np.ndarray, "state rows state"], Float[np.ndarray, "state rows action"]]:
    """The next reading's Jacobians by each row of a window, oldest first, averaged over windows.

    Each window ends with the coming action, and with the reading that it led to.
    """
    (readings, actions), rows = model.scalers, model.layout.lags + 1
    x = readings.on_host(windows.states[:, -rows - 1 : -1])[:, ::-1]
    u = actions.on_host(np.asarray(acting(model.layout, windows.actions, rows)))[:, ::-1]
    flat = x.reshape(len(windows), -1), u.reshape(len(windows), -1)
    transition, n = OnHost(model.mean).linearised_f(*flat), model.layout.n_state

    def averaged(jacobian: np.ndarray, scale: np.ndarray) -> np.ndarray:
        by_row = jacobian[:, :n].mean(axis=0, dtype=float).reshape(n, rows, -1)[:, ::-1]
        return readings.scale[:, None, None] * by_row / scale

    A, B = np.asarray(transition.A), np.asarray(transition.B)
    return averaged(A, readings.scale), averaged(B, actions.scale)


def state_behind(
    model: Posterior, dynamics: Dynamics, y: Vector, u: Vector, reach: float, iterations: int = 20
) -> Vector:
    """The state that reads y and, as far as that leaves it free, rests under u. It has no load.

    This is the Gauss–Newton method with half steps, within `reach` of 0.
    """
    host, order, turns = OnHost(dynamics.for_a_search()), model.layout.order, model.layout.turns
    x, scale = np.array(host.first_state(y, np.ones_like(y))), model.scalers[0].scale
    for _ in range(iterations if reach else 0):
        A, B, C, offset, reading, Q = _affine(x, host.linearised_f(x, u), host.linearised_h(x))
        miss = np.asarray(wrap_scaled(reading - y, scale, turns))
        plant = Affine(A[:order, :order], B[:order, :0], C[:, :order], offset[:order], miss, Q)
        # Each equation of rest counts a tenth as much as a reading, whatever the state's speed.
        speeds = np.linalg.norm(plant.A - np.eye(order), axis=1)
        firmness = 0.1 / np.maximum(speeds, 0.01)
        step = np.nan_to_num(rest_map(plant, range(len(y)), 0, firmness, cutoff=1e-4)[:, -1])
        x[:order] = np.clip(x[:order] + step / 2, -reach, reach)
    return x


def typical_state(dynamics: Dynamics, x: Vector, u: Vector, count: int = 31) -> Vector:
    """Of states that spread about x as the logs' do, that whose Jacobian is nearest their median.

    At rest, friction holds an axis, and its slopes there say nothing of it once it moves.
    """
    root = covariance_root(np.asarray(dynamics.logged_covariance))
    states = x + np.random.default_rng(0).normal(size=(count, len(x))) @ root
    A = np.nan_to_num(np.asarray(OnHost(dynamics.for_a_search()).linearised_f(states, u).A))
    return states[np.abs(A - np.median(A, axis=0)).sum(axis=(1, 2)).argmin()]


def _affine(x: Vector, transition: Transition, measurement: Measurement) -> Affine:
    parts = transition.A, transition.B, measurement.C, transition.x - x, measurement.y, transition.Q
    return Affine(*map(np.asarray, parts))


def _with_input_register(plant: Affine, inputs: int) -> Affine:
    """The earlier inputs become states, in a shift register."""
    order, earlier = len(plant.A), plant.B.shape[1] - inputs
    longer = _with_more_states(plant._replace(B=plant.B[:, :inputs]), earlier)
    longer.A[:order, order:] = plant.B[:, inputs:]
    longer.A[order:, order:] = np.eye(earlier, k=-inputs)
    longer.B[order:] = np.eye(earlier, inputs)
    return longer


def _with_sensor_noise(plant: Affine, R: Vector) -> Affine:
    """Each sensor's noise becomes a state, which is new in every step."""
    if not R.any():
        return plant
    order, longer = len(plant.A), _with_more_states(plant, len(R))
    longer.C[:, order:] = np.eye(len(R))
    longer.Q[order:, order:] = np.diag(R)
    return longer


def _with_more_states(plant: Affine, count: int) -> Affine:
    """With states that as yet nothing moves or reads."""
    more, same = (0, count), (0, 0)
    return Affine(
        A=np.pad(plant.A, more),
        B=np.pad(plant.B, (more, same)),
        C=np.pad(plant.C, (same, more)),
        offset=np.pad(plant.offset, more),
        reading=plant.reading,
        Q=np.pad(plant.Q, more),
    )
