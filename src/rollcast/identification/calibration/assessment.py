"""A model's scores on some data, as users read them and as a run saves them."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.settings import Noise
from rollcast.data.windows import Windows
from rollcast.estimation.replays import Replays, one_step_residuals
from rollcast.identification.calibration.metrics import (
    Scores,
    sampling_floor,
    score,
    successive_correlation,
)
from rollcast.systems.assessment import Assessment, ByState, Calibration, Outside
from rollcast.systems.features import largest_by_name
from rollcast.systems.posterior import Posterior


class Residuals:
    """One-step errors and novelty, each transition under a model that was not fitted to it."""

    def __init__(self, pairs: Sequence[tuple[Posterior, Windows]]) -> None:
        errors, deviations, novelty, excess, follows = [], [], [], [], []
        for dynamics, transitions in pairs:
            error, deviation = one_step_residuals(dynamics, transitions)
            inputs = np.nan_to_num(dynamics.inputs_of(transitions.filled()))
            errors.append(error)
            deviations.append(deviation)
            novelty.append(dynamics.support.novelty(inputs))
            excess.append(dynamics.support.excess(inputs).max(axis=0))
            follows.append(transitions.follows())
        self.layout = pairs[0][0].layout
        self.errors: Float[np.ndarray, "rows state"] = np.concatenate(errors)
        self.standardised = self.errors / np.maximum(np.concatenate(deviations), 1e-30)
        self.follows: Bool[np.ndarray, " rows"] = np.concatenate(follows)
        self.novelty: Float[np.ndarray, " rows"] = np.concatenate(novelty)
        self.excess: Float[np.ndarray, " input"] = np.max(excess, axis=0)

    def correlation(self) -> Float[np.ndarray, " state"]:
        """Returns each state's correlation between successive standardised errors."""
        later = np.flatnonzero(self.follows)
        if not len(later):
            return np.zeros(self.layout.n_state)
        standardised = np.nan_to_num(self.standardised)
        return successive_correlation(standardised[later - 1], standardised[later])

    def outside(self) -> Outside:
        """Returns how far the transitions lie from the training data."""
        excess = largest_by_name(self.layout, self.excess)
        return Outside(share=float(np.mean(self.novelty > 1)), excess=excess)


def assess(
    replays: Replays,
    scores: Mapping[Noise, Scores],
    noise: Noise,
    linear: Scores | None,
    residuals: Residuals,
    disjoint_windows: int,
    variances: Float[np.ndarray, " state"],
    trusted_coverage: float = 0.8,
) -> Assessment:
    """Returns the assessment of `replays`, which were drawn with `noise`.

    Overlapping windows tell no more than `disjoint_windows` would. `variances` are the signals'
    own. A step is trusted if its 90% interval covers `trusted_coverage`, less two standard errors,
    and if it errs less than a row taken from the logs by chance would.
    """
    chosen = scores[noise]

    def by_name(values: np.ndarray) -> ByState:
        return dict(zip(residuals.layout.state_names, values.tolist(), strict=True))

    least = trusted_coverage - 2 * np.sqrt(0.9 * 0.1 / disjoint_windows)
    by_step = {
        "miscalibration": chosen.miscalibration,
        "overconfidence": chosen.overconfidence,
        "coverage": chosen.coverage_90,
        "crps": chosen.crps,
        "rmse": np.sqrt(chosen.squared_error),
        "explained": 1 - chosen.squared_error / (variances + replays.tolerance**2),
    }
    is_trusted = (chosen.coverage_90 >= least) & ((by_step["explained"] > -1) | (variances == 0))
    return Assessment(
        **_calibration(chosen).model_dump(),
        noise=noise,
        horizon=len(chosen.crps),
        windows=chosen.windows,
        floor=sampling_floor(disjoint_windows),
        coverage=float(chosen.coverage_90.mean()),
        trusted_steps=int(np.cumprod(is_trusted.all(axis=1)).sum()),
        rmse=by_name(chosen.rmse),
        crps=by_name(chosen.crps.mean(axis=0)),
        linear_rmse=None if linear is None else by_name(linear.rmse),
        of_changes=_calibration(score(replays.changes())),
        by_noise={kind: _calibration(of_kind) for kind, of_kind in scores.items()},
        by_step={
            title: dict(zip(residuals.layout.state_names, values.T.tolist(), strict=True))
            for title, values in by_step.items()
        },
        residual_correlation=by_name(residuals.correlation()),
        outside=residuals.outside(),
        explained=by_name(by_step["explained"].mean(axis=0)),
    )


def _calibration(scores: Scores) -> Calibration:
    return Calibration(
        miscalibration=float(scores.miscalibration.mean()),
        overconfidence=float(scores.overconfidence.mean()),
    )
