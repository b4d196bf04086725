"""A time column as numbers: its own, or seconds for dates, clock times and durations."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float

from rollcast.data.logs.cells import NO_READING, as_plain, as_text
from rollcast.data.logs.table import Rows

Seconds = Float[np.ndarray, " rows"]
Stamps = tuple[Seconds, pd.Timestamp | None]  # times, and the date of time 0

SUMMER_TIME = "the clock changes to or from summer time after this; earlier times move by an hour"
DAY_FIRST = "the dates are read day first, though month first fits as well"

_HOUR, _DAY = 3600.0, 86_400.0
_COMPACT = r"^((?:19|20)\d{6})(?:[-_T ]?(\d{4}(?:\d\d)?))?(?:\.0|(\.\d+)|(\d{3}))?$"
_DURATION = re.compile(r"\d+ days?,? .*|\d+:\d\d:\d\d([.,]\d+)?")
_NUMERIC_DATES = ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y")
_DATES = [
    *(date.replace("/", mark) for date in _NUMERIC_DATES for mark in "/.-"),
    *(
        date.replace("%b", month)
        for date in ("%d %b %Y", "%b %d %Y", "%d-%b-%Y", "%d-%b-%y", "%a %d %b %Y", "%a %b %d %Y")
        for month in ("%b", "%B")
    ),
]
_CLOCKS = ("%H:%M:%S.%f", "%H:%M", "%I:%M:%S.%f %p", "%I:%M %p", "%H:%M:%S.%f %z", "%M:%S.%f")
_FORMATS = [f"{date} {clock}".strip() for date in ("", *_DATES) for clock in (*_CLOCKS, "")]
_UNREADABLE = (
    "which is not a time like the others; write numbers, or stamps such as 2024-01-31 13:00:00"
)


def to_times(rows: Rows, cells: pd.Series) -> Stamps | None:
    """None for a column of plain numbers."""
    if cells.dtype.kind == "m":
        return _seconds(cells), None
    if cells.dtype.kind == "M":
        return _since_first(rows, pd.Series(pd.DatetimeIndex(cells)))
    first = next((cell for cell in as_text(cells.dropna().head(99)) if as_plain(cell) != ""), "0")
    if re.match(_COMPACT, first):
        text = as_text(cells).str.replace(_COMPACT, r"\1T\2\3.\4", regex=True)
        text = text.str.replace(r"T?\.$", "", regex=True)
        moments = pd.to_datetime(text, format="ISO8601", errors="coerce")
        if not (moments.isna() & (text != "")).any():
            return _since_first(rows, moments)
    if as_plain(first) is not None and not re.fullmatch(r"\d+\.\d\d?\.\d+", first):
        return _as_hours_minutes_seconds(cells) if re.fullmatch(r"\d{5,6}", first) else None

    text = as_text(cells)
    if re.search(r":\d\d,\d| UTC", first):
        text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True).str.replace(" UTC", "Z")
    readings = _readings(text, first.replace(" UTC", "Z")) or [pd.Series(pd.NaT, text.index)]
    unread = [reading.isna().to_numpy(copy=True) for reading in readings]
    for bad in unread:
        bad[bad] = ~text[bad].str.fullmatch(f"({NO_READING.pattern})", case=False).to_numpy(bool)
    rows.refuse_first(min(unread, key=np.sum), cells, _UNREADABLE)
    readings = [reading for reading, bad in zip(readings, unread, strict=True) if not bad.any()]
    if readings[0].dtype.kind == "m":  # a clock that falls by nearly a day has passed midnight
        seconds = pd.Series(_seconds(readings[0]))
        jumps = seconds.ffill().diff()
        days = jumps.between(-_DAY, -0.9 * _DAY).cumsum()
        if jumps.median() < 0:  # the newest row is first
            days = -jumps.between(0.9 * _DAY, _DAY).cumsum()
        return (seconds + _DAY * days).to_numpy(), None
    return _most_even(rows, cells, readings)


def _as_hours_minutes_seconds(cells: pd.Series) -> Stamps | None:
    """120015, if that is evenly spaced and the plain number is not."""
    digits = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    parts = np.stack([digits // 10_000, digits // 100 % 100, digits % 100])
    seconds = np.array([_HOUR, 60, 1]) @ parts
    is_even = len(cells) > 2 and np.ptp(np.diff(seconds)) == 0
    return (seconds, None) if is_even and np.ptp(np.diff(digits)) and parts[1:].max() < 60 else None


def _readings(text: pd.Series, first: str) -> list[pd.Series]:
    """The column read in each way that suits its first stamp."""
    if _DURATION.fullmatch(first):
        return [pd.to_timedelta(text, errors="coerce")]
    forms = ["ISO8601"]
    if not re.fullmatch(r"\d{4}-?\d\d-?\d\d([T ][-+\d:., Z]*)?", first):
        text = text.str.replace("[,\\s\u00a0\u202f]+", " ", regex=True)
        text = text.str.replace(r"(:\d\d:\d\d)( |$)", r"\1.0\2", regex=True)
        first = next(cell for cell in text if as_plain(cell) != "")
        forms = [f for f in _FORMATS if f and pd.notna(pd.to_datetime(first, "coerce", format=f))]
    readings = []
    sample = text[:: len(text) // 500 + 1]  # parsing is slow, and most forms soon fail
    misses = [pd.to_datetime(sample, "coerce", format=f, utc=True).isna().sum() for f in forms]
    for form in (form for form, missed in zip(forms, misses, strict=True) if missed == min(misses)):
        moments = _moments(text, form)
        if form != "ISO8601" and "%d" not in form:
            readings.append(moments - moments.dt.normalize())
        elif (last := moments.last_valid_index()) is not None:
            readings.append(moments.dt.tz_convert(pd.to_datetime(text[last], format=form).tz))
    return readings


def _moments(text: pd.Series, form: str) -> pd.Series:
    for zone in (None, "UTC") * (form == "ISO8601"):  # pyarrow takes a tenth of the time
        with suppress(pa.ArrowInvalid):
            pa.array(text.head(1)).cast(kind := pa.timestamp("ns", zone))
            return pd.Series(pd.to_datetime(pa.array(text).cast(kind).to_numpy(), utc=True))
    return pd.to_datetime(text, format=form, errors="coerce", utc=True)


def _most_even(rows: Rows, cells: pd.Series, readings: list[pd.Series]) -> Stamps:
    """Of day first and month first, the one with fewer breaks."""

    def breaks(moments: pd.Series) -> Bool[np.ndarray, " rows"]:
        steps = np.abs(_seconds(moments.diff()))
        return steps > max(5 * usual_step(steps), 2 * _HOUR)

    if len(readings) > 1:
        readings.sort(key=lambda moments: breaks(moments).sum())
    best, *others = readings
    rivals = [one for one in others if breaks(one).sum() == breaks(best).sum()]
    for rival in (one for one in rivals if not one.equals(best)):
        differs = np.abs(_seconds(best.diff() - rival.diff())) > 0
        remedy = "which can be read day first or month first; write dates as 2024-01-31"
        rows.refuse_first(differs & ~(breaks(best) & breaks(rival)), cells, remedy)
        rows.note(slice(None), DAY_FIRST)
    return _since_first(rows, best)


def usual_step(steps: Seconds) -> float:
    moves = steps[np.abs(steps) > 0]
    return float(np.median(moves)) if len(moves) else np.nan


def _seconds(durations: pd.Series) -> Seconds:
    return (durations / pd.Timedelta(seconds=1)).to_numpy(np.float64, na_value=np.nan)


def _since_first(rows: Rows, moments: pd.Series) -> Stamps:
    if pd.isna(epoch := moments.min()):
        return np.full(len(moments), np.nan), None
    seconds = _seconds(moments - epoch)
    if epoch.tz is None:
        forward = slice(None, None, -1 if usual_step(np.diff(seconds)) < 0 else 1)
        seconds = seconds + _summer_time(rows.take(forward), seconds[forward], epoch)[forward]
    return seconds, epoch


def _summer_time(rows: Rows, seconds: Seconds, epoch: pd.Timestamp) -> Seconds:
    """What brings local stamps to the latest one's time. Clocks change early on a Sunday."""
    steps = np.diff(seconds)
    usual = usual_step(steps)
    earlier: dict[tuple[object, float], Bool[np.ndarray, " rows"]] = {}
    for row in np.flatnonzero(np.abs(np.abs(steps - usual) - _HOUR) <= np.clip(usual, 2, 900)):
        after = epoch + pd.Timedelta(seconds=seconds[row + 1])
        if after.day_of_week != 6 or after.hour > 4 or after.month not in (3, 4, 9, 10, 11):
            continue
        hour = (after.floor("h") - epoch).total_seconds()
        before = (seconds[row] - hour) / _HOUR  # a whole hour is skipped, or comes again
        if before < -1 if steps[row] > usual else 0 <= before < 1:
            moved = earlier.setdefault((after.date(), np.sign(steps[row] - usual)), seconds < hour)
            moved[
                np.flatnonzero(np.append(True, np.abs(steps[:row]) > 5 * usual))[-1] : row + 1
            ] = True
            rows.note([row], SUMMER_TIME, warns=True)
    return sum((sign * _HOUR * one for (_, sign), one in earlier.items()), np.zeros(len(seconds)))
