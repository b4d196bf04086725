"""A model's scores on some data, as users read them and as a run saves them."""

from pydantic import BaseModel

from rollcast.core.settings import Noise

ByState = dict[str, float]
ByStep = dict[str, list[float]]  # for each state


class Calibration(BaseModel):
    """How well a model's intervals hold, as means over steps and states.

    Attributes:
        miscalibration: The mean gap between an interval's level and how often it held the truth.
        overconfidence: The part of the miscalibration that comes from intervals being too narrow.
    """

    miscalibration: float
    overconfidence: float


class Outside(BaseModel):
    """How far the data lies from the training data.

    Attributes:
        share: The share of its transitions that are near no training transition.
        excess: How far each input goes beyond its training range, in standard deviations.
    """

    share: float
    excess: ByState


class Assessment(Calibration):
    """A model's scores on replays of logged actions.

    Attributes:
        noise: How the paths were drawn: smooth or independent.
        horizon: The steps in a replay.
        windows: The number of replays.
        floor: The miscalibration that a perfect forecaster would show on so few replays.
        coverage: How often the 90% interval held the truth.
        trusted_steps: The steps for which every state's 90% interval covers at least 80%, less
            two standard errors, and the forecast errs less than a row taken by chance.
        rmse: Each state's root mean square error of the mean path, in its own unit.
        crps: Each state's continuous ranked probability score, in its own unit.
        linear_rmse: The same RMSE for a linear lag model, or None if there is no fair one.
        of_changes: The calibration of each step's change, in place of the state.
        by_noise: The calibration under each kind of noise that was tried.
        by_step: The miscalibration, overconfidence, coverage, crps, rmse and explained, each by
            state and then by step.
        residual_correlation: Each state's correlation between successive one-step errors.
        outside: How far the data lies from the training data.
        explained: The share of each state's variance that the mean path explains.
        left_out: The number of readings that were left out as false.
    """

    noise: Noise
    horizon: int
    windows: int
    floor: float
    coverage: float
    trusted_steps: int
    rmse: ByState
    crps: ByState
    linear_rmse: ByState | None
    of_changes: Calibration
    by_noise: dict[Noise, Calibration]
    by_step: dict[str, ByStep]
    residual_correlation: ByState
    outside: Outside
    explained: dict[str, float] = {}
    left_out: int = 0
