"""The settings that say which model to fit, and how."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import JsonValue, model_validator

from rollcast.core.settings import Noise, Seeded, one_of, setting
from rollcast.core.toml import read_toml
from rollcast.systems.kernel_names import KernelName

AUTO, STATE_SPACE, PHYSICS = "auto", "state-space", "physics"
ENSEMBLES = ("ensemble", "point")
LAG_HORIZON = 10  # the steps of the replays on which a lag model is calibrated

# The name of a lag model's regressor, and any name that a candidate answers to.
ModelName = Annotated[str, one_of("rollcast.identification.registry:FITTERS")]
AnyModelName = Annotated[str, one_of("rollcast.identification.candidates:model_names")]
Preset = Literal["default", "compact", "supple", "paper", "pets"]


class ModelOptions(Seeded):
    """The defaults are those of `learn`. Each regressor reads the options that concern it."""

    model: ModelName = "dgcn"
    noise: Noise = setting(
        "independent", "smooth keeps each path in one drawn system; independent draws at each step"
    )
    linear_base: bool = setting(
        False,
        "Fit least squares first, and let the regressor learn only what that leaves",
        "on for networks that are not pooled",
    )
    physics: Path | None = setting(None, "A TOML file of the plant's equations", of=PHYSICS)
    kernel: KernelName = setting(
        "squared-exponential",
        "The kernel: squared-exponential, matern-1/2, matern-3/2, matern-5/2 or rational-quadratic",
        of="gp",
    )
    max_points: int = setting(
        256, "The most inducing points of gp or dgcn", "256; 128 for moments", ge=8, le=4096
    )
    preset: Preset = "default"
    members: int = setting(
        5, "The number of networks in the ensemble", of="ensemble, point", ge=1, le=32
    )
    residual_kernel: Literal["mixed", "pure"] = setting(
        "mixed", "mixed learns a share of white noise; pure is the paper's kernel", of="ensemble"
    )
    pooled: bool = setting(
        False,
        "Draw from the members' pooled Gaussian, not from one for each path",
        of="ensemble, point",
    )

    @property
    def parts(self) -> list[str]:
        return [self.model]

    def as_data(self) -> dict[str, JsonValue]:
        """Gives equations by their checksum, so that a run is not resumed under others."""
        if self.physics is None:
            return super().as_data()
        digest = hashlib.sha256(repr(read_toml(self.physics)).encode()).hexdigest()[:12]
        return super().as_data() | {"physics": f"equations with the checksum {digest}"}

    @model_validator(mode="after")
    def _has_its_equations(self) -> "ModelOptions":
        if self.model == PHYSICS and self.physics is None:
            raise ValueError("the model physics needs its equations: give physics, a TOML file")
        return self


class FitSettings(ModelOptions):
    """The settings of `fit`."""

    model: AnyModelName = setting(
        AUTO,
        "auto, state-space, physics, or a lag model: dgcn, gp, ensemble, point or linear",
        "auto; physics given equations; state-space given order; "
        "ensemble given history or a lag model's setting",
    )
    order: int | None = setting(
        None, "The number of the plant's states", "found", STATE_SPACE, ge=1, le=32
    )
    noise: Noise = setting("smooth", "")
    linear_base: bool = setting(True, "")
    max_points: int = setting(512, "", ge=8, le=4096)
    preset: Preset = setting(
        "default",
        "default is compact or supple, as the data suggests. paper has the published network, "
        "schedule and kernel, with no linear base or recalibration; pets has three layers of 500",
        of="ensemble, point",
    )
    horizon: int | None = setting(
        None, "Steps in a validation replay", "the settling time; 10 for a lag model", ge=1, le=1000
    )
    validation: bool = setting(
        True, "Check the model on held-out folds. If off, one model is trained in place of four"
    )
    recalibration: bool = setting(
        True, "Scale the noise, and the share of the nonlinear mean, to the held-out replays"
    )

    @property
    def parts(self) -> list[str]:
        """A model that a user has added to the candidates may have an order too."""
        is_added = self.model not in (AUTO, STATE_SPACE, PHYSICS) and not _is_lag_model(self.model)
        return [self.model, STATE_SPACE] if is_added else [self.model]

    @model_validator(mode="before")
    @classmethod
    def _defaults_follow_the_choices(cls, given: dict[str, object]) -> dict[str, object]:
        model = cls._model_implied_by(given)
        implied: dict[str, object] = {}
        if given.get("preset") == "paper":
            implied = {"linear_base": False, "recalibration": False}
            if model == "ensemble":
                implied["residual_kernel"] = "pure"
        if _is_lag_model(model):
            implied["horizon"] = LAG_HORIZON
        if model == "linear":
            implied["linear_base"] = False
        if given.get("validation") is False:
            if given.get("recalibration"):
                raise ValueError("recalibration needs validation")
            implied["recalibration"] = False
        return implied | given | {"model": model}

    @classmethod
    def _model_implied_by(cls, given: dict[str, object]) -> str:
        """Returns the model that was named, or else the one whose settings were given."""
        model = str(given.get("model", AUTO))
        if model != AUTO:
            return model
        if given.get("physics"):
            return PHYSICS
        if given.get("order"):
            return STATE_SPACE
        of_lags = "linear_base", "preset", "members", "residual_kernel", "pooled", "validation"
        if any(given.get(key) not in (None, cls.model_fields[key].default) for key in of_lags):
            return "ensemble"
        return AUTO


def _is_lag_model(model: str) -> bool:
    from rollcast.identification.registry import FITTERS  # late, so that --help imports no JAX

    return model in FITTERS
