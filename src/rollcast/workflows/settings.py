"""The settings of a model, and of `fit`."""

from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from rollcast.core.protocols import Noise
from rollcast.models.options import ModelOptions
from rollcast.models.registry import FITTERS


def one_of(choices: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"'{value}' is not one of {', '.join(choices)}")
        return value

    return AfterValidator(check)


# The models that read an option; for another it would silently do nothing.
_READERS = {
    "kernel": ("gp",),
    "pooled": ("ensemble", "point"),
    "members": ("ensemble", "point"),
    "residual_kernel": ("ensemble",),
}
_WITHOUT_NETWORKS = ("gp", "dgcn", "linear")


class ModelSettings(ModelOptions):
    seed: Annotated[int, Field(ge=0)] = 0
    model: Annotated[str, one_of(FITTERS)] = "dgcn"
    noise: Noise = "independent"

    @model_validator(mode="after")
    def _options_suit_the_model(self) -> Self:
        for name, models in _READERS.items():
            changed = getattr(self, name) != ModelOptions.model_fields[name].default
            if changed and self.model not in models:
                raise ValueError(
                    f"{name} is a setting of the model {' or '.join(models)}, not of {self.model}"
                )
        return self


class FitSettings(ModelSettings):
    """`docs/forecasting.md` describes each."""

    model: Annotated[str, one_of(FITTERS)] = "ensemble"
    noise: Noise = "smooth"
    linear_base: bool = True
    max_points: Annotated[int, Field(ge=8, le=4096)] = 512
    horizon: Annotated[int, Field(ge=1, le=200)] = 10
    validation: bool = True
    recalibration: bool = True

    @model_validator(mode="before")
    @classmethod
    def _defaults_follow_the_choices(cls, given: dict[str, Any]) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if given.get("preset") == "paper":
            implied = {"linear_base": False, "recalibration": False}
            if given.get("model", "ensemble") == "ensemble":
                implied["residual_kernel"] = "pure"
        if given.get("preset", "default") != "default" and given.get("model") in _WITHOUT_NETWORKS:
            raise ValueError(
                f"preset is a setting of the model ensemble or point, not of {given['model']}"
            )
        if given.get("model") == "linear":
            implied["linear_base"] = False
        if given.get("validation") is False:
            if given.get("recalibration"):
                raise ValueError("recalibration needs validation")
            implied["recalibration"] = False
        return implied | given
