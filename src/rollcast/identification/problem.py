"""What every candidate in a race is given: the logs, the settings, and the work that they share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from rollcast.core.seeds import stream
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.data.windows import Record, Windows
from rollcast.identification.calibration.validation import Validation, validation_of
from rollcast.identification.options import FitSettings, ModelOptions
from rollcast.identification.survey import MIN_EPISODE_ROWS, MIN_STEPS, Survey, survey_of
from rollcast.systems.regressor import Regressor

MAX_COLUMNS = 24  # readings and inputs, for a state-space model
UNSCORED_SHARE = 0.06  # of an episode, before its first replay
MIN_WHOLE_SHARE = 0.3  # of the transitions, that must have no empty cell for a lag model

Work = TypeVar("Work")


class Course(NamedTuple):
    """Where a race is run."""

    validation: Validation
    # The history and dead times of the linear lag model that is the yardstick, and of its rivals.
    window: Layout


@dataclass(frozen=True, eq=False)
class Trials:
    """What `learn` knows beyond its episodes, where their observations show the whole state."""

    transitions: Windows  # those within the task's limits
    options: ModelOptions
    rng: np.random.Generator
    is_small: bool  # the system has few states, and its task was given
    last: Regressor | None  # what was fitted before the last `new_steps`
    new_steps: int
    can_end: bool  # an episode can end early
    ignored: Sequence[int]  # the states that do nothing to the plant


class FitProblem:
    """Logs that are to be identified. Nothing is computed until a candidate asks for it."""

    def __init__(
        self,
        layout: Layout,
        episodes: Sequence[Episode],
        settings: FitSettings,
        step_time: float = 1.0,
        trials: Trials | None = None,
        mixes: bool = False,
        same_row: Sequence[int] = (),
    ) -> None:
        """If it `mixes`, the answer is a mixture. `same_row` lists the inputs that act at once."""
        self.mixes = mixes
        self.same_row = same_row
        self.layout = layout
        self.episodes = episodes
        self.settings = settings
        self.step_time = step_time
        self.trials = trials
        self.rng = stream(settings.seed, "fit")
        self.course: Course | None = None
        self._shared: list[object] = []

    @cached_property
    def record(self) -> Record:
        return Record(self.episodes)

    @cached_property
    def survey(self) -> Survey:
        return survey_of(self.layout, self.episodes)

    def shared(self, kind: type[Work]) -> Work:
        """Returns `kind(self)`, which is made once for all the candidates that ask for it."""
        for work in self._shared:
            if isinstance(work, kind):
                return work
        make: Callable[..., Work] = kind
        self._shared.append(make(self))
        return self.shared(kind)

    def planned(self, plan: Callable[["FitProblem"], Course]) -> Course:
        """Returns the course. The first candidate to ask plans it, and all are scored on it."""
        if self.course is None:
            self.course = plan(self)
        return self.course

    def course_for(
        self, poles: np.ndarray, delays: Sequence[int], past: int, window: Layout
    ) -> Course:
        """Returns a course whose replays outlast `poles` and `delays`, after `past` steps.

        Replays start sooner in several short episodes, whose first transients show the most.
        """
        survey, settings = self.survey, self.settings
        horizon = settings.horizon or survey.horizon(poles, delays)
        past = min(past, int(self.record.age.max()) // 2)
        if len(self.episodes) > 1:
            past = min(past, max(int(UNSCORED_SHARE * survey.series.usual_length), window.history))
        validation = validation_of(
            self.record,
            self.layout.turns,
            horizon,
            past,
            settings.seed,
            self.rng,
            information=survey.series.information,
        )
        under_feedback = bool(survey.feedback.answers.any())
        slowest = min(survey.slowest_pole, float(np.abs(poles).max(initial=0)))
        validation = replace(validation, under_feedback=under_feedback, slowest_pole=slowest)
        return Course(validation, window)

    @property
    def may_read_every_state(self) -> bool:
        """Whether there are more than two sensors. One or two seldom read every state."""
        return self.layout.n_state > 2

    @property
    def against_structure(self) -> str | None:
        """Why no order, history or dead time can be found from these logs."""
        if self.survey.is_ample:
            return None
        return f"it needs {MIN_STEPS} steps, in episodes of {MIN_EPISODE_ROWS} rows or more"

    @property
    def against_state_space(self) -> str | None:
        """Why no state-space model can be fitted to these logs."""
        if self.against_structure:
            return self.against_structure
        if self.layout.n_state + self.layout.n_action > MAX_COLUMNS:
            return f"it takes at most {MAX_COLUMNS} columns"
        if len(self.layout.choices) > 2:
            return "a discrete action's values are not amounts"
        return None

    @property
    def against_lags(self) -> str | None:
        """Why these logs are left to the state-space models."""
        if self.against_state_space:
            return self.against_structure
        if not self.has_whole_transitions(0):
            return "most transitions have an empty cell"
        if self.survey.feedback.law.any():
            return "an input followed from the readings, so it would learn the controller's inverse"
        return None

    def has_whole_transitions(self, history: int) -> bool:
        """Tells whether enough windows of `history` earlier steps have no empty cell."""
        whole, possible = np.sum(self.record.whole > history), np.sum(self.record.age > history)
        return bool(whole > MIN_WHOLE_SHARE * possible)


def on_cpu() -> AbstractContextManager[None]:
    """Returns the context for a fit that filters row by row, which no accelerator speeds up."""
    context: AbstractContextManager[None] = jax.default_device(jax.devices("cpu")[0])
    return context
