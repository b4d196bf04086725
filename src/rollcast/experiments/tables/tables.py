"""Our results and the published ones as rows of one table, with a column for each data set."""

from collections.abc import Callable, Sequence

import pandas as pd

from rollcast.experiments.tables.published import DATA_SETS

Row = dict[str, object]


def with_panels(rows: pd.DataFrame) -> pd.DataFrame:
    """Each row's data set by its title, in the paper's order."""
    titles = [DATA_SETS[pair] for pair in zip(rows.task, rows.dataset, strict=True)]
    order = {title: place for place, title in enumerate(DATA_SETS.values())}
    return rows.assign(panel=titles).sort_values("panel", key=lambda c: c.map(order), kind="stable")


def ours(rows: pd.DataFrame, cell: Callable[[pd.DataFrame], str], source: str = "ours") -> Row:
    found = {title: rows[rows.panel == title] for title in DATA_SETS.values()}
    return {"source": source} | {
        title: cell(one) if len(one) else "" for title, one in found.items()
    }


def theirs(numbers: Sequence[Sequence[float]], form: str) -> Row:
    cells = [form.format(*values).replace("-", "−") for values in zip(*numbers, strict=True)]
    padded = [""] * (len(DATA_SETS) - len(cells)) + cells
    return {"source": "paper", **dict(zip(DATA_SETS.values(), padded, strict=True))}
