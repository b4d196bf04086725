"""The settings of `learn` and `Learner`."""

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, model_validator

from rollcast.control.policies import NETWORKS
from rollcast.core.protocols import Noise
from rollcast.models.options import ModelOptions
from rollcast.models.registry import FITTERS


def one_of(choices: Collection[str]) -> AfterValidator:
    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(f"'{value}' is not one of {', '.join(choices)}")
        return value

    return AfterValidator(check)


class LearnSettings(ModelOptions):
    """`docs/learning.md` describes each."""

    seed: Annotated[int, Field(ge=0)] = 0
    model: Annotated[str, one_of(FITTERS)] = "dgcn"
    noise: Noise = "independent"
    propagation: Literal["sampling"] = "sampling"
    controller: Annotated[str, one_of(NETWORKS)] = "rbf"
    units: Annotated[int, Field(ge=1, le=1024)] = 35
    time_input: bool | None = None
    particles: Annotated[int, Field(ge=1, le=2048)] = 16
    restarts: Annotated[int, Field(ge=1, le=32)] = 3
    steps: Annotated[int, Field(ge=1, le=100_000)] = 200
    learning_rate: Annotated[float, Field(gt=0)] = 0.08

    @model_validator(mode="after")
    def _kernel_needs_gp(self) -> "LearnSettings":
        if self.kernel != "squared-exponential" and self.model != "gp":
            raise ValueError(f"kernel is a setting of the model gp, not of {self.model}")
        return self
