"""Which models are tried on the held-out replays, and which is kept."""

from dataclasses import dataclass, replace

import jax
import numpy as np

from rollcast.core.errors import RollcastError
from rollcast.data.windows import Record
from rollcast.models.arx import find_history, is_curved, regressed
from rollcast.models.calibration.validation import Candidate, Validation, validation_of
from rollcast.models.lags import MAX_INPUTS, LagFit, linear_settings
from rollcast.models.options import AUTO, LAG_HORIZON, STATE_SPACE, FitSettings
from rollcast.models.statespace.identification import Identification
from rollcast.models.survey import FEWEST, SHORTEST, Survey

MOST_SENSORS = 8  # for which auto tries a state-space model
MOST_COLUMNS = 24  # states and actions, for any state-space model
EDGE = 1.03  # how many times smaller an error must be, to displace the model before it
NONLINEAR_EDGE = 1.05  # and further, for a nonlinear model
HIDES_LITTLE = 1.5  # a linear model's error with no history, over that with it
CLEARLY = 0.8  # a share of a linear lag model's error
WHOLE = 0.3  # the share of transitions with no empty cell that a lag model needs


@dataclass(frozen=True, eq=False)
class Choice:
    validation: Validation
    candidates: list[Candidate]
    yardstick: LagFit | None  # a linear lag model
    identification: Identification | None = None

    @property
    def best(self) -> Candidate:
        """Of those that are alike, the first: a state-space model tells noise from the plant."""

        def cost(one: Candidate) -> float:
            return one.error * NONLINEAR_EDGE**one.is_nonlinear

        least = min(map(cost, self.candidates))
        return next(one for one in self.candidates if cost(one) <= EDGE * least)


def choose(
    survey: Survey, record: Record, settings: FitSettings, rng: np.random.Generator
) -> Choice:
    layout, seed, linear = survey.layout, settings.seed, linear_settings(settings)
    if settings.model not in (AUTO, STATE_SPACE):
        horizon = settings.horizon or LAG_HORIZON
        validation = validation_of(record, layout.turns, horizon, layout.history, seed, rng)
        only = LagFit(layout, record, settings, rng).candidate(validation)
        return Choice(validation, [only], LagFit(layout, record, linear, rng))

    identification, delays = _identified(survey, record, settings), survey.delays
    if identification is not None:
        delays, poles = identification.layout.delays, identification.poles
    else:
        rows = np.flatnonzero(~survey.sample.first[1:])
        before = np.hstack([survey.sample.y, survey.sample.u])[rows]
        poles = np.linalg.eigvals(regressed(before, survey.sample.y[rows + 1])[: layout.n_state])
    sample, late = survey.sample.delayed(delays), max(delays, default=0)
    history = min(find_history(sample), MAX_INPUTS // (layout.n_state + layout.n_action) - 2)

    def lags(history: int, chosen: FitSettings) -> LagFit:
        return LagFit(
            replace(layout, history=history + late, delays=delays), record, chosen, rng, True
        )

    yardstick: LagFit | None = lags(history, linear)
    if yardstick and not (
        yardstick.can_be_validated and _whole_share(record, history + late) > WHOLE
    ):
        yardstick = None
    if identification is None and yardstick is None:
        lags(0, linear).check_size()
        history, yardstick = 0, lags(0, linear)
    past = max(history + late, identification.layout.history if identification else 0)
    horizon, past = (
        settings.horizon or survey.horizon(poles, delays),
        min(past, record.age.max() // 2),
    )
    validation = validation_of(record, layout.turns, horizon, int(past), seed, rng)
    validation = replace(validation, under_feedback=bool(survey.feedback.answers.any()))
    with jax.default_device(jax.devices("cpu")[0]):  # a filter goes row by row
        tried = identification.candidates(validation) if identification else []
    # Only a state-space model leaves out an input that followed from the readings.
    if settings.model == AUTO and yardstick and not (tried and survey.feedback.law.any()):
        leader = Choice(validation, tried, None).best if tried else None
        plain = {history: lags(history, linear).candidate(validation)}
        is_nonlinear = leader is not None and leader.is_nonlinear
        # Networks on a window are for states that are read. One sensor seldom reads them all.
        is_settled = (
            leader and layout.n_state == 1 and leader.error < CLEARLY * plain[history].error
        )
        hopeful = []
        if not is_settled and (is_nonlinear or is_curved(sample, history)):
            plain[0] = plain.get(0) or lags(0, linear).candidate(validation)
            least = min(one.error for one in plain.values())
            hopeful = [one for one in sorted(plain) if plain[one].error <= HIDES_LITTLE * least]
        networks = settings.model_copy(update={"model": "ensemble"})
        tried += [*plain.values(), *(lags(one, networks).candidate(validation) for one in hopeful)]
    return Choice(validation, tried, yardstick, identification)


def _identified(survey: Survey, record: Record, settings: FitSettings) -> Identification | None:
    layout, asked = survey.layout, settings.model == STATE_SPACE
    obstacles = {
        f"it needs {FEWEST} steps, in episodes of {SHORTEST} rows or more": not survey.is_ample,
        f"it takes at most {MOST_COLUMNS} columns": layout.n_state + layout.n_action > MOST_COLUMNS,
        "a discrete action's values are not amounts": len(layout.choices) > 2,
    }
    for reason in (reason for reason, holds in obstacles.items() if holds):
        if asked:
            raise RollcastError(f"no state-space model can be fitted: {reason}")
        return None
    if not asked and layout.n_state > MOST_SENSORS and _whole_share(record, 0) > WHOLE:
        return None
    with jax.default_device(jax.devices("cpu")[0]):
        return Identification(survey, settings, layout.history)


def _whole_share(record: Record, history: int) -> float:
    return float(np.sum(record.whole > history) / max(np.sum(record.age > history), 1))
