"""A column's cells as numbers."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from rollcast.core.errors import RollcastError

Place = Callable[[int], str]  # a cell's position in its column -> where a user finds it

MISSING = (
    "",
    "-",
    "--",
    "\u2013",
    "—",
    "?",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "-nan",
    "null",
    "none",
    "<na>",
)
_SWITCH = {"true": "1", "false": "0"}


def as_text(cells: pd.Series) -> pd.Series:
    """Stripped strings, with every spelling of an empty cell as NA."""
    text = cells.astype("string[pyarrow]").str.strip()
    return text.mask(text.str.lower().isin(MISSING))


def refuse_first(
    bad: Bool[np.ndarray, " rows"], cells: pd.Series, place: Place, complaint: str
) -> None:
    if bad.any():
        index = int(bad.argmax())
        value = str(cells.iloc[index])[:60]
        raise RollcastError(f"{place(index)}: column '{cells.name}' holds {value!r}, {complaint}")


def to_numbers(cells: pd.Series, place: Place, decimal: str = ".") -> Float[np.ndarray, " rows"]:
    """Finite values, and NaN for empty cells. Anything else is refused."""
    if cells.dtype.kind in "biuf":
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        text = as_text(cells).str.lower().replace(_SWITCH)
        if decimal == ",":
            refuse_first(
                text.str.fullmatch(r"[-+\d.,e]*\.[-+\d.,e]*").to_numpy(bool, na_value=False),
                cells,
                place,
                "with a point, while the file has commas in numbers too; "
                "save it with one decimal mark and no thousands separators",
            )
            text = text.str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        refuse_first(
            np.isnan(values) & text.notna().to_numpy(),
            cells,
            place,
            "which is not a plain number; correct it, empty the cell or remove the row",
        )
    refuse_first(np.isinf(values), cells, place, "which is not finite; correct or empty the cell")
    return values
