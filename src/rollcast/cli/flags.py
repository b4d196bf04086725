"""A command's flags, from the settings that declare them."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Option

from rollcast.cli.session import keep_to
from rollcast.core.settings import meaning_of, noted, shown_default

Command = Callable[..., None]

Run = Annotated[Path, Argument(metavar="DIR", help="A run saved by fit or learn.")]
AsJson = Annotated[bool, Option("--json", help="Print the result alone, as JSON.")]


def with_flags(*groups: Any, but: Collection[str] = ()) -> Callable[[Command], Command]:
    """The command gets those that were typed, as `**options`. The rest keep their defaults."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            command(**{name: value for name, value in given.items() if value is not None})

        *own, _ = inspect.signature(command).parameters.values()
        flags = [_flag(one, name) for one in groups for name in one.model_fields if name not in but]
        run.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        return run

    return decorate


def _flag(settings: Any, name: str) -> inspect.Parameter:
    field = settings.model_fields[name]
    of, default = noted(field, "of"), shown_default(field)
    text = [meaning_of(settings, name), of and f"For {of}", default and f"Default: {default}"]
    kind, metavar = _typed_as(field.annotation)
    option = Option(
        help=". ".join(filter(None, text)) + ".",
        metavar=metavar,
        callback=keep_to if name == "device" else None,
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=Annotated[kind | None, option])


def _typed_as(annotation: Any) -> tuple[Any, str | None]:
    """What is not a number or a switch is passed on as text, for the settings to check."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is tuple:
        return list[str] if inner[0] is str else str, "A,B"
    if origin is Literal:
        return str, None
    return _typed_as(inner[0]) if inner else (annotation, None)  # through Optional and Annotated
