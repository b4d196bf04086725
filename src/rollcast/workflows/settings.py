"""The settings of a model, which `learn` and `fit` share."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rollcast.core.fields import one_of
from rollcast.core.protocols import Noise
from rollcast.models.options import ModelOptions
from rollcast.models.registry import ENSEMBLES, FITTERS

# The models that read an option; for another it would silently do nothing.
_READERS = {
    "kernel": ("gp",),
    "pooled": ENSEMBLES,
    "members": ENSEMBLES,
    "residual_kernel": ("ensemble",),
}


class ModelSettings(ModelOptions):
    seed: Annotated[int, Field(ge=0)] = 0
    model: Annotated[str, one_of(FITTERS)] = "dgcn"
    noise: Noise = "independent"

    def unread(self) -> set[str]:
        """The settings that do nothing beside the choices made."""
        return {name for name, models in _READERS.items() if self.model not in models}

    @model_validator(mode="after")
    def _options_suit_the_model(self) -> Self:
        for name, models in _READERS.items():
            changed = getattr(self, name) != ModelOptions.model_fields[name].default
            if changed and self.model not in models:
                raise ValueError(
                    f"{name} is a setting of the model {' or '.join(models)}, not of {self.model}"
                )
        return self
