"""What a controller does on a true plant of family.py. `make()` returns it afresh, for `run`."""

from copy import copy
from functools import partial

import numpy as np

LOAD, KICK, LARGEST_GAIN = -6.0, -1.5, 8.0


def stepped(plant, make):
    """Steps of each set point in turn, and of load: the error, the travel, if it settles."""
    part, rows = plant.part, np.arange((plant.size + 2) * plant.part)[:, None]
    wanted = np.where(rows >= part * np.arange(plant.size), 57.0, 50.0)
    loads = LOAD * (rows >= plant.size * part)
    values, _, valves = plant.run(make(), wanted, loads, np.random.default_rng(0))
    errors, moves = np.abs(values - wanted), np.abs(np.diff(valves, axis=0))
    found = {
        "error": errors[:-part].sum(),
        "travel": moves.sum(),
        "settles": bool(errors[-part // 2 :].max() < 1 + plant.noise + 2 * plant.ripple),
    }
    if plant.min_hold:
        found["short runs"] = int(np.sum(np.diff(np.flatnonzero(moves)) < plant.min_hold))
    return found


def rival_of(plant):
    """The classical controller, detuned if it must be: SIMC rings on a few oscillatory plants."""
    for detuning in (1, 2, 4):
        make = partial(plant.classical, detuning)
        if stepped(plant, make)["settles"] and is_stable(plant, make):
            return make
    raise RuntimeError(f"the classical controller does not settle on this {plant.kind} plant")


def is_stable(plant, make):
    """In the middle of the set points, and near each end."""
    return all(comes_to_rest(plant, make, set_point) for set_point in (50.0, 42.0, 58.0))


def comes_to_rest(plant, make, set_point=50.0, gain=1.0):
    """Whether a small step of load dies out, with no noise and a valve that does not stick."""
    ideal, rows = copy(plant), 3 * plant.part
    ideal.noise = ideal.stiction = 0.0
    wanted, loads = np.full((rows, plant.size), set_point), np.full(rows, KICK)
    values, _, valves = ideal.run(make(), wanted, loads, np.random.default_rng(0), gain)
    _, earlier_error, error = (part.max() for part in np.split(np.abs(values - wanted), 3))
    if plant.min_hold:  # it must cycle, so it is stable if the cycle is small
        return bool(error < 1 + 2 * plant.ripple)
    _, earlier, later = np.split(valves, 3)
    # A controller may keep knocking at a valve that it knows to stick.
    dies_out = swing(later) < max(0.8 * swing(earlier), 0.2, 2 * plant.stiction)
    is_saturated = later.min() <= 0 or later.max() >= 100
    return bool(dies_out and not is_saturated and error < max(1.2 * earlier_error, 1))


def swing(valves):
    """The largest move that is undone again."""
    fall = (np.maximum.accumulate(valves) - valves).max(axis=0)
    rise = (valves - np.minimum.accumulate(valves)).max(axis=0)
    return np.minimum(fall, rise).max()


def gain_margin(plant, make, first, runs=5):
    """The largest factor on the gain, of those tried, with which a stable loop comes to rest.

    The bisection starts at `first`, so whether the margin reaches that is known exactly.
    """
    low, high = 1.0, LARGEST_GAIN
    gain = first if first > low else np.sqrt(low * high)
    for _ in range(runs):
        low, high = (gain, high) if comes_to_rest(plant, make, gain=gain) else (low, gain)
        gain = np.sqrt(low * high)
    return float(low)
