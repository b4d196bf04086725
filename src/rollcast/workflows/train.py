"""From a saved model to a policy, with no step on the real system."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import BaseModel, Field

from rollcast.control.world import World
from rollcast.core.errors import RollcastError, validating
from rollcast.core.seeds import key_from, stream
from rollcast.data.episode import Episode
from rollcast.report.training import training_report
from rollcast.storage.files import write_atomically
from rollcast.storage.folder import RunFolder
from rollcast.storage.manifest import Epoch, Manifest, Returns, load_manifest, member
from rollcast.storage.model import load_dynamics
from rollcast.storage.policy import Policy, load_policy
from rollcast.tasks.environment import Environment
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import probe_reward
from rollcast.workflows.course import Course
from rollcast.workflows.offline import episodes_of, problem_on, starts_of
from rollcast.workflows.progress import progress_bar
from rollcast.workflows.scenarios import objective_of
from rollcast.workflows.train_settings import TrainSettings, settings_for
from rollcast.workflows.witness import Witness
from rollcast.workflows.worlds import run_episodes, world_of

REPORTS = 5  # times that the report is drawn in a run


@dataclass(frozen=True)
class Training:
    policy: Policy  # of the best epoch
    epochs: list[Epoch]
    best_epoch: int  # from 1, as the model rates them


class _Options(BaseModel):
    evaluate: Annotated[int, Field(ge=0, le=10_000)] | None


def train(
    folder: str | os.PathLike[str],
    task: TaskLike,
    out: str | os.PathLike[str],
    *,
    evaluate: int | None = None,
    progress: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
    **settings: Any,
) -> Training:
    """Learn a policy for `task` in the model saved in `folder`. Resumes a stopped run in `out`.

    `evaluate` is the number of real episodes after each epoch, for the report only: none unless
    asked for, except on the built-in tasks, which are simulations.
    """
    with validating("settings"):
        evaluate = _Options(evaluate=evaluate).evaluate
    path, task, run = Path(folder), load_task(task), RunFolder(Path(out))
    source = load_manifest(path)
    dynamics, episodes = load_dynamics(path, source), episodes_of(path, source)
    run.existing_manifest()  # refuses a foreign folder before a lock is left in it
    opened = closing(Environment(task)) if task.env else nullcontext()
    with jax.enable_x64(False), opened as environment:
        problem = problem_on(source.layout, task, environment)
        chosen = settings_for(problem, source.noise, settings)
        witness = Witness(task, problem, environment, episodes, evaluate)
        objective = objective_of(problem, episodes, stream(chosen.seed, "objective"))
        starts = starts_of(problem, environment, episodes, chosen.seed)
        world = world_of(
            problem,
            dynamics,
            objective,
            starts,
            episodes,
            chosen.noise,
            chosen.penalty,
            chosen.drift,
        )
        with run.locked():
            course = Course(run, _manifest(path, source, problem, chosen), dynamics, episodes)
            with progress_bar("training", chosen.epochs, progress) as advance:
                for epoch in _epochs(course, world, episodes, chosen, witness):
                    advance(1)
                    if on_epoch is not None:
                        on_epoch(epoch)
    return Training(load_policy(out), course.manifest.epochs, int(course.manifest.best_epoch or 0))


def _epochs(
    course: Course,
    world: World,
    data: Sequence[Episode],
    settings: TrainSettings,
    witness: Witness,
) -> Iterator[Epoch]:
    """Those already on disk, then each new one once it is."""
    yield from course.manifest.epochs
    seed, learner = settings.seed, settings.learner(world)
    if not course.is_finished:
        first = settings.first_policy(witness.problem, data, stream(seed, "policy"))
        state: Any = course.resume(learner.start(first, stream(seed, "learner")))
    for index in range(len(course.manifest.epochs), settings.epochs):
        state, readings = learner.epoch(state, index, stream(seed, "epoch", index))
        policy = learner.policy(state)
        # Every epoch meets the same systems, none of which it was trained on.
        rating = world.rate(policy, key_from(stream(seed, "rating")))
        if not np.isfinite([float(rating.value), *readings.values()]).all():
            raise RollcastError(
                f"epoch {index + 1} gave NaN or infinity. Check that the reward is finite at every "
                "state, give the states [caps], or lower the learning rate"
            )
        epoch = Epoch(
            epoch=index + 1,
            value=float(rating.value),
            predicted=Returns.of(rating.returns, rating.ended),
            real=witness.returns(policy),
            readings=readings,
        )
        course.add_epoch(epoch, state, policy)
        if not course.is_finished and epoch.epoch % -(-settings.epochs // REPORTS) == 0:
            _write_report(course, world, witness)
        yield epoch
    _write_report(course, world, witness)


def _write_report(course: Course, world: World, witness: Witness) -> None:
    manifest, policy = course.manifest, course.best_policy()
    page = training_report(
        course.folder.path.resolve().name,
        manifest.settings | manifest.task,
        witness.problem,
        [epoch.model_dump() for epoch in manifest.epochs],
        int(manifest.best_epoch or 0),
        run_episodes(world, policy),
        witness.episodes(policy),
        witness.references.model_dump() if witness.references else None,
    )
    write_atomically(course.folder.report, page.encode())


def _manifest(path: Path, source: Manifest, problem: Problem, settings: TrainSettings) -> Manifest:
    weights = member(path, str(source.model)).read_bytes()
    return Manifest(
        kind="train",
        seed=settings.seed,
        settings=settings.as_data(),
        layout=source.layout,
        noise=source.noise,
        task=problem.task.as_data(),
        bounds=problem.bounds.tolist(),
        horizon=problem.horizon,
        reward_probe=probe_reward(problem),
        logs=source.logs,
        sample_time=source.sample_time,
        validation=source.validation,
        source=hashlib.sha256(weights).hexdigest()[:12],
    )
