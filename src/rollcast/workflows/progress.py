"""Progress bars on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

# Users' text must stay text, so nothing printed here is read as markup.
STDERR = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_bar(label: str, total: int | None, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances the bar. It is drawn only on a terminal."""
    columns = TextColumn(label, markup=False), BarColumn(), TimeElapsedColumn()
    hidden = not (shown and STDERR.is_terminal)
    if hidden:
        yield lambda amount: None
        return
    with Progress(*columns, console=STDERR, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)
