"""The TOML files that users write."""

import re
import tomllib
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollcast.core.errors import RollcastError
from rollcast.core.text import as_utf8


def read_toml(path: Path) -> dict[str, Any]:
    return parsed(toml_text(path), str(path))


def toml_text(path: Path) -> str:
    try:
        return re.sub(r"\r\n?", "\n", as_utf8(path.read_bytes()).decode(errors="replace"))
    except OSError as error:
        raise RollcastError(f"cannot read {path}: {error.strerror}") from None


def parsed(text: str, file: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise RollcastError(f"{file} is not valid TOML: {error}{_quoted(text, error)}") from None


def line_of(text: str, table: str, key: str | None = None) -> int | None:
    """That on which a table begins, or one of its keys: the first without which it is not there."""
    lines, whole = text.split("\n"), 0
    for count in range(1, len(lines) + 1):
        with suppress(tomllib.TOMLDecodeError):  # within a value of several lines
            found = tomllib.loads("\n".join(lines[:count]))
            if table in found and (key is None or key in found[table]):
                return whole + 1
            whole = count
    return None


def _quoted(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The line at fault, and the name of a character there that only looks right."""
    if not (place := re.search(r"at line (\d+), column (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    found = line[int(place[2]) - 1 :][:1]
    name = "" if found.isascii() else unicodedata.name(found, "").lower()
    return f": {line[:80]!r}" + (f". Retype its {name}" if name else "")
