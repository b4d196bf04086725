"""The settings that say which model to fit, shared by every workflow."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from rollcast.models.kernels import KernelName

Preset = Literal["default", "compact", "supple", "paper", "pets"]


class ModelOptions(BaseModel):
    """Each regressor reads the options that concern it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    linear_base: bool = False
    kernel: KernelName = "squared-exponential"
    max_points: Annotated[int, Field(ge=8, le=4096)] = 256
    preset: Preset = "default"
    members: Annotated[int, Field(ge=1, le=32)] = 5
    residual_kernel: Literal["mixed", "pure"] = "mixed"
    pooled: bool = False
