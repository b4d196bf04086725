"""A controller designed or trained in a model, saved as it goes, and then put to the test."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rollcast.controllers.controller import Controller
from rollcast.controllers.linear_mpc import LinearMpc
from rollcast.controllers.predictive import Predictive
from rollcast.core.errors import RollcastError
from rollcast.core.seeds import key_from, stream
from rollcast.data.time_units import seconds_in
from rollcast.data.windows import evenly
from rollcast.report.steps import Steps
from rollcast.report.training import training_report
from rollcast.runs.store import RunStore
from rollcast.simulation import cautions
from rollcast.simulation.mpc import Mpc, Planner
from rollcast.simulation.results import Epoch, Outlook
from rollcast.simulation.scenarios import Rollouts, rollouts_of
from rollcast.simulation.simulator import Simulator
from rollcast.simulation.starts import STARTS, with_any_moment
from rollcast.synthesis.comparison import compared
from rollcast.synthesis.designers import is_planner
from rollcast.synthesis.offline_problem import OfflineProblem, Progress
from rollcast.synthesis.outlook import outlook_of
from rollcast.synthesis.problem import Checkpoint, Trained
from rollcast.synthesis.robustness import Evidence
from rollcast.synthesis.selection import Contender, Selection, best_passing
from rollcast.workflows.offline.evaluator import Evaluator
from rollcast.workflows.offline.source import Source
from rollcast.workflows.settings import TrainSettings

REPORTS = 5  # times that the report is drawn in a run
PLANNED_EPISODES = 128  # by default, for a controller that plans at each step


@dataclass(frozen=True)
class Trainer:
    source: Source
    settings: TrainSettings
    plain: Simulator  # in the model as it is
    simulator: Simulator  # with the model's drift outside the data, and a penalty on uncertainty
    evaluator: Evaluator
    run: RunStore
    has_given_episodes: bool  # whether the user set `episodes`

    def epochs(self) -> Iterator[Epoch]:
        """Choose and save the controller. Yield the saved epochs, then each new one when saved."""
        run = self.run
        yield from run.manifest.epochs
        if run.manifest.controller or run.manifest.outlook:
            return
        selection = Selection(self._problem)
        for contender, checkpoint in selection.run():
            if checkpoint is not None:
                networks = [rival for rival in selection.contenders if rival.is_trained]
                yield self._save_epoch(contender, checkpoint, best_passing(networks) is contender)
        best, reasons = selection.best_passing(), selection.passed_over
        if best.is_trained:
            run.commit(controller=best.name, passed_over=reasons)
        elif is_planner(best.name):
            files = {"policy": ("planner.safetensors", best.controller)}
            run.commit(files, controller=best.name, passed_over=reasons)
        else:
            yield self._save_design(best, reasons)

    def conclude(self, warnings: list[str]) -> Outlook:
        """Work out what to expect of the saved policy, and write the last report."""
        source, task, manifest = self.source, self.source.task, self.run.manifest
        policy = self.run.load("policy").deployed(lambda: self.plain)
        if isinstance(policy, LinearMpc):  # the same plans, from the solver that can be batched
            policy = replace(policy, exact=False)
        rollouts = rollouts_of(task, self.simulator, policy, self._episodes(policy))
        if not np.isfinite(rollouts.rewards).all():
            raise _not_finite("the policy's episodes")
        quick = None if isinstance(policy, Mpc) else policy  # sampled plans would take minutes
        outlook = outlook_of(task, self.simulator, source.model, source.episodes, rollouts, quick)
        best = manifest.epochs[manifest.best_epoch - 1] if manifest.best_epoch else None
        outlook.real = best.real if best else self.evaluator.returns(policy)
        steps = self._compare(outlook, quick) if quick and self._problem.holds_something else None
        outlook.warnings = warnings + cautions.on_outlook(task, outlook, rollouts, source.episodes)
        self._write_report(outlook, rollouts, policy, steps)
        self.run.commit(outlook=outlook)
        return outlook

    def _episodes(self, policy: Controller | Planner) -> int:
        """Return how many episodes the predictions rest on."""
        if isinstance(policy, Predictive) and not self.has_given_episodes:
            return min(PLANNED_EPISODES, self.settings.episodes)
        return self.settings.episodes

    @cached_property
    def _problem(self) -> OfflineProblem:
        source, task, manifest = self.source, self.source.task, self.run.manifest
        starts = source.starts(self.settings.seed)
        if task.written.env:
            starts = evenly(starts, STARTS)
        else:
            starts = with_any_moment(task, starts, source.logs)
        best = None
        if manifest.best_epoch:
            value = manifest.epochs[manifest.best_epoch - 1].value
            best = Trained(self.run.load("policy"), value, has_passed=True)
        return OfflineProblem(
            task=task,
            posterior=source.model,
            simulator=self.simulator,
            starts=starts,
            logs=source.episodes,
            settings=self.settings,
            step_time=manifest.step_time or 1.0,
            evidence=Evidence(source.run.forecaster(), source.logs),
            progress=Progress(len(manifest.epochs), best, self.run.checkpoint),
        )

    def _save_epoch(self, contender: Contender, checkpoint: Checkpoint, is_best: bool) -> Epoch:
        """Save a network's epoch; and its policy, if that is the best. Real returns have no say."""
        run, planned = self.run, self.settings.epochs
        assert contender.value is not None
        epoch = self._epoch(contender, contender.value, checkpoint.readings)
        run.save_checkpoint(epoch.epoch, checkpoint.state)
        epochs = [*run.manifest.epochs, epoch]
        if is_best:
            files = {"policy": (_policy_name(epoch), contender.controller)}
            run.commit(files, epochs=epochs, best_epoch=epoch.epoch)
        else:
            run.commit(epochs=epochs)
        if epoch.epoch < planned and epoch.epoch % math.ceil(planned / REPORTS) == 0:
            self._write_report()
        return epoch

    def _save_design(self, contender: Contender, passed_over: list[str]) -> Epoch:
        """Save a designed controller, which counts as one epoch."""
        value = self.source.task.horizon * contender.judgement.score
        # With as many episodes as the outlook has, the two share a compilation.
        epoch = self._epoch(contender, value, {}, self._episodes(contender.controller))
        self.run.commit(
            {"policy": (_policy_name(epoch), contender.controller)},
            epochs=[*self.run.manifest.epochs, epoch],
            best_epoch=epoch.epoch,
            controller=contender.name,
            passed_over=passed_over,
        )
        return epoch

    def _epoch(
        self,
        contender: Contender,
        value: float,
        readings: dict[str, float],
        episodes: int | None = None,
    ) -> Epoch:
        """Return the next epoch's record. By default, it predicts one episode from each start."""
        number, policy = len(self.run.manifest.epochs) + 1, contender.controller
        assert isinstance(policy, Controller)
        key = key_from(stream(self.settings.seed, "rating"))
        predicted = rollouts_of(self.source.task, self.simulator, policy, episodes, key).returns()
        if not np.isfinite([value, predicted.mean, *readings.values()]).all():
            raise _not_finite(f"epoch {number}", ", or lower the learning rate")
        return Epoch(
            epoch=number,
            value=value,
            predicted=predicted,
            real=self.evaluator.returns(policy),
            readings=readings,
            stable=contender.stable,
        )

    def _compare(self, outlook: Outlook, policy: Controller) -> Steps:
        """Add the tests of the policy and of a PID to `outlook`, and return their step tests."""
        seconds, bench = seconds_in(self.run.manifest.time_unit), self._problem.bench
        comparison = compared(self._problem, policy, outlook.predicted, seconds)
        outlook.tests = comparison.tests
        outlook.pid = comparison.pid
        outlook.loops = comparison.loops
        outlook.pid_is_as_good = comparison.pid_is_as_good
        return Steps(comparison.steps, bench.part, bench.has_step)

    def _write_report(
        self,
        outlook: Outlook | None = None,
        rollouts: Rollouts | None = None,
        policy: Controller | None = None,
        steps: Steps | None = None,
    ) -> None:
        run, references = self.run, self.evaluator.references
        page = training_report(
            run.path.resolve().name,
            run.manifest.model_copy(update={"outlook": outlook}),
            self.source.task,
            rollouts,
            steps,
            self.source.episodes,
            self.evaluator.episodes(policy) if policy else [],
            references.model_dump() if references else None,
        )
        run.write_report(page)


def _policy_name(epoch: Epoch) -> str:
    return f"policy-{epoch.epoch:04d}.safetensors"


def _not_finite(subject: str, advice: str = "") -> RollcastError:
    return RollcastError(
        f"{subject} gave NaN or infinity. Check that the reward is finite at every state, or give "
        f"the states [caps]{advice}"
    )
