"""The classical controllers of family.py. Each is tuned on the true plant."""

import numpy as np
from scipy import signal


def simc(plant, detuning):
    """Skogestad's PI, with what the plant calls for.

    That is a characteriser for a curved output or a conical tank, a notch for a mode, a static
    decoupler for three loops, a gap in the integral for a sticking valve, and half the weight on
    the set point for an unstable plant.
    """
    own = [row[i] for i, row in enumerate(plant.paths)]
    gains = np.array([1 / (2 * detuning * path.slope * path.apparent) for path in own])
    lags, delays = np.transpose([(path.lag, path.apparent) for path in own])
    weight, last = 0.5 if plant.kind == "unstable" else 1.0, None
    mixing = decoupler(plant.paths) if plant.size > 2 else np.eye(plant.size)
    smoothed = notch(plant.mode) if plant.mode else lambda moves: moves

    def act(readings, wanted, valves):
        nonlocal last
        height = plant.height(wanted) if plant.depth else 1.0
        readings, wanted = plant.straightened(readings), plant.straightened(wanted)
        errors, weighted = wanted - readings, weight * wanted - readings
        change, last = weighted - (weighted if last is None else last), weighted
        integrated = np.where(np.abs(errors) < plant.ripple, 0, errors)
        resets = np.minimum(lags * height**2.5, 8 * delays)
        return valves + mixing @ smoothed(gains * (change + integrated / resets))

    return act


def decoupler(paths):
    static = np.array([[path.top[-1] for path in row] for row in paths])
    return np.linalg.solve(static, np.diag(np.diag(static)))


def notch(mode):
    """A filter that cancels the mode, and leaves a critically damped one in its place."""
    poles = np.roots(mode)
    top, bottom, memory = np.poly(np.exp(poles)).real, np.poly(np.exp(-abs(poles))), np.zeros(2)
    top *= bottom.sum() / top.sum()

    def filtered(moves):
        moves, memory[:] = signal.lfilter(top, bottom, moves, zi=memory)
        return moves

    return filtered


def hysteresis(plant):
    """On and off, with a band as wide as the noise on either side, and the minimum hold."""
    sign, held = np.sign(plant.paths[0][0].slope), plant.min_hold

    def act(readings, wanted, valves):
        nonlocal held
        error = sign * (wanted - readings) * np.where(valves > 50, -1, 1)
        switches = held >= plant.min_hold and error[0] > plant.noise
        held = 1 if switches else held + 1
        return 100 - valves if switches else valves

    return act
