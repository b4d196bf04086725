"""The fixed-gain estimator of a linear plant, with loads that leave no steady error."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Float

from rollcast.core.kalman import Measurement, condition
from rollcast.core.riccati import solve_lq
from rollcast.systems.linear_models import Affine
from rollcast.systems.steady import rest_map

LEAST_NOISE = 1e-3  # of a reading's spread

Covariance = Float[np.ndarray, "order order"]
Gains = Float[np.ndarray, "state order"]  # for one sensor after another


def load_directions(
    gains: Float[np.ndarray, "state action"], size: float, negligible: float = 0.05
) -> tuple[Float[np.ndarray, "action load"], Float[np.ndarray, "state load"]]:
    """What as many loads as sensors add to the actions, and to the readings.

    They add to the actions along the singular vectors of the steady `gains`. Where a singular value
    is `negligible` beside the largest, a load of that `size` adds to the readings instead.
    One at the actions would take too long to find there.
    """
    directions, singular_values, mixes = np.linalg.svd(gains)
    rank, count = int(np.sum(singular_values > negligible * singular_values[0])), len(gains)
    on_actions = np.pad(mixes[:rank].T, ((0, 0), (0, count - rank)))
    return on_actions, size * directions * (np.arange(count) >= rank)


def with_loads(plant: Affine, gains: Float[np.ndarray, "state action"], size: float) -> Affine:
    """The plant with the loads of `load_directions` (Pannocchia and Rawlings, 2003)."""
    A, B, C, offset, reading, Q = plant
    on_actions, on_readings = load_directions(gains, size)
    on_state, count = B[:, : gains.shape[1]] @ on_actions, len(C)
    return Affine(
        A=np.block([[A, on_state], [np.zeros_like(C), np.eye(count)]]),
        B=np.pad(B, ((0, count), (0, 0))),
        C=np.hstack([C, on_readings]),
        offset=np.pad(offset, (0, count)),
        reading=reading,
        Q=np.pad(Q, (0, count)),
    )


def settled_covariance(loaded: Affine, wander: float, periods: tuple[int, ...]) -> Covariance:
    """The filter's covariance before a row of all the readings.

    Each load is a random walk, with steps of the deviation `wander`. If sensors are read only once
    in their `periods`, the filter is run on through eight of the longest.
    """
    A, C, count = loaded.A, loaded.C, len(loaded.C)
    Q = loaded.Q + 1e-12 * np.eye(len(A))
    Q[-count:, -count:] += wander**2 * np.eye(count)
    P = solve_lq(A.T, C.T, Q, LEAST_NOISE**2 * np.eye(count)).P
    for step in range(-8 * max(periods, default=0), 0):
        read = [sensor for sensor, period in enumerate(periods) if step % period == 0]
        P = A @ sensor_gains(loaded, P, read)[0] @ A.T + Q
    return P


def sensor_gains(
    loaded: Affine, P: Covariance, sensors: Iterable[int] | None = None
) -> tuple[Covariance, Gains]:
    """The covariance after these sensors are read in turn, by default all; and each one's gain."""
    gains, R = np.zeros_like(loaded.C), np.array([LEAST_NOISE**2])
    for sensor in range(len(gains)) if sensors is None else sensors:
        measurement = Measurement(loaded.reading[[sensor]], loaded.C[[sensor]], R, R)
        after, gain = condition(P, measurement, np.ones(1))
        P, gains[sensor] = np.asarray(after), gain.K[:, 0]
    return P, gains


def first_gains(loaded: Affine, P: Covariance, unknown: float = 1e4) -> Gains:
    """Those of the first readings, when each way in which the plant can rest has that variance."""
    at_rest = np.linalg.svd(np.eye(len(P)) - loaded.A)[2][-len(loaded.C) :]
    return sensor_gains(loaded, P + unknown * at_rest.T @ at_rest)[1]


def state_at_rest(loaded: Affine) -> Float[np.ndarray, "order _"]:
    """Takes steady inputs, and 1, to their state, with as little load as will do.

    A plant that integrates needs some.
    """
    scale = np.ones(len(loaded.A))
    scale[-len(loaded.C) :] = 1e-4
    return rest_map(loaded, (), 0, firmness=1.0, state_scale=scale, cutoff=1e-13)
