"""The classical margins of loops, from their frequency responses. Leading axes run over loops.

Each loop is broken at one action, with the others closed (Skogestad and Postlethwaite, 2005).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Float

Response = Complex[np.ndarray, "*loop frequency action action"]


class Margins(NamedTuple):
    gain_up: Float[np.ndarray, "*loop action"]  # the factor on the gain at which it turns unstable
    gain_down: Float[np.ndarray, "*loop action"]  # 0 if there is none below 1
    phase: Float[np.ndarray, "*loop action"]  # in degrees
    delay: Float[np.ndarray, "*loop action"]  # in steps
    peak: Float[np.ndarray, "*loop action"]  # of the sensitivity


def margins_of(S: Response, frequencies: Float[np.ndarray, " frequency"]) -> Margins:
    """Return the margins of stable loops whose sensitivities at the actions are S = (I + K G)⁻¹.

    A factor k on one action makes its loop oscillate at a frequency where k = −1 / L = s / (s − 1).
    So the margins are where k crosses the real axis, and the unit circle. The last frequency is π.
    """
    s = np.diagonal(S, axis1=-2, axis2=-1)
    L = (1 - s) / (s + 1e-300)
    L[..., -1, :] = L[..., -1, :].real
    omega = np.broadcast_to(frequencies[:, None], L.shape)
    with np.errstate(all="ignore"):
        gains = -1 / _where_zero(L.imag, L.real)
        of_magnitude = np.log(np.abs(L) + 1e-300)
        lags = np.angle(-_where_zero(of_magnitude, L))  # by which L is ahead of −1
        delays = lags % (2 * np.pi) / _where_zero(of_magnitude, omega)
    return Margins(
        gain_up=np.min(gains, axis=-2, where=gains > 1, initial=np.inf),
        gain_down=np.max(gains, axis=-2, where=gains < 1, initial=0),
        phase=np.degrees(np.fmin.reduce(np.abs(lags), axis=-2, initial=np.pi)),
        delay=np.fmin.reduce(delays, axis=-2, initial=np.inf),
        peak=np.abs(s).max(axis=-2),
    )


def is_as_stable(
    S: Response, nominal: Complex[np.ndarray, "*#loop frequency action action"]
) -> Bool[np.ndarray, " *loop"]:
    """Return whether each loop is stable, given that the `nominal` one is.

    The two must have as many unstable poles when open. By Nyquist's criterion, the ratio of their
    determinants then does not wind round 0.
    """
    phases = np.unwrap(np.angle(np.linalg.det(nominal) / np.linalg.det(S)), axis=-1)
    return np.asarray(np.abs(phases[..., -1]) < np.pi / 2)


def _where_zero(measure: Float[np.ndarray, "..."], values: np.ndarray) -> np.ndarray:
    """Return the values where the measure crosses 0 between two frequencies, and else NaN."""
    before, after = measure[..., :-1, :], measure[..., 1:, :]
    shares = np.where((before * after <= 0) & (before != after), before / (before - after), np.nan)
    return values[..., :-1, :] + shares * np.diff(values, axis=-2)
