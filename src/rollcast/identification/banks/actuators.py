"""The search for a sticking valve or a pipe, by the one-step errors of a small ARX model."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from rollcast.data.series import Series
from rollcast.identification.arx import left_by
from rollcast.identification.banks.taps import taps_of
from rollcast.identification.survey import Survey
from rollcast.systems.banks.actuators import Pipe, StickingValve, stems

POLES = (0.0, 0.0, 0.5, 0.8, 0.8)
MOST_INPUTS = 6  # beyond which neither is looked for
WORTH_A_RACE = 0.9  # the share of the errors' variance that an actuator may leave
BANDS = np.geomspace(0.02, 1.5, 24)  # of a valve, in the spread of its commands
JUMPS = (1.0, 0.5, 0.0)  # in its band
VOLUMES = np.geomspace(1.5, 60, 20)  # of a pipe, in steps of the mean flow
LEAST_VARIATION = 0.1  # of a flow that is to change a dead time, over its mean


def sticking_valve(survey: Survey, refinements: int = 16) -> StickingValve | None:
    """Returns the valve that best explains the readings, if any helps."""
    series, found = survey.sample.delayed(survey.delays), []
    chosen = series.varies[: len(survey.layout.chosen_names)]
    for column in np.flatnonzero(chosen).tolist() if series.varies.sum() <= MOST_INPUTS else []:
        bands, shares = (grid.ravel() for grid in np.meshgrid(BANDS, JUMPS))
        best = _shares_left_by_valves(series, column, bands, shares).argmin()
        # One step that the stem takes or does not take can decide, so the band must be exact.
        bands = bands[best] * (BANDS[1] / BANDS[0]) ** np.linspace(-1, 1, refinements)
        left = _shares_left_by_valves(series, column, bands, shares[[best] * refinements])
        band = np.array(np.median(bands[left == left.min()]))
        found.append((left.min(), StickingValve(column, band, np.array(band * shares[best]))))
    share, valve = min(found, key=lambda pair: pair[0], default=(1.0, None))
    return valve if share < WORTH_A_RACE else None


def pipe(survey: Survey) -> Pipe | None:
    """Returns the pipe that best explains the readings, if it beats a fixed dead time."""
    (mean, scale), series, found = survey.actions, survey.sample, []
    is_flow = (mean + scale * series.u.min(axis=0) >= 0) & (scale > LEAST_VARIATION * mean)
    varying = np.flatnonzero(series.varies).tolist() if series.varies.sum() <= MOST_INPUTS else []
    # A pipe shows as a dead time in the first place.
    for column in (column for column in varying if survey.delays[column]):
        for flow in (flow for flow in varying if is_flow[flow] and flow != column):
            variation = np.array(scale[flow] / mean[flow])
            pipes = [Pipe(column, flow, variation, np.array(volume)) for volume in VOLUMES]
            late = [
                np.concatenate([own.acting(u)[0, :, column] for u in _episodes(series)])
                for own in pipes
            ]
            left = _shares_left(series.delayed(survey.delays), column, np.array(late))
            found.append((left.min(), pipes[left.argmin()]))
    share, best = min(found, key=lambda pair: pair[0], default=(1.0, None))
    return best if share < WORTH_A_RACE else None


def _episodes(series: Series) -> Sequence[Float[np.ndarray, "_ input"]]:
    return np.split(series.u, np.flatnonzero(series.first)[1:])


def _shares_left_by_valves(
    series: Series,
    column: int,
    bands: Float[np.ndarray, " valve"],
    jumps: Float[np.ndarray, " valve"],
) -> Float[np.ndarray, " valve"]:
    by_episode = [stems(u[:, column], bands, bands * jumps) for u in _episodes(series)]
    return _shares_left(series, column, np.hstack(by_episode))


def _shares_left(
    series: Series, column: int, instead: Float[np.ndarray, "option rows"]
) -> Float[np.ndarray, " option"]:
    """Returns the errors' variance with each signal `instead` of an input, over that with it."""
    rows = np.flatnonzero(series.scored[1:].all(axis=1) & ~series.first[1:])
    others = np.hstack([series.y, np.delete(series.u, column, axis=1)])
    known = taps_of(series, others, POLES)[rows].reshape(len(rows), -1)
    options = taps_of(series, np.vstack([series.u[:, column], instead]).T, POLES)[rows]
    options = left_by(known, options.reshape(len(rows), -1)).reshape(options.shape)
    y = left_by(known, series.y[rows + 1])
    variances = np.array([left_by(own, y).var(axis=0) for own in options.swapaxes(0, 1)]) + 1e-12
    return np.min(variances[1:] / variances[0], axis=1)
