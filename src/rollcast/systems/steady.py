"""Steady states: `rest_map` solves for what is free, and `resting_readings` for the readings."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from rollcast.systems.dynamics import Dynamics
from rollcast.systems.linear_models import Affine
from rollcast.systems.on_host import OnHost
from rollcast.systems.statespace.form import InnovationsForm

LONG = 1e8  # steps, within which any plant that settles has done so
FAR = 3.0  # standard deviations of a state: the longest of Newton's steps


def rest_map(
    plant: Affine,
    sensors: Sequence[int],
    free: int,
    firmness: float | Float[np.ndarray, " order"] = 1e4,
    state_scale: float | Float[np.ndarray, " order"] = 1.0,
    cutoff: float = 1e-11,
) -> Float[np.ndarray, "unknown given"]:
    """The matrix that takes what is given of a steady state to the rest of it.

    It solves, by least squares and for the smallest answer,

        (I − A) x − B u = offset,    C x + reading = y.

    Args:
        plant: The linear model.
        sensors: Those whose readings y are given.
        free: So many of the first inputs are solved for. The others are given.
        firmness: The weight of the first equation against the second. By default the plant must
            rest, even if the readings disagree with each other.
        state_scale: The unit in which each state counts, where several answers fit alike.
        cutoff: Singular values below this share of the largest count as 0.

    Returns:
        A matrix that takes [y, the given inputs, 1] to [x, the free inputs].
    """
    order, read = len(plant.A), list(sensors)
    weights = np.broadcast_to(firmness, order)[:, None]
    left = np.block(
        [
            [weights * (np.eye(order) - plant.A), -weights * plant.B[:, :free]],
            [plant.C[read], np.zeros((len(read), free))],
        ]
    )
    given_B = plant.B[:, free:]
    right = np.block(
        [
            [np.zeros((order, len(read))), weights * given_B, weights * plant.offset[:, None]],
            [
                np.eye(len(read)),
                np.zeros((len(read), given_B.shape[1])),
                -plant.reading[read, None],
            ],
        ]
    )
    units = np.append(np.broadcast_to(state_scale, order), np.ones(free))
    return units[:, None] * np.linalg.pinv(np.nan_to_num(left * units), cutoff) @ right


def resting_readings(
    dynamics: Dynamics, u: Float[np.ndarray, "count input"], settling: float = LONG
) -> Float[np.ndarray, "count sensor"]:
    """What a system reads at rest under each of the inputs, or NaN for a reading that still moves.

    From the logs' mean it takes implicit steps of ever more time, up to the `settling` time, which
    end as Newton's steps do (pseudo-transient continuation: Kelley and Keyes, 1998). So of several
    points of rest it finds the one that the plant would settle at.
    """
    host, at_mean = OnHost(dynamics.for_a_search()), np.zeros((len(u), dynamics.R.shape[-1]))
    u, x = np.tile(u, dynamics.input_lags + 1), np.array(host.first_state(at_mean, at_mean + 1))
    is_linear = isinstance(dynamics, InnovationsForm) and dynamics.is_linear
    first_steps, last_steps, moved = 0 if is_linear else 12, 6, 0.02
    with np.errstate(all="ignore"):
        for time in [*np.geomspace(1, settling, first_steps), *[settling] * last_steps]:
            before, points = x, slice(1 if is_linear else None)  # a linear system has one Jacobian
            A = np.nan_to_num(np.asarray(host.linearised_f(x[points], u[points]).A))
            matrix = (1 + 1 / time) * np.eye(dynamics.size) - A
            change = np.nan_to_num(host.step(x, u) - x)
            if is_linear:
                x = x + np.linalg.solve(matrix[0], change.T).T
            else:
                x = x + np.linalg.solve(matrix, change[..., None])[..., 0].clip(-FAR, FAR)
        y = np.asarray(host.h(x))
        return np.where(
            np.abs(y - host.h(before)) < moved * (1 + np.abs(y).clip(max=FAR)), y, np.nan
        )
