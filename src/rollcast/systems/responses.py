"""How linearised systems answer their inputs: to a step, by frequency, and mode by mode."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Complex, Float
from scipy import linalg

from rollcast.systems.linear_models import Linearised

WORTH_A_SCHUR_FORM = 1500  # frequencies × states


def step_responses(
    linear: Linearised, delays: Sequence[int], steps: int
) -> Float[np.ndarray, "draw rows state input"]:
    """The responses to a unit step of each input at row 0. A dead time may be −1."""
    x, rows = np.zeros_like(linear.B), []
    for _ in range(steps + 2):
        rows.append(linear.C @ x)
        x = np.clip(linear.A @ x + linear.B, -1e100, 1e100)
    late = np.maximum(np.arange(steps + 1)[:, None] - np.array(delays, int), 0)
    return np.take_along_axis(np.stack(rows, axis=1), late[None, :, None], axis=1)


def frequency_responses(
    linear: Linearised,
    delays: Sequence[int] | Float[np.ndarray, " input"],
    frequencies: Float[np.ndarray, " frequency"],
) -> Complex[np.ndarray, "draw frequency state input"]:
    """C (zI − A)⁻¹ B z^−delay at z = exp(jω), for frequencies ω in radians a step."""
    eye, z = np.eye(linear.A.shape[1]), np.exp(1j * frequencies)
    if len(frequencies) * len(eye) < WORTH_A_SCHUR_FORM:
        responses = np.stack(
            [linear.C @ np.linalg.solve(at * eye - linear.A, linear.B) for at in z], axis=1
        )
    else:
        responses = np.array([_by_schur_form(*system, z) for system in zip(*linear, strict=True)])
    return responses * z[:, None, None] ** -np.array(delays, float)


def _by_schur_form(
    A: np.ndarray, B: np.ndarray, C: np.ndarray, z: Complex[np.ndarray, " frequency"]
) -> Complex[np.ndarray, "frequency state input"]:
    """With A = U T Uᴴ, one back substitution serves all the frequencies."""
    T, U = linalg.schur(A, output="complex")
    x = np.repeat((U.conj().T @ B)[:, None], len(z), axis=1)
    for row in reversed(range(len(A))):
        later = np.tensordot(T[row, row + 1 :], x[row + 1 :], 1)
        x[row] = (x[row] + later) / (z - T[row, row])[:, None]
    return np.tensordot(C @ U, x, 1).swapaxes(0, 1)


def modes_of(
    linear: Linearised, draw: int, quickest: float = 0.05
) -> tuple[Complex[np.ndarray, " mode"], Complex[np.ndarray, "mode state input"]]:
    """Poles λ, slowest first, and r such that a step response is Σ r (1 − λᵏ) / (1 − λ).

    Of a conjugate pair there is one, with twice its r. A pole under `quickest` is gone within the
    step, and is left out.
    """
    poles, left, right = linalg.eig(linear.A[draw], left=True)
    kept = np.flatnonzero((np.abs(poles) > quickest) & (poles.imag >= 0))
    kept = kept[np.argsort(-np.abs(poles[kept]))]
    left, right = left[:, kept].conj().T, right[:, kept].T
    scale = (1 + (poles[kept].imag > 0)) / (np.sum(left * right, axis=1) + 1e-30)
    shown, moved = right @ linear.C[draw].T * scale[:, None], left @ linear.B[draw]
    return poles[kept], (shown[:, :, None] * moved[:, None]).astype(complex)


def noticeable(
    poles: Complex[np.ndarray, " mode"],
    residues: Complex[np.ndarray, " mode"],
    steps: int,
    share: float = 0.05,
) -> Complex[np.ndarray, " _"]:
    """The poles that shape the first `steps` of one step response, by at least that `share`."""
    sizes = np.abs(residues) * np.minimum(1 / (np.abs(1 - poles) + 1e-30), steps)
    return poles[sizes > share * sizes.max(initial=0)]


def with_dead_times(linear: Linearised, delays: Sequence[int]) -> tuple[np.ndarray, ...]:
    """The first system's A, B and C, with a further state for each step of dead time."""
    order, extra = linear.A.shape[1], sum(delays)
    A = np.pad(linear.A[0], (0, extra))
    B = np.pad(linear.B[0], ((0, extra), (0, 0)))
    C = np.pad(linear.C[0], ((0, 0), (0, extra)))
    ends = order + np.cumsum(delays, dtype=int)
    for column, (delay, end) in enumerate(zip(delays, ends, strict=True)):
        if delay:  # the input enters a shift register, whose last state acts in its place
            line = np.arange(end - delay, end)
            A[:order, line[-1]] = B[:order, column]
            A[line[1:], line[:-1]] = 1
            B[:, column] = np.arange(len(B)) == line[0]
    return A, B, C
