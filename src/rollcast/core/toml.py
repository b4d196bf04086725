"""The TOML files that users write."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from rollcast.core.errors import RollcastError
from rollcast.core.text import as_utf8


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = re.sub(r"\r\n?", "\n", as_utf8(path.read_bytes()).decode(errors="replace"))
        return tomllib.loads(text)
    except OSError as error:
        raise RollcastError(f"cannot read {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise RollcastError(f"{path} is not valid TOML: {error}{_quoted(text, error)}") from None


def _quoted(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The line at fault, and the name of a character there that only looks right."""
    if not (place := re.search(r"at line (\d+), column (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    found = line[int(place[2]) - 1 :][:1]
    name = "" if found.isascii() else unicodedata.name(found, "").lower()
    return f": {line[:80]!r}" + (f". Retype its {name}" if name else "")
