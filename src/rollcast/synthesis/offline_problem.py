"""The problem that `train` poses: a controller from a model that no trial will correct."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import PyTree

from rollcast.controllers.controller import Controller
from rollcast.controllers.inputs import Network, PolicyInput, new_input
from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast
from rollcast.simulation import scenarios
from rollcast.simulation.mpc import Planner, planner_of
from rollcast.simulation.sampling import StepwiseSampling
from rollcast.simulation.simulator import Simulator
from rollcast.synthesis.criteria import Judgement
from rollcast.synthesis.imitation import best_start
from rollcast.synthesis.networks import forecast_for
from rollcast.synthesis.offline import GradientTrainer, rating
from rollcast.synthesis.optimiser import OFFLINE, SHAPING, Optimiser
from rollcast.synthesis.problem import (
    Checkpoint,
    ControlOptions,
    ControlProblem,
    NetworkMaker,
    Trained,
)
from rollcast.synthesis.sac.trainer import Sac, SacSettings
from rollcast.synthesis.trainer import Policy, State, Trainer


@runtime_checkable
class OfflineOptions(ControlOptions, SacSettings, Protocol):
    """The settings of `train`."""

    @property
    def algorithm(self) -> str: ...

    @property
    def model_fields_set(self) -> set[str]:
        """The names of those that were given."""


class Progress(NamedTuple):
    """How far a run had come when it was stopped."""

    epochs: int
    best: Trained | None  # of the policies that passed
    restore: Callable[[PyTree], PyTree]  # from an algorithm's first state to its last saved one


@dataclass(frozen=True, eq=False)
class OfflineProblem(ControlProblem):
    """A network is trained in epochs, under errors of gain and delay, and each is a candidate."""

    settings: OfflineOptions
    progress: Progress

    @property
    def designs_first(self) -> bool:
        return True

    @property
    def samples_plans(self) -> bool:
        return bool({"population", "iterations"} & self.settings.model_fields_set)

    @property
    def is_final(self) -> bool:
        return True

    @property
    def needs_no_last_resort(self) -> bool:
        """A design that can reach the target falls short by the logs, and so would a network."""
        return self.settings.controller == "auto" and self._can_reach

    def passes(self, judgement: Judgement) -> bool:
        """One that is stable only by doing next to nothing is of no use."""
        return judgement.stable and (judgement.is_on_target or not self._can_reach)

    @property
    def _can_reach(self) -> bool:
        return any(tuned.on_target for tuned in self.tunings.values())

    def expected_return(self, controller: Controller) -> None:
        """An epoch's rating counts a network's own costs, so a design meets it on the bench."""
        return

    def planner(self) -> Planner:
        _, last_shaping = SHAPING
        return planner_of(self.task, self.settings, last_shaping)

    def trained(self, make: NetworkMaker) -> Iterator[Trained]:
        task, settings = self.task, self.settings
        if self.progress.best is not None:
            yield self.progress.best
        if self.progress.epochs == settings.epochs:
            return
        upsets_rng, rng = stream(settings.seed, "upsets"), stream(settings.seed, "policy")
        practice = scenarios.stressed(
            task, self.simulator, self.starts, self.bench.lags, settings.robustness, upsets_rng
        )
        if settings.algorithm == "sac":  # which explores from a random policy
            sac = Sac(practice, settings)
            yield from self._epochs(sac, sac.new_actor(self._inputs(), rng), practice)
            return
        unit = cast(scenarios.typical_change(task, self.logs), np.float32)
        sampling = StepwiseSampling(settings.particles, unit)
        updates = settings.epochs * settings.updates
        optimiser = Optimiser(sampling, OFFLINE, updates, settings.learning_rate)
        untrained = make(self._inputs(), task.bounds, settings, rng)
        first = best_start(task, practice, untrained, self.logs, key_from(rng))
        trainer = GradientTrainer(practice, optimiser, settings.updates)
        yield from self._epochs(trainer, first, practice)

    def _inputs(self) -> PolicyInput:
        best = self.progress.best
        if best is not None and isinstance(best.policy, Network):
            return best.policy.inputs  # an earlier release may have chosen others than today's
        return new_input(
            self.task, self.logs, self.settings.time_input, forecast=forecast_for(self)
        )

    def _epochs(
        self, trainer: Trainer[Policy, State], first: Policy, practice: Simulator
    ) -> Iterator[Trained]:
        seed = self.settings.seed
        state = self.progress.restore(trainer.start(first, stream(seed, "learner")))
        for index in range(self.progress.epochs, self.settings.epochs):
            state, readings = trainer.epoch(state, index, stream(seed, "epoch", index))
            policy = trainer.policy(state)
            # Every epoch is rated in the same systems, none of which it was trained in.
            value, _ = rating(practice, policy, key_from(stream(seed, "rating")))
            yield Trained(policy, value, Checkpoint(state, readings))
