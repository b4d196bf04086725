"""A time column as numbers: its own, or seconds for dates, clock times and durations."""

import re
from datetime import datetime

import numpy as np
import pandas as pd
from jaxtyping import Float

from rollcast.data.logs.cells import Place, as_text, refuse_first, to_numbers

Stamps = tuple[Float[np.ndarray, " rows"], np.datetime64 | None]  # times, and the date of time 0

_DAY = 86_400.0
_NUMBER = re.compile(r"[-+]?[\d.,]*\d\.?(e[-+]?\d+)?", re.IGNORECASE)
_DOTTED_DATE = re.compile(r"\d+\.\d+\.\d+")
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


def to_times(cells: pd.Series, place: Place, decimal: str = ".") -> Stamps:
    if cells.dtype.kind == "M":
        return _since_first(pd.to_datetime(cells, utc=True))
    if cells.dtype.kind == "m":
        return cells.dt.total_seconds().to_numpy(np.float64, na_value=np.nan), None
    if holds_numbers(cells):
        return to_numbers(cells, place, decimal), None

    text = as_text(cells)
    filled = text.notna().to_numpy()
    text = text.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True).str.replace(" UTC", "Z")
    readings = _readings(text)
    unread = [filled & np.isnan(times) for times, _ in readings] or [filled]
    refuse_first(min(unread, key=np.sum), cells, place, _UNREADABLE)
    (times, epoch), *others = (
        reading for reading, bad in zip(readings, unread, strict=True) if not bad.any()
    )
    for other, other_epoch in others:
        refuse_first(
            np.abs(times - other) > 1e-6,
            cells,
            place,
            "which can be read day first or month first; write dates as 2024-01-31",
        )
        if other_epoch != epoch:  # the intervals are certain, though the date is not
            epoch = None
    return times, epoch


def holds_numbers(cells: pd.Series) -> bool:
    """Judged by the first cell that is not empty."""
    if cells.dtype.kind in "biuf":
        return True
    first = next(iter(as_text(cells).dropna()), "0")
    return bool(_NUMBER.fullmatch(first) and not _DOTTED_DATE.fullmatch(first))


def _readings(text: pd.Series) -> list[Stamps]:
    """The column read in each way that suits its first stamp."""
    first = text.dropna().iloc[0]
    if _DURATION.fullmatch(first):
        seconds = pd.to_timedelta(text, errors="coerce").dt.total_seconds()
        return [(_past_midnight(seconds), None)]
    if re.fullmatch(r"\d{4}-?\d\d-?\d\d([T ][-+\d:. Z]*)?", first):
        return [_since_first(pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True))]

    text = text.str.replace("[,\\s\u00a0\u202f]+", " ", regex=True)
    text = text.str.replace(r"(:\d\d:\d\d)( |$)", r"\1.0\2", regex=True)
    first, readings = text.dropna().iloc[0], list[Stamps]()
    for form in (form for form in _FORMATS if form and _suits(first, form)):
        moments = pd.to_datetime(text, format=form, errors="coerce", utc=True)
        if "%d" in form:
            readings.append(_since_first(moments))
        else:
            seconds = (moments - moments.dt.normalize()).dt.total_seconds()
            readings.append((_past_midnight(seconds), None))
    return readings


def _suits(stamp: str, form: str) -> bool:
    try:
        datetime.strptime(stamp, form)
    except ValueError:
        return False
    return True


def _since_first(moments: pd.Series) -> Stamps:
    known = moments.dropna()
    if known.empty:
        return np.full(len(moments), np.nan), None
    seconds = (moments - known.iloc[0]).dt.total_seconds()
    return seconds.to_numpy(np.float64, na_value=np.nan), known.iloc[0].to_datetime64()


def _past_midnight(seconds: pd.Series) -> Float[np.ndarray, " rows"]:
    """A clock that falls by nearly a day has passed midnight."""
    days = seconds.ffill().diff().between(-_DAY, -0.9 * _DAY).cumsum()
    return (seconds + _DAY * days).to_numpy(np.float64, na_value=np.nan)
