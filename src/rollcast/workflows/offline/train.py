"""From a saved model to a policy, with no step on the real system."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from rollcast.control.imitation import best_start
from rollcast.control.inputs import new_input
from rollcast.control.mpc import planner_of
from rollcast.control.offline import GradientTrainer, rating
from rollcast.control.optimiser import OFFLINE, SHAPING, Optimiser
from rollcast.control.registry import CONTROLLERS
from rollcast.control.sac.trainer import Sac
from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.protocols import Controller
from rollcast.core.seeds import key_from, stream
from rollcast.core.settings import Placement
from rollcast.core.trees import cast
from rollcast.models.verdict import OBEYS
from rollcast.report.training import training_report
from rollcast.runs.manifest import Manifest, manifest_of, member
from rollcast.runs.policy import Policy, load_policy
from rollcast.runs.store import RunStore
from rollcast.simulation import cautions, scenarios
from rollcast.simulation.outlook import outlook_of
from rollcast.simulation.results import Epoch, Outlook
from rollcast.simulation.sampling import StepwiseSampling
from rollcast.simulation.simulator import Simulator
from rollcast.simulation.starts import with_any_moment
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.workflows.defaults import train_settings
from rollcast.workflows.offline.evaluator import Evaluator
from rollcast.workflows.offline.source import Source, opened
from rollcast.workflows.progress import progress_bar
from rollcast.workflows.settings import Evaluating, TrainSettings

REPORTS = 5  # times that the report is drawn in a run
_NOT_FINITE = (
    "NaN or infinity. Check that the reward is finite at every state, or give the states [caps]"
)


@dataclass(frozen=True)
class Training:
    policy: Policy  # of the best epoch
    epochs: list[Epoch]
    best_epoch: int  # from 1, as the model rates them; 0 for MPC, which has none
    outlook: Outlook


def train(
    folder: str | os.PathLike[str],
    task: TaskLike,
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
    **settings: Any,
) -> Training:
    """Learn a policy for `task` in the model saved in `folder`. Resumes a stopped run in `out`."""
    device, written = Placement.taken_from(settings).device, load_task(task)
    count = Evaluating.taken_from(settings).evaluation_episodes
    with on_device(device), jax.enable_x64(False), opened(folder, written) as source:
        run, origin = RunStore(out), source.run.manifest
        _refuse_unshown(origin)
        chosen = train_settings(source.task, origin.noise, settings)
        run.claim(asked := _manifest(source, chosen))
        frame = run.manifest.frame or source.task.frame
        source = replace(source, task=replace(source.task, frame=frame))
        evaluator = Evaluator(written, source, count, chosen.controller == "mpc")
        plain, simulator = source.simulators(chosen, chosen.seed)
        with run.lock:
            run.claim(asked)  # another process may have gone on with it meanwhile
            if run.manifest.model is None:
                run.save_data(source.run.episodes())
                files: dict[str, Any] = {"model": ("model.safetensors", source.model)}
                files["objective"] = "objective.safetensors", plain.objective.without_code()
                run.commit(files)
            trainer = _Trainer(source, chosen, simulator, evaluator, run)
            unchecked = origin.logs is not None and origin.validation is None
            for sentence in (early := cautions.on_logs(source.task, source.episodes, unchecked)):
                warn(sentence)
            if chosen.controller == "mpc":
                planner = planner_of(source.task, chosen, SHAPING[1])
                run.commit({"policy": ("planner.safetensors", planner)})
            else:
                with progress_bar("training", chosen.epochs, progress) as advance:
                    for epoch in trainer.epochs():
                        advance(1)
                        if on_epoch is not None:
                            on_epoch(epoch)
            with progress_bar("predicting", None, progress):
                outlook = run.manifest.outlook or trainer.conclude(
                    run.load("policy").deployed(lambda: plain), early
                )
        policy = load_policy(out, written, device=device)
    for sentence in outlook.warnings[len(early) :]:
        warn(sentence)
    return Training(policy, run.manifest.epochs, run.manifest.best_epoch or 0, outlook)


@dataclass(frozen=True)
class _Trainer:
    source: Source
    settings: TrainSettings
    simulator: Simulator
    evaluator: Evaluator
    run: RunStore

    def epochs(self) -> Iterator[Epoch]:
        """Those already on disk, then each new one once it is."""
        run, settings, task, seed = self.run, self.settings, self.source.task, self.settings.seed
        yield from run.manifest.epochs
        if len(run.manifest.epochs) == settings.epochs:
            return
        logs, rng = self.source.episodes, stream(seed, "policy")
        varied = None if task.written.env else with_any_moment(task, self.source.starts(seed), logs)
        practice = scenarios.stressed(task, self.simulator, varied)
        inputs = new_input(task, logs, settings.time_input)
        if settings.algorithm == "sac":  # which explores from a random policy
            trainer: Any = Sac(practice, settings)
            first = trainer.new_actor(inputs, rng)
        else:
            unit = cast(scenarios.typical_change(task, logs), np.float32)
            sampling, updates = StepwiseSampling(settings.particles, unit), settings.updates
            optimiser = Optimiser(
                sampling, OFFLINE, settings.epochs * updates, settings.learning_rate
            )
            trainer = GradientTrainer(practice, optimiser, updates)
            first = CONTROLLERS[settings.controller].make(inputs, task.bounds, settings, rng)
            first = best_start(task, practice, first, logs, key_from(rng))
        state = run.checkpoint(trainer.start(first, stream(seed, "learner")))
        for index in range(len(run.manifest.epochs), settings.epochs):
            state, readings = trainer.epoch(state, index, stream(seed, "epoch", index))
            # Every epoch meets the same systems, none of which it was trained on.
            policy, key = trainer.policy(state), key_from(stream(seed, "rating"))
            value = rating(practice, policy, key)[0]
            predicted = scenarios.rollouts_of(task, self.simulator, policy, key=key).returns()
            if not np.isfinite([value, predicted.mean, *readings.values()]).all():
                raise RollcastError(
                    f"epoch {index + 1} gave {_NOT_FINITE}, or lower the learning rate"
                )
            real = self.evaluator.returns(policy)
            epoch = Epoch(
                epoch=index + 1, value=value, predicted=predicted, real=real, readings=readings
            )
            run.save_checkpoint(epoch.epoch, state)
            epochs = [*run.manifest.epochs, epoch]
            if value < max(one.value for one in epochs):  # real returns have no say
                run.commit(epochs=epochs)
            else:
                name = f"policy-{epoch.epoch:04d}.safetensors"
                run.commit({"policy": (name, policy)}, epochs=epochs, best_epoch=epoch.epoch)
            if epoch.epoch < settings.epochs and epoch.epoch % -(-settings.epochs // REPORTS) == 0:
                self._write_report()
            yield epoch

    def conclude(self, policy: Controller, warnings: list[str]) -> Outlook:
        """Work out what to expect of the saved policy, and write the last report."""
        source, task, manifest = self.source, self.source.task, self.run.manifest
        rollouts = scenarios.rollouts_of(task, self.simulator, policy, self.settings.episodes)
        if not np.isfinite(rollouts.rewards).all():
            raise RollcastError(f"the policy's episodes gave {_NOT_FINITE}")
        # Planning at every set point would take minutes.
        quick = policy if manifest.best_epoch else None
        outlook = outlook_of(task, self.simulator, source.model, source.episodes, rollouts, quick)
        best = manifest.epochs[manifest.best_epoch - 1] if manifest.best_epoch else None
        outlook.real = best.real if best else self.evaluator.returns(policy)
        outlook.warnings = warnings + cautions.on_outlook(task, outlook)
        self._write_report(outlook, rollouts, policy)
        self.run.commit(outlook=outlook)
        return outlook

    def _write_report(
        self, outlook: Outlook | None = None, rollouts: Any = None, policy: Any = None
    ) -> None:
        run, evaluator = self.run, self.evaluator
        page = training_report(
            run.path.resolve().name,
            run.manifest.options,
            self.source.task,
            [epoch.model_dump() for epoch in run.manifest.epochs],
            run.manifest.best_epoch or 0,
            outlook.model_dump() if outlook else None,
            rollouts,
            self.source.episodes,
            evaluator.episodes(policy) if policy else [],
            evaluator.references and evaluator.references.model_dump(),
        )
        run.write_report(page)


def _refuse_unshown(origin: Manifest) -> None:
    for name, why in origin.verdict.unshown.items() if origin.verdict else ():
        if why == OBEYS and name in origin.layout.chosen_names:
            raise RollcastError(f"the logs cannot show the effect of '{name}', which {why}")


def _manifest(source: Source, settings: TrainSettings) -> Manifest:
    origin = source.run.manifest
    weights = member(source.run.path, str(origin.model)).read_bytes()
    kept = ("layout", "noise", "logs", "sample_time", "headings", "validation", "verdict")
    changes = {"source": hashlib.sha256(weights).hexdigest()[:12], "frame": source.task.frame}
    changes |= {name: getattr(origin, name) for name in kept}
    return manifest_of("train", source.task, settings).model_copy(update=changes)
