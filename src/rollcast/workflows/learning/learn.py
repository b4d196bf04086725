"""A Learner driven by a Gymnasium environment."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError
from rollcast.core.settings import Placement
from rollcast.runs.arrays import save_episode
from rollcast.simulation.results import Trial
from rollcast.tasks.binding import bind
from rollcast.tasks.environment import Environment, reset_seed
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.objectives import stated_objective
from rollcast.tasks.registry import built_in_as
from rollcast.workflows.defaults import default_trials
from rollcast.workflows.episodes import Actor, Recording, actor_of, evaluate_policy
from rollcast.workflows.learning.knowledge import horizon_of
from rollcast.workflows.learning.learner import Learner
from rollcast.workflows.progress import STDERR, progress_bar
from rollcast.workflows.settings import Budget

BUILT_IN_EVALUATIONS = 20
MAX_INITIAL_EPISODES = 20
MAX_INITIAL_STEPS = 200


def learn(
    task: TaskLike,
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    on_trial: Callable[[Trial], None] | None = None,
    **settings: Any,
) -> Learner:
    """Collect random data, then fit, improve and try `trials` times. Resumes a stopped run."""
    device, budget = Placement.taken_from(settings).device, Budget.taken_from(settings)
    with on_device(device), closing(Environment(written := load_task(task))) as environment:
        bound, start = bind(written, environment.spec), environment.reset(reset_seed(0, "check", 0))
        if not bound.within_limits(start[None])[0]:
            raise RollcastError(
                f"the environment starts at {start.tolist()}, outside the task's limits"
            )
        learner = Learner(bound, out, progress=progress, **settings)
        if (evaluations := budget.evaluation_episodes) is None:
            evaluations = BUILT_IN_EVALUATIONS if built_in_as(written) else 0
        trials = budget.trials or default_trials(bound, learner._settings)
        with learner._working():
            _run(learner, environment, trials, evaluations, on_trial or (lambda entry: None))
    return learner


def _run(
    learner: Learner,
    environment: Environment,
    trials: int,
    evaluations: int,
    on_trial: Callable[[Trial], None],
) -> None:
    """What to do next follows from the folder alone, so that resuming needs no special path."""
    if len(learner._trials) > trials:
        raise RollcastError(
            f"{learner._run.path} already holds {len(learner._trials)} trials; "
            "trials can only be raised"
        )
    if not learner._trials:
        _explore(learner, environment)
    for entry in learner._trials[:-1]:
        on_trial(entry)
    for trial in range(max(1, len(learner._trials)), trials + 1):
        if len(learner._trials) < trial:
            learner.improve()
        task = learner._task
        if learner._trial_is_due:
            steps, set_point = horizon_of(task, learner._settings, trial), task.set_point(trial)
            signals = task.signals_in(len(learner._episodes), steps)
            act = actor_of(learner._policy(exploring=True), set_point, signals)
            _run_episode(learner, environment, act, f"trial {trial}", steps, set_point)
        if evaluations and learner._trials[-1].evaluation is None:
            policy, objective = learner.policy, stated_objective(task, learner._episodes)
            with progress_bar("evaluating", None, learner._progress):
                result = evaluate_policy(environment, task, objective, policy, evaluations)
            *earlier, last = learner._trials
            learner._run.commit(trials=[*earlier, last.model_copy(update={"evaluation": result})])
        learner._catch_up()
        learner._write_report({})
        on_trial(learner._trials[-1])
    with progress_bar("comparing the propagations", None, learner._progress):
        learner.report()


def _explore(learner: Learner, environment: Environment) -> None:
    task, episodes, settings = learner._task, learner._episodes, learner._settings
    if task.written.resets and not len(learner._resets):
        learner.add_starts(environment.resets(settings.seed, task.written.resets))
    wanted = task.written.initial_steps
    usual = min(horizon_of(task, settings, 1), MAX_INITIAL_STEPS)
    while (missing := (wanted or usual) - sum(map(len, episodes))) > 0 and (
        wanted or len(episodes) < MAX_INITIAL_EPISODES
    ):
        act, steps = _playing(learner.random_actions()), min(task.horizon, missing)
        _run_episode(learner, environment, act, "the random episode", steps)
    if learner._progress:
        STDERR.print("random steps taken; the first trial compiles, so it is the slowest")


def _playing(actions: Iterable[Any]) -> Actor:
    remaining = iter(actions)
    return lambda observation: next(remaining)


def _run_episode(
    learner: Learner,
    environment: Environment,
    act: Actor,
    label: str,
    steps: int,
    set_point: Any = None,
) -> None:
    run, task, number, recording = learner._run, learner._task, len(learner._episodes), Recording()
    room = run.room_kept(8 * (steps + 1) * (task.layout.n_state + task.layout.n_action + 1))
    try:
        with room, progress_bar(f"running {label}", None, learner._progress):
            seed = reset_seed(learner._settings.seed, "episode", number)
            episode = recording.run(
                environment, task, act, steps, seed, task.signals_in(number, steps)
            )
        learner._add(replace(episode, set_point=set_point))
    except (RollcastError, KeyboardInterrupt) as error:
        if len(recording.states) > 1:  # the steps are the user's, though the trial is run again
            count = len(list(run.path.glob("unfinished/*.npz")))
            save_episode(run.path / f"unfinished/{number:04d}-{count}.npz", recording.episode())
        if isinstance(error, KeyboardInterrupt):
            raise
        raise RollcastError(
            f"in {label}, {error}. Everything before it is saved in {run.path}, and the same "
            "command resumes"
        ) from error
