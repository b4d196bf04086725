"""The settings that say which model to fit, shared by every workflow."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from rollcast.models.kernels import KernelName


class ModelOptions(BaseModel):
    """Each regressor reads the options that concern it."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    kernel: KernelName = "squared-exponential"
    max_points: Annotated[int, Field(ge=8, le=4096)] = 256
