"""From a saved model to a policy, with no step on the real system."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import BaseModel, Field

from rollcast.control.mpc import EachAlone, Mpc
from rollcast.control.world import World
from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError, validating, warn
from rollcast.core.seeds import key_from, stream
from rollcast.report.training import Rehearsal, training_report
from rollcast.storage.files import write_atomically
from rollcast.storage.folder import RunFolder
from rollcast.storage.manifest import Manifest, about, member
from rollcast.storage.policy import Policy, load_policy
from rollcast.storage.records import Epoch, Outlook, returns_of
from rollcast.tasks.environment import Environment
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.problem import Problem
from rollcast.workflows.learning.scenarios import objective_of
from rollcast.workflows.offline import cautions
from rollcast.workflows.offline.course import Course
from rollcast.workflows.offline.outlook import by_set_point, outlook_of, rehearse
from rollcast.workflows.offline.settings import TrainSettings, settings_for
from rollcast.workflows.offline.source import Source, fitted_to_logs, problem_on
from rollcast.workflows.offline.starts import starts_of, with_any_moment
from rollcast.workflows.offline.witness import Witness
from rollcast.workflows.offline.worlds import for_practice, world_of
from rollcast.workflows.progress import progress_bar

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


class _Options(BaseModel):
    evaluation_episodes: Annotated[int, Field(ge=0, le=10_000)] | None


def train(
    folder: str | os.PathLike[str],
    task: TaskLike,
    out: str | os.PathLike[str],
    *,
    evaluation_episodes: int | None = None,
    device: str | None = None,
    progress: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
    **settings: Any,
) -> Training:
    """Learn a policy for `task` in the model saved in `folder`. Resumes a stopped run in `out`.

    `evaluation_episodes` are real ones after each epoch, for the report only: none unless asked
    for, except on the built-in tasks, which are simulations.
    """
    with validating("settings"):
        evaluation_episodes = _Options(evaluation_episodes=evaluation_episodes).evaluation_episodes
    with on_device(device), jax.enable_x64(False), ExitStack() as stack:
        task, run, source = load_task(task), RunFolder(Path(out)), Source.load(Path(folder))
        run.existing_manifest()  # refuses a foreign folder before a lock is left in it
        environment = stack.enter_context(closing(Environment(task))) if task.env else None
        logs, dynamics = source.episodes, source.dynamics
        problem = fitted_to_logs(problem_on(source.manifest.layout, task, environment), logs)
        chosen = settings_for(problem, source.manifest.noise, settings)
        witness = Witness(task, problem, environment, logs, evaluation_episodes, chosen.plans)
        objective = objective_of(problem, logs, stream(chosen.seed, "objective"))
        starts = starts_of(problem, dynamics, environment, logs, chosen.seed)
        world = world_of(
            problem, dynamics, objective, starts, logs, chosen.noise, chosen.penalty, chosen.drift
        )
        varied = None if environment else with_any_moment(problem, starts, logs)
        with run.locked():
            course = Course(run, _manifest(source, problem, chosen), source, objective)
            trainer = _Trainer(source, problem, chosen, world, witness, course)
            for sentence in (early := cautions.on_logs(problem, source)):
                warn(sentence)
            with progress_bar("training", chosen.epochs, progress and not chosen.plans) as advance:
                for epoch in trainer.epochs(for_practice(world, varied)):
                    advance(1)
                    if on_epoch is not None:
                        on_epoch(epoch)
            with progress_bar("predicting", None, progress):
                outlook = course.manifest.outlook or trainer.conclude(early)
        policy = load_policy(out, task, device=device)
    for sentence in outlook.warnings[len(early) :]:
        warn(sentence)
    manifest = course.manifest
    return Training(policy, manifest.epochs, manifest.best_epoch or 0, outlook)


@dataclass(frozen=True)
class _Trainer:
    source: Source
    problem: Problem
    settings: TrainSettings
    world: World
    witness: Witness
    course: Course

    def epochs(self, practice: World) -> Iterator[Epoch]:
        """Those already on disk, then each new one once it is."""
        course, settings, seed = self.course, self.settings, self.settings.seed
        yield from course.manifest.epochs
        if course.is_finished:
            return
        learner = settings.learner(practice)
        first = settings.first_policy(
            self.problem, self.source.episodes, practice, stream(seed, "policy")
        )
        state: Any = course.resume(learner.start(first, stream(seed, "learner")))
        for index in range(len(course.manifest.epochs), settings.epochs):
            state, readings = learner.epoch(state, index, stream(seed, "epoch", index))
            # Every epoch meets the same systems, none of which it was trained on.
            policy, key = learner.policy(state), key_from(stream(seed, "rating"))
            value, rating = float(practice.rate(policy, key).value), self.world.rate(policy, key)
            if not np.isfinite([value, float(rating.value), *readings.values()]).all():
                raise RollcastError(
                    f"epoch {index + 1} gave {_NOT_FINITE}, or lower the learning rate"
                )
            epoch = Epoch(
                epoch=index + 1,
                value=value,
                predicted=returns_of(rating.returns, rating.ended),
                real=self.witness.returns(policy),
                readings=readings,
            )
            course.add_epoch(epoch, state, policy)
            if not course.is_finished and epoch.epoch % -(-settings.epochs // REPORTS) == 0:
                self._write_report(None, None)
            yield epoch

    def conclude(self, warnings: list[str]) -> Outlook:
        """Work out what to expect of the saved policy, and write the last report."""
        problem, settings, course, source = self.problem, self.settings, self.course, self.source
        scenario, count = self.world.scenario, settings.episodes
        if settings.plans:
            course.add_planner(planner := settings.planner(problem))
            mpc = Mpc(planner, scenario.model, scenario.objective, scenario.bounds)
            rehearsal, each = rehearse(self.world, EachAlone(mpc), count), []
            real = self.witness.returns(mpc)
        else:
            rehearsal = rehearse(self.world, course.best_policy(), count)
            each = by_set_point(problem, self.world, course.best_policy(), count)
            real = course.manifest.epochs[int(course.manifest.best_epoch or 0) - 1].real
        if not np.isfinite(rehearsal.rewards).all():
            raise RollcastError(f"the policy's episodes gave {_NOT_FINITE}")
        outlook = outlook_of(
            problem, scenario.objective, source.dynamics, source.episodes, rehearsal
        )
        outlook.by_set_point, outlook.real = each, real
        outlook.warnings = warnings + cautions.on_outlook(problem, outlook)
        self._write_report(outlook, rehearsal)
        course.add_outlook(outlook)
        return outlook

    def _write_report(self, outlook: Outlook | None, rehearsal: Rehearsal | None) -> None:
        course, witness, manifest = self.course, self.witness, self.course.manifest
        page = training_report(
            course.folder.path.resolve().name,
            manifest.options,
            self.problem,
            [epoch.model_dump() for epoch in manifest.epochs],
            int(manifest.best_epoch or 0),
            outlook.model_dump() if outlook else None,
            rehearsal,
            self.source.episodes,
            witness.episodes(course.best_policy()) if rehearsal else [],
            witness.references.model_dump() if witness.references else None,
        )
        write_atomically(course.folder.report, page.encode())


def _manifest(origin: Source, problem: Problem, settings: TrainSettings) -> Manifest:
    source = origin.manifest
    weights = member(origin.path, str(source.model)).read_bytes()
    return Manifest(
        kind="train",
        seed=settings.seed,
        settings=settings.as_data(),
        layout=source.layout,
        noise=source.noise,
        logs=source.logs,
        sample_time=source.sample_time,
        headings=source.headings,
        validation=source.validation,
        source=hashlib.sha256(weights).hexdigest()[:12],
        **about(problem),
    )
