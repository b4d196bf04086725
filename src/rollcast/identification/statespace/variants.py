"""Forms that the logs allow as well as the fitted one: draws from a Laplace posterior.

    θ ~ N(θ̂, (JᵀJ / τ + precision)⁻¹)

The posterior's flattest directions are curved, so that a straight step along them soon ruins a
model. Those are damped until the draws fit the logs as they should, and each draw is checked.
"""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from rollcast.data.series import Series
from rollcast.identification.prediction_error import PredictionErrorFit, halved_until
from rollcast.identification.statespace.forms import poles
from rollcast.identification.statespace.passes import FormRunner, RunawayTest
from rollcast.identification.statespace.priors import prior_of
from rollcast.identification.statespace.states import LOAD_POLE, Form

MOST_ROWS = 8192  # on which the posterior's curvature is taken, and draws are checked


def variants_of(
    form: Form, order: int, series: Series, count: int, rng: np.random.Generator
) -> list[Form]:
    """`count` draws, in opposite pairs. Only the plant's weights vary, and not the noise's."""
    part = series.part(MOST_ROWS)
    problem = PredictionErrorFit[Form](
        FormRunner(part, form), prior_of(form, order, part.varies, noise=False)
    )
    fitted = problem.tried(form)
    J = problem.jacobian(fitted)
    JTJ = J.T @ J
    if not np.isfinite(JTJ).all():
        return [form] * count
    share = part.scored.sum() / series.scored.sum()
    hessian = JTJ / (share * fitted.correlation_time) + np.diag(problem.precision)
    curvatures, directions = np.linalg.eigh(hessian)
    curvatures = np.maximum(curvatures, 0)
    is_stable = np.abs(poles(form)).max() < 1
    runs_away = RunawayTest(part, form)
    must_stay = not form.is_linear and not runs_away(form)
    normal = rng.normal(size=(count // 2, len(curvatures)))

    def steps(damping: float) -> Float[np.ndarray, "draw free"]:
        deviations = np.sqrt(curvatures) / (curvatures + damping * curvatures.mean() + 1e-300)
        return normal * deviations @ directions.T

    def fits(step: Float[np.ndarray, " free"]) -> bool:
        """Whether the cost rises as the Gaussian says. In a pair, first-order changes cancel."""
        pair = [problem.moved(form, side * step) for side in (1, -1)]
        if is_stable and max(np.abs(poles(variant)).max() for variant in pair) >= 1:
            return False
        if must_stay and any(map(runs_away, pair)):
            return False
        rise = np.mean([problem.tried(variant).cost for variant in pair]) - fitted.cost
        return bool(rise < 2 * step @ JTJ @ step + 2)

    dampings = 10.0 ** np.arange(-14, 1, 2)  # from none to as much as the mean curvature
    with np.errstate(all="ignore"):
        least = bisect_left(dampings[:-1], True, key=lambda damping: fits(steps(damping)[0]))
        kept = [halved_until(fits, step, 4) for step in steps(dampings[least])]
    return [problem.moved(form, side * step) for step in kept for side in (1, -1)]


def with_gains(variant: Form, gains: Float[np.ndarray, "input state"]) -> Form:
    """Inputs whose effect the logs cannot show move the last states, which the readings add."""
    linear = np.array(variant.transition.linear)
    linear[variant.order : -1, -gains.shape[1] :] = (1 - LOAD_POLE) * gains
    return replace(variant, transition=replace(variant.transition, linear=linear))
