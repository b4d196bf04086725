"""Checks on the values that users give, for pydantic's fields."""

from collections.abc import Collection
from typing import Any

from pydantic import AfterValidator, BeforeValidator


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


Number = BeforeValidator(_not_boolean)


def one_of(choices: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"'{value}' is not one of {', '.join(choices)}")
        return value

    return AfterValidator(check)
