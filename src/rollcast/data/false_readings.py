"""Values that a sensor or a logger made up: spikes, error codes, and a frozen last value."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage

from rollcast.core.scaling import wrap
from rollcast.data.logs.table import Table

Values = Float[np.ndarray, " rows"]
Rows = Int[np.ndarray, " _"]

FROZEN = "is frozen, and is taken as no reading"
LONGEST_SPIKE = 3  # rows
JUMP = 10  # times a large ordinary step
SPIKE, CODE = 0.5, 10  # how far out each lies, in the signal's ranges
FEWEST_LEVELS = 8  # a signal with fewer is a switch, whose pulses are real
ECHO = 200  # rows after an action's pulse in which a reading's may be its effect
SHORTEST_OUTAGE, AROUND = 8, 12  # rows
RARELY = 0.3  # the share of readings that a noisy sensor repeats by chance
FEWEST_ROWS, SAMPLE = 30, 4096


def without_false_readings(table: Table) -> Table:
    layout = table.layout
    spikes, frozen = np.zeros((2, len(table), layout.n_state), bool)
    for column, turn in enumerate(layout.turns):
        empty = np.isnan(values := table.signals[:, column])
        rows = np.flatnonzero(~empty) if empty.any() else np.arange(len(table))
        if len(rows) >= FEWEST_ROWS:
            values = values[rows] if empty.any() else values
            steps = np.asarray(wrap(np.diff(values)[:, None], (turn,)))[:, 0]
            spikes[rows[[] if turn else _spikes(table, rows, values, steps)], column] = True
            frozen[rows[_frozen(values, steps)], column] = True
    if not (spikes.any() or frozen.any()):
        return table
    signals = table.signals.copy()
    signals[:, : layout.n_state][spikes | frozen] = np.nan
    for column, name in enumerate(layout.state_names):
        table.note(spikes[:, column], f"'{name}' spikes, and is taken as no reading", warns=True)
        table.note(frozen[:, column], f"'{name}' {FROZEN}", warns=True)
    # Where the whole row stands still, the logger may have lost the actions too.
    moves = np.append(True, (table.signals[1:] != table.signals[:-1]).any(axis=1))
    outage = ndimage.label(frozen.any(axis=1))[0]
    signals[(outage > 0) & (np.bincount(outage, moves) == 0)[outage], layout.n_state :] = np.nan
    return replace(table, signals=signals)


def _spikes(table: Table, rows: Rows, values: Values, steps: Float[np.ndarray, " steps"]) -> Rows:
    """Places among `rows` that are far from their neighbours on both sides. A jump may last."""
    jump = JUMP * np.quantile(np.abs(steps[:: len(steps) // SAMPLE + 1]), 0.8)
    if max(steps.max(), -steps.min()) <= jump:
        return np.zeros(0, int)
    codes = np.zeros(len(values), bool)
    for code in (values.min(), values.max()):  # one value, however long it is shown
        others = values[values != code]
        if len(others) > 0.8 * len(values) and _has_levels(others):
            low, high = np.quantile(others, [0.01, 0.99])
            codes |= (values == code) & (abs(code - np.clip(code, low, high)) > CODE * (high - low))
    usual = _running_median(np.where(codes, np.median(values), values))
    if not _has_levels(usual):
        return np.flatnonzero(codes)
    run = np.pad(np.cumsum(np.append(True, ~(table.steps() >= 0)))[rows], LONGEST_SPIKE)
    inside = run[: -2 * LONGEST_SPIKE] == run[2 * LONGEST_SPIKE :]  # at an end, it may have lasted
    pulses = np.any([np.zeros(len(table)), *map(_pulses, np.nan_to_num(table.actions).T)], axis=0)
    caused = ndimage.maximum_filter1d(pulses, ECHO + 1, origin=ECHO // 2)[rows]
    local = JUMP * ndimage.median_filter(np.abs(np.append(steps, 0)), AROUND + 1)
    far = np.where(inside & ~caused, SPIKE, CODE) * np.ptp(usual)
    return np.flatnonzero(
        codes | (np.abs(values - usual) > np.maximum(np.maximum(jump, local), far))
    )


def _has_levels(values: Float[np.ndarray, " _"]) -> bool:
    return len(np.unique(values[:: len(values) // SAMPLE + 1])) > FEWEST_LEVELS


def _running_median(values: Values) -> Values:
    return ndimage.median_filter(values, 2 * LONGEST_SPIKE + 1, mode="mirror")


def _pulses(action: Values) -> Bool[np.ndarray, " rows"]:
    usual = _running_median(action)
    pulses = np.abs(action - usual) > SPIKE * np.ptp(usual)
    return pulses & (pulses.mean() < 0.05)  # among many, one explains no lone spike


def _frozen(values: Values, steps: Float[np.ndarray, " steps"]) -> Rows:
    """Rows that repeat a noisy sensor's reading; or any that stops short, and then leaps.

    A noise-free or coarsely rounded plant at rest does neither, and a sensor at the end of its
    range is reading.
    """
    if np.count_nonzero(same := steps == 0) < SHORTEST_OUTAGE or same.all():
        return np.zeros(0, int)
    firsts, ends = np.flatnonzero(np.diff(same, prepend=False, append=False)).reshape(-1, 2).T
    long = ends - firsts >= SHORTEST_OUTAGE
    repeats = np.sum((ends - firsts)[~long]) / (len(steps) - np.sum((ends - firsts)[long]))
    kept = long & ~np.isin(values[firsts], [values.min(), values.max()])
    firsts, ends, moves = firsts[kept], ends[kept], steps[~same]
    bends, tick = np.diff(moves), np.abs(moves).min()
    is_noisy = repeats < RARELY and len(bends) > 1 and np.mean(bends[1:] * bends[:-1] < 0) > 0.5
    sizes = np.abs(np.pad(steps, AROUND))
    before, after = (sizes[edge[:, None] + np.arange(AROUND)] for edge in (firsts, ends + AROUND))
    restless = np.maximum(np.median(before, axis=1), np.median(after, axis=1)) > 1.5 * tick
    leaps = after[:, 0] > 3 * np.maximum(before.max(axis=1), after[:, 1:].max(axis=1))
    abrupt = (before.min(axis=1) > 0) & (before[:, -1] > np.maximum(JUMP * tick, before[:, -2] / 2))
    out = (is_noisy & restless & (before[:, -2:].max(axis=1) > 1.5 * tick)) | (leaps & abrupt)
    spans = (np.arange(first, end) + 1 for first, end in zip(firsts[out], ends[out], strict=True))
    return np.concatenate([np.zeros(0, int), *spans])
