"""What a log's time stamps say: its sample time, and where samples were skipped or it broke off."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.core.errors import RollcastError
from rollcast.data.logs.table import Table

MAX_GAP = 5  # sample times; a longer gap ends the episode
RATE_TOLERANCE = 0.05  # sample times that differ by less are the same
_NEIGHBOURS = 3  # rows within which a late stamp is made up for
_STRETCH = 24  # steps over which rounding evens out

Steps = Float[np.ndarray, " steps"]  # from each row's time to the next's; NaN between episodes


@dataclass(frozen=True, eq=False)
class Clock:
    sample_time: float | None
    doubt: float  # how far jitter and rounding may have moved `sample_time`
    spans: Steps  # of each step: in samples or, when resampling, in the new sample times
    backwards: Bool[np.ndarray, " steps"]
    gaps: Bool[np.ndarray, " steps"]

    def agrees_with(self, sample_time: float, doubt: float = 0.0) -> bool:
        allowed = RATE_TOLERANCE * sample_time + self.doubt + doubt
        return self.sample_time is None or abs(self.sample_time - sample_time) <= allowed


def read_clock(table: Table, resample: float | None) -> Clock:
    steps = table.steps()
    no, ones, backwards = np.zeros(len(steps), bool), np.ones(len(steps)), steps < 0
    if table.times is None:
        if resample is not None:
            raise RollcastError(f"{table.name} has no time stamps, which --resample needs")
        return Clock(None, 0.0, ones, no, no)
    steps[backwards] = np.nan
    if not (steps > 0).any():
        if (steps == 0).any():
            raise RollcastError(
                f"{table.name}: time never advances within an episode; "
                "choose another column for --time, or leave it out"
            )
        return Clock(None, 0.0, ones, backwards, no)

    if resample is None and np.ptp(steps) < 1e-6 * steps[0]:  # as even as floats can be
        doubt = float(np.ptp(steps)) / np.sqrt(len(steps))
        return Clock(_shortest(float(steps.mean()), doubt), doubt, ones, no, no)
    bursts, shares = _find_bursts(steps)
    table.note(np.append(False, bursts), "between samples; brought to an even grid", warns=True)
    steps[bursts] = np.nan
    rough, tick = _rough_sample_time(steps)
    longest = max(MAX_GAP * max(rough, resample or 0) + rough / 4, 1.5 * tick)
    gaps = steps > longest
    counts = _count_samples(np.where(gaps, np.nan, steps) / rough, tick / rough)
    regular = np.isfinite(steps) & ~gaps
    each = steps[regular] / counts[regular]
    repeats = tick > 1.5 * rough
    sample_time = rough if repeats else float(steps[regular].sum() / counts[regular].sum())
    doubt = 3 * float(each.std()) / (len(each) if repeats else np.sqrt(len(each)))
    doubt += 1e-3 * sample_time * bursts.any()  # they eat into the steps beside them
    if resample is None:
        _check_episodes(table, steps / sample_time, counts, gaps, tick / sample_time)
        spans = np.where(bursts, shares, counts)
        return Clock(_shortest(sample_time, doubt), doubt, spans, backwards, gaps)
    spans = counts * sample_time if tick else steps  # rounded stamps are worse than even ones
    spans = np.where(bursts, shares * sample_time, np.where(regular, spans, resample))
    return Clock(resample, 0.0, spans / resample, backwards, gaps)


def check_sample_time(name: str, clock: Clock, fitted: float | None) -> None:
    if fitted is not None and not clock.agrees_with(fitted):
        raise RollcastError(
            f"{name} has a sample time of {clock.sample_time:.4g}, but the model's is "
            f"{fitted:.4g}; use --resample {fitted:.4g}"
        )


def _shortest(value: float, doubt: float) -> float:
    """0.005 for a measured 0.0050004: the fewest digits that the stamps cannot tell from it."""
    allowed = np.clip(doubt, 1e-9 * value, 1e-3 * value)
    roundings = (float(f"{value:.{digits}e}") for digits in range(17))
    return next(rounded for rounded in roundings if abs(rounded - value) <= allowed)


def _find_bursts(steps: Steps) -> tuple[Bool[np.ndarray, " steps"], Steps]:
    """The steps of rows that an event has added between even samples, and their spans."""
    none = np.zeros(len(steps), bool), steps
    paired = steps[1:][np.abs(np.diff(steps)) < 0.1 * steps[1:]]
    if not len(paired) or np.nanmin(steps) > 0.55 * paired.max():
        return none
    # By time, since bursts may have most of the rows.
    paired.sort()
    shares = steps / paired[np.searchsorted(np.cumsum(paired), paired.sum() / 2)]
    even, inside = np.abs(shares - 1) < 0.1, shares < MAX_GAP
    jittery = shares[even].sum() < shares[inside].sum() / 2
    if (_rough_sample_time(steps)[1] and not (steps == 0).any()) or jittery:
        return none
    odd = inside & ~even
    run = np.cumsum(np.diff(odd, prepend=False) & odd) * odd  # 0 for even steps
    count, total = np.bincount(run), np.bincount(run, np.where(odd, shares, 0))
    has_short = np.bincount(run, (shares > 0) & (shares < 0.55)) > 0
    has_even = np.bincount(run, np.append(even[1:], False) | np.append(False, even[:-1])) > 0
    # A late stamp is made up for, and a rounded one repeats alone.
    is_burst = (count - total > np.where(has_short, 0.55, 1.5)) & has_even
    is_burst[0] = False
    if not is_burst.any() or (np.median(total[is_burst]) > 2 and is_burst[run].mean() > 0.5):
        return none  # the quick rows are the log
    whole = np.where(np.abs(total - total.round()) < 0.2, total.round(), total)
    return is_burst[run], shares * (whole / np.where(total > 0, total, 1))[run]


def _rough_sample_time(steps: Steps) -> tuple[float, float]:
    """The usual step and, if stamps are rounded about as coarsely as that, their tick; else 0."""
    known = steps[np.isfinite(steps)]
    positive = known[known > 0]
    usual = float(np.quantile(positive, 0.5, method="lower"))
    if np.mean(known == 0) > 0.05 and np.sum(known == 0) > 1:
        # Only a stamp whose first and last rows are both in the log shows how many rows share one.
        moves = np.flatnonzero(steps != 0)
        whole = np.isfinite(steps[moves[:-1]]) & (steps[moves[1:]] < 2.5 * usual)
        if whole.any():
            return float(steps[moves[1:]][whole].sum() / np.diff(moves)[whole].sum()), usual
        return float(known[known < 2.5 * usual].mean()), usual
    # A sample time between one tick and two gives steps of both, frequently and evenly mixed.
    tick = float(positive.min())
    near = np.where(steps < 2.5 * tick, steps / tick, np.nan)
    single, double = np.abs(near - 1) < 0.01, np.abs(near - 2) < 0.01
    is_mixed = double.sum() >= 4 and double.sum() > 0.15 * len(known) and single.any()
    if is_mixed and np.sum(single | double) > 0.9 * len(known):
        # Skipped samples and a change of rate make stretches of equal length differ by more.
        stretch = np.ones(min(_STRETCH, len(known) // 2))
        ticks = np.convolve(near[single | double], stretch, "valid")
        if np.ptp(np.quantile(ticks, [0.05, 0.95])) < 2.5:
            return tick * float(near[single | double].mean()), tick
    return usual, 0.0


def _count_samples(steps: Steps, tick: float) -> Int[np.ndarray, " steps"]:
    """How many samples each step spans: 1, unless some were clearly skipped. In sample times."""
    # Jitter shortens steps as much as it lengthens them, and skipping only lengthens.
    jitter = 1 - np.nanquantile(steps, 0.02, method="higher")
    long = np.flatnonzero(steps > (1.1 + tick if tick else max(1.6, 1 + 2 * jitter)))
    # The rows after a late stamp catch up. After a skipped sample they stay behind for good.
    delay = np.concatenate([[0], np.nancumsum(steps - 1)])
    reach = np.arange(_NEIGHBOURS + 1)
    before = delay.take(long[:, None] - reach, mode="clip").max(axis=1)
    after = delay.take(long[:, None] + 1 + reach, mode="clip").min(axis=1)
    skipped = long[after - before > 0.5]
    counts = np.ones(len(steps), int)
    counts[skipped] = np.round(steps[skipped])
    return counts


def _check_episodes(
    table: Table,
    steps: Steps,
    counts: Int[np.ndarray, " steps"],
    gaps: Bool[np.ndarray, " steps"],
    tick: float,
) -> None:
    """Refuse a log in which one episode has its own sample time. `steps` are in sample times."""
    known = np.isfinite(steps)
    if known.all():
        return
    episode = np.cumsum(~(table.steps() >= 0))

    def total(values: Steps, where: Bool[np.ndarray, " steps"]) -> Float[np.ndarray, " episodes"]:
        return np.bincount(episode, np.where(where, values, 0))

    ones, plain = np.ones(len(steps)), known & ~gaps & (counts == 1)
    n_steps, n_plain = total(ones, known), total(ones, plain)
    n_divided = np.maximum(n_plain, 1)
    mean = total(steps, plain) / n_divided
    spread = np.sqrt(total((steps - mean[episode]) ** 2, plain) / n_divided)
    allowed = RATE_TOLERANCE + (4 * spread + tick) / np.sqrt(n_divided)
    odd = (n_steps >= 8) & ((n_plain < n_steps / 4) | (np.abs(mean - 1) > allowed))
    if odd.any() and np.count_nonzero(n_steps) > 1 and table.times is not None:
        seconds = np.diff(table.times)
        inside = known & (episode == odd.argmax())
        raise RollcastError(
            f"{table.place(int(inside.argmax()))} starts an episode with a sample time of "
            f"{np.median(seconds[inside]):.4g}, but the others have "
            f"{np.median(seconds[known & ~inside]):.4g}; bring them to one with --resample"
        )
