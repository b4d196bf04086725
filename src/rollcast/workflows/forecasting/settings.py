"""The settings of `fit`."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from rollcast.core.fields import one_of
from rollcast.core.protocols import Noise
from rollcast.models.registry import ENSEMBLES, FITTERS
from rollcast.workflows.settings import ModelSettings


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
        model = str(given.get("model", "ensemble"))
        if given.get("preset") == "paper":
            implied = {"linear_base": False, "recalibration": False}
            if model == "ensemble":
                implied["residual_kernel"] = "pure"
        if (
            given.get("preset", "default") != "default"
            and model in FITTERS
            and model not in ENSEMBLES
        ):
            raise ValueError(f"preset is a setting of the model ensemble or point, not of {model}")
        if model == "linear":
            implied["linear_base"] = False
        if given.get("validation") is False:
            if given.get("recalibration"):
                raise ValueError("recalibration needs validation")
            implied["recalibration"] = False
        return implied | given
