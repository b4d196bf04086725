"""What a user should be told about a model, in sentences."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import special

from rollcast.core.scaling import fit_scaler
from rollcast.data.windows import Windows
from rollcast.identification.calibration.assessment import Residuals
from rollcast.systems.assessment import Assessment
from rollcast.systems.features import regression_pairs
from rollcast.systems.linear import least_squares, whitening


def on_accuracy(
    assessment: Assessment, tolerance: Float[np.ndarray, " state"], data: str, worse: float = 1.05
) -> list[str]:
    """Names the states whose RMSE is over `worse` times the linear model's."""
    if assessment.linear_rmse is None:
        return []
    losses = [
        f"{name} ({rmse:.3g} against {assessment.linear_rmse[name]:.3g})"
        for (name, rmse), slack in zip(assessment.rmse.items(), tolerance, strict=True)
        if rmse > worse * assessment.linear_rmse[name] + slack
    ]
    message = f"on {data} a linear model has a lower RMSE for {', '.join(losses)}"
    return [f"{message}; consider --model linear"] if losses else []


def on_worth(assessment: Assessment, min_explained: float = 0.1) -> list[str]:
    """Names the states of whose variance the forecasts explain under `min_explained`.

    It is said first, because wide enough intervals hold round any forecast.
    """
    names = [name for name, share in assessment.explained.items() if share < min_explained]
    if not names:
        return []
    by_step = assessment.by_step["explained"]
    useful = min(np.argmax(np.less(by_step[name], min_explained)) for name in names)
    reach = f"beyond step {useful}" if useful else "at any step"
    return [
        f"this model forecasts {', '.join(names)} no better than the signal's mean does, {reach}"
    ]


def on_left_out(result: Assessment) -> str:
    """Says how many readings were left out as false."""
    if result.left_out == 1:
        return "1 reading was left out as false."
    return f"{result.left_out:,} readings were left out as false."


def on_coverage(assessment: Assessment) -> str:
    """Says for how many steps the intervals hold."""
    step, horizon = assessment.trusted_steps, assessment.horizon
    if step == horizon:
        return f"The intervals hold for {horizon} of {horizon} steps."
    if _has_run_away(assessment):
        return f"The forecasts can be trusted for {step} of {horizon} steps, and then run away."
    coverage = assessment.by_step["coverage"]
    covered, name = min((by_step[step], name) for name, by_step in coverage.items())
    return (
        f"The intervals first fall short at step {step + 1} of {horizon}, where the 90% "
        f"interval of {name} covers {covered:.0%}."
    )


def on_trust(assessment: Assessment, max_outside: float = 0.2) -> list[str]:
    """Warns of narrow intervals, and of over the share `max_outside` of unfamiliar transitions."""
    advice = []
    if assessment.trusted_steps < assessment.horizon and _is_narrow_beyond_chance(assessment):
        advice.append(
            f"the intervals are too narrow at step {assessment.trusted_steps + 1} of "
            f"{assessment.horizon}"
        )
    if assessment.outside.share > max_outside:
        advice.append(
            f"{assessment.outside.share:.0%} of these transitions are unlike any in the "
            "training data"
        )
    return advice


def _has_run_away(assessment: Assessment) -> bool:
    """Tells whether the first step that is not trusted errs more than a row taken by chance."""
    by_state = assessment.by_step.get("explained", {}).values()
    return any(shares[assessment.trusted_steps] <= -1 for shares in by_state)


def _is_narrow_beyond_chance(assessment: Assessment, level: float = 0.01) -> bool:
    """Tests the worst coverage against 90%, by the binomial law and Bonferroni's correction."""
    coverage = np.array(list(assessment.by_step["coverage"].values()))
    inside = np.ceil(coverage.min() * assessment.windows - 1e-9)
    return bool(special.bdtr(inside, assessment.windows, 0.9) * coverage.size < level)


def on_history(
    residuals: Residuals,
    parts: Sequence[Windows],
    more_lags: Sequence[int] = (1, 2, 4),
    min_explained: float = 0.15,
    nearly_all: float = 0.85,
) -> list[str]:
    """Suggests more history if earlier steps explain `min_explained` of a residual's variance.

    It suggests the first of `more_lags` that has the share `nearly_all` of the best gain. `parts`
    are the transitions that gave the residuals.
    """
    layout, gains = residuals.layout, _gains_from_lags(residuals, parts, more_lags)
    if gains is None or gains.max() < min_explained:
        return []
    enough = int(np.argmax(gains.max(axis=1) >= nearly_all * gains.max()))
    return [
        f"earlier steps explain {gains[enough].max():.0%} of the error in "
        f"{layout.state_names[gains[enough].argmax()]}; "
        f"try --history {layout.history + more_lags[enough]}"
    ]


def _gains_from_lags(
    residuals: Residuals,
    parts: Sequence[Windows],
    more_lags: Sequence[int],
    negligible: float = 0.02,
) -> Float[np.ndarray, "lags state"] | None:
    """Returns the share of each residual's variance that each of `more_lags` would explain.

    That is 0 for a residual under the share `negligible` of its state's change. There is no answer
    if the transitions have gaps, or fewer than ten rows for each weight.
    """
    layout, reach = residuals.layout, max(more_lags)
    pairs = [regression_pairs(layout, part) for part in parts]
    x, changes = (np.concatenate(column) for column in zip(*pairs, strict=True))
    rows = np.flatnonzero(np.convolve(residuals.follows, np.ones(reach))[: len(x)] == reach)
    if len(rows) < 10 * (x.shape[1] + layout.n_state + layout.n_action):
        return None
    if np.isnan(x).any() or np.isnan(changes).any():
        return None
    errors, typical = residuals.errors[rows], changes.std(axis=0)
    matters = (errors.std(axis=0) > negligible * typical) & (typical > 0)

    def unexplained(lags: int) -> Float[np.ndarray, " state"]:
        inputs = np.hstack([x[rows - lag] for lag in range(lags + 1)])
        inputs = fit_scaler(inputs).on_host(inputs)
        white = whitening(inputs, errors)
        left = errors - errors.mean(axis=0) - inputs @ least_squares(inputs, errors, white)
        freedom = len(rows) - 1 - np.count_nonzero(white.any(axis=0))
        return np.sum(left**2, axis=0) / max(freedom, 1) + 1e-300

    now = unexplained(0)
    return np.array([np.where(matters, 1 - unexplained(lags) / now, 0) for lags in more_lags])
