"""The TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from rollcast.core.errors import RollcastError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise RollcastError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise RollcastError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise RollcastError(f"{path} is not valid TOML: {error}") from None
