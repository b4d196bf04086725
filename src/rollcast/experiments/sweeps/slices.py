"""A cell's work in slices of time, between which it is a checkpoint that any worker can take up.

`learn` and `train` resume from their folders. So a checkpoint is the cell's scratch folder, zipped.
"""

import io
import zipfile
from collections.abc import Callable, Collection
from contextvars import ContextVar
from pathlib import Path

from rollcast.core.errors import RollcastError

_PAUSED_AT = "paused-at"  # a file with the number of the last epoch or trial of the last slice

is_slice_over: ContextVar[Callable[[], bool]] = ContextVar("is_slice_over", default=lambda: False)


class Paused(Exception):
    """Stops a job whose slice is over, once it has saved an epoch or a trial."""


def pause_if_due(scratch: Path, number: int) -> None:
    """Call it after each epoch or trial. A resumed run tells of its old ones again."""
    mark = scratch / _PAUSED_AT
    if is_slice_over.get()() and not (mark.exists() and number <= int(mark.read_text())):
        mark.write_text(str(number))
        raise Paused


def checkpoint_of(scratch: Path, but: Collection[Path]) -> bytes:
    """Return the folder's files as one archive, `but` for some that travel anyway."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path in files_under(scratch):
            if path not in but:
                archive.write(path, path.relative_to(scratch))
    return content.getvalue()


def checkpoint_name(key: str) -> str:
    """Return the name of a cell's checkpoint in the sweep's folder."""
    return f"unfinished-{key}.zip"


def restore(checkpoint: bytes, key: str, scratch: Path) -> None:
    try:
        with zipfile.ZipFile(io.BytesIO(checkpoint)) as archive:
            archive.getinfo(_PAUSED_AT)  # one that is cut short may pass for an .npz inside it
            archive.extractall(scratch)
    except (zipfile.BadZipFile, KeyError):
        raise RollcastError(
            f"its checkpoint is damaged; delete {checkpoint_name(key)} to start it over"
        ) from None


def files_under(folder: Path) -> list[Path]:
    """Return every file under the folder, but for hidden ones such as its lock."""
    return [path for path in folder.rglob("[!.]*") if path.is_file()]
