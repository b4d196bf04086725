"""From fitted forms to a posterior, or only to its mean forecasts."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.core.scaling import Scaler, fit_scaler, unroll
from rollcast.core.seeds import antithetic, stream
from rollcast.core.trees import stack
from rollcast.data.layout import Layout
from rollcast.data.series import Series
from rollcast.identification.arx import left_by
from rollcast.identification.ensemble.fitting import MAX_KERNEL_RUNS, RUN
from rollcast.identification.ensemble.residuals import fit_residual_kernel
from rollcast.identification.statespace.passes import FormRunner
from rollcast.identification.statespace.shots import find_shots
from rollcast.identification.statespace.states import with_loads
from rollcast.identification.statespace.variants import variants_of, with_gains
from rollcast.identification.survey import CELLS, Survey
from rollcast.systems.ensemble.residuals import ResidualKernel
from rollcast.systems.on_host import OnHost
from rollcast.systems.statespace.form import InnovationsForm
from rollcast.systems.statespace.model import StateSpace
from rollcast.systems.support import Support, find_support

VARIANTS, FOLD_VARIANTS = 32, 6  # the fewest draws in the final posterior, and in a fold's


def mean_paths(
    form: InnovationsForm,
    series: Series,
    starts: Int[np.ndarray, " window"],
    past: int,
    horizon: int,
) -> Float[np.ndarray, "window step state"]:
    """The standardised readings that the form foresees, from the `past` rows up to each start."""
    known = series.stretches(starts - past, past + 2)
    x = np.asarray(FormRunner(known, form).run(form).states)[past + 1 :: past + 2]
    return _free_run(form, series, x, starts + 1, horizon)


def assembled(
    survey: Survey,
    layout: Layout,
    seed: int,
    fits: Sequence[InnovationsForm],
    series: Series,
    final: bool,
) -> StateSpace:
    """The posterior about these fits, the best first, which were fitted to `series`."""
    rng = stream(seed, "variants", final)
    members = _members(survey, layout, fits, series, final, rng)
    logged = survey.series.delayed(layout.delays)
    inputs, support = coverage_of(survey, logged, series.counts)

    sample, best = series.part(CELLS), fits[0]
    done = FormRunner(sample, best).run(best)
    x, errors = np.asarray(done.states), np.asarray(done.whitened)
    host, z = OnHost(best), _with_no_noise(best, x)
    changes = host.h(host.step(z, sample.u)) - host.h(z)
    curvature = left_by(np.hstack([x, sample.u]), changes).std(axis=0)
    shots = find_shots(
        sample, errors, lambda rows, steps: _free_run(best, sample, x[rows], rows, steps)
    )
    features = inputs.on_host(_features(survey, logged.part(CELLS)))
    return StateSpace(
        members=stack(members),
        fits=len(fits),
        readings=Scaler(*jax.device_put(tuple(survey.readings))),
        actions=Scaler(*jax.device_put(tuple(survey.actions))),
        ranges=jax.device_put(series.ranges),
        curvature=jax.device_put(curvature),
        kernel=_kernel(features, errors, sample, rng) if final else None,
        shots=shots,
        layout=layout,
        inputs=inputs,
        support=support,
    )


def coverage_of(
    survey: Survey, delayed: Series, counts: Bool[np.ndarray, " rows"]
) -> tuple[Scaler, Support]:
    """The scaler and the support of the readings and inputs, in the rows that count."""
    features = _features(survey, delayed)[counts]
    inputs = fit_scaler(features)
    return inputs, find_support(inputs.on_host(features))


def _members(
    survey: Survey,
    layout: Layout,
    fits: Sequence[InnovationsForm],
    series: Series,
    final: bool,
    rng: np.random.Generator,
) -> list[InnovationsForm]:
    """The fits, and then draws from about each in turn.

    Logged actions keep to what the logs can show, so only the `final` model doubts the other gains.
    """
    has_unknown_gains = final and len(survey.unknown_gains) > 0
    if has_unknown_gains:
        fits = [with_loads(fit) for fit in fits]
    pairs = -(-(VARIANTS if final else FOLD_VARIANTS) // (2 * len(fits)))
    by_fit = [variants_of(fit, layout.order, series, 2 * pairs, rng) for fit in fits]
    variants = [variant for turn in zip(*by_fit, strict=True) for variant in turn]
    if has_unknown_gains:
        shape = len(variants), len(survey.unknown_gains), layout.n_state
        gains = survey.unknown_gains.T @ antithetic(rng, shape)
        variants = [with_gains(own, drawn) for own, drawn in zip(variants, gains, strict=True)]
    return [*fits, *variants]


def _free_run(
    form: InnovationsForm,
    series: Series,
    x: Float[np.ndarray, "window order"],
    rows: Int[np.ndarray, " window"],
    horizon: int,
) -> Float[np.ndarray, "window step state"]:
    """The readings from each of `rows` on, where the state is `x`."""
    host, states = OnHost(form, batch=256), [_with_no_noise(form, x)]
    with np.errstate(all="ignore"):
        for step in range(horizon - 1):
            states.append(host.step(states[-1], series.u.take(rows + step, axis=0, mode="clip")))
        return host.h(np.stack(states, axis=1)).clip(*series.ranges)


def _with_no_noise(
    form: InnovationsForm, x: Float[np.ndarray, "rows order"]
) -> Float[np.ndarray, "rows size"]:
    return np.pad(x, ((0, 0), (0, form.size - form.order)))


def _features(survey: Survey, delayed: Series) -> Float[np.ndarray, "rows input"]:
    readings = unroll(survey.readings[0] + survey.readings[1] * delayed.y, survey.layout.turns)
    return np.hstack([readings, survey.actions[0] + survey.actions[1] * delayed.u])


def _kernel(
    features: Float[np.ndarray, "rows input"],
    errors: Float[np.ndarray, "rows state"],
    series: Series,
    rng: np.random.Generator,
) -> ResidualKernel | None:
    """The kernel of each error, as a function of the row before. None if all are white."""
    runs = np.arange(1, len(features) - RUN, RUN)[:, None] + np.arange(RUN)
    runs = runs[(series.seen.all(axis=1) & ~series.first)[runs].all(axis=1)]
    runs = rng.permutation(runs)[:MAX_KERNEL_RUNS]
    if not len(runs):
        return None
    kernel = fit_residual_kernel(features[runs - 1], errors[runs], pure=False)
    return kernel if np.asarray(kernel.white_share).min() < 1 else None
