"""From a saved model to a policy, with no step on the real system."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax

from rollcast.core.compilations import users_compilations
from rollcast.core.devices import on_device
from rollcast.core.errors import warn
from rollcast.core.settings import Placement
from rollcast.core.signatures import takes_settings
from rollcast.runs.checksums import digest_of
from rollcast.runs.manifest import Manifest, manifest_of, member
from rollcast.runs.policy import Policy, load_policy
from rollcast.runs.store import RunStore
from rollcast.simulation import cautions
from rollcast.simulation.results import Epoch, Outlook
from rollcast.synthesis.designers import is_planner
from rollcast.tasks.loading import TaskLike, load_task
from rollcast.tasks.objective import Objective
from rollcast.workflows.defaults import train_settings
from rollcast.workflows.offline.evaluator import Evaluator
from rollcast.workflows.offline.source import Source, opened
from rollcast.workflows.offline.trainer import Trainer
from rollcast.workflows.placement import is_large_training
from rollcast.workflows.progress import progress_bar
from rollcast.workflows.settings import Evaluating, TrainSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    """What `train` came to.

    Attributes:
        policy: The policy that was saved, which is that of the best epoch.
        epochs: How the policy did after each epoch. A controller that is designed counts as one.
        best_epoch: The epoch, from 1, that the model rates best; 0 for MPC, which has none.
        outlook: What the model expects of the policy on the real system.
        controller: The kind of controller that was saved, such as pid or recurrent.
    """

    policy: Policy
    epochs: list[Epoch]
    best_epoch: int
    outlook: Outlook
    controller: str


@takes_settings(TrainSettings, Evaluating, Placement)
def train(
    folder: str | os.PathLike[str],
    task: TaskLike,
    out: str | os.PathLike[str],
    *,
    progress: bool = False,
    on_epoch: Callable[[Epoch], None] | None = None,
    **settings: object,
) -> Training:
    """Design or train a controller in a saved model, with no step on the real system.

    What should be known before it is deployed is told in a `RollcastWarning`, and in the report.

    Args:
        folder: A run saved by `fit` or `learn`.
        task: A `Task`, a TOML task file, a built-in task's name, or module:attribute.
        out: The folder to save the policy and `report.html` in. A stopped run in it is resumed.
        progress: Show progress bars on stderr.
        on_epoch: A function to call with each epoch's results.

    Returns:
        The policy, and what the model expects of it.

    Raises:
        RollcastError: If the task does not fit the model, a setting is unknown or wrong, no
            controller passes the tests of robustness, or `out` holds other files or another run.

    Examples:
        The tank of the example of `fit` is to be held at a level of 40.

        >>> task = '''
        ... horizon = 50
        ... state = ["level"]
        ... actions = {inflow = [0, 100]}
        ... target = {level = 40}
        ... weights = {level = 0.02}
        ... '''
        >>> _ = Path("tank.toml").write_text(task)
        >>> result = rollcast.train(
        ...     "tank-model", "tank.toml", "tank-policy", controller="regulator", episodes=20
        ... )
        >>> result.controller, result.outlook.tests.stable
        ('regulator', True)
    """
    device = Placement.taken_from(settings).device
    evaluations = Evaluating.taken_from(settings).evaluation_episodes
    with (
        on_device(device, is_large_training(settings)),
        jax.enable_x64(False),
        opened(folder, written := load_task(task)) as source,
    ):
        run = RunStore(out)
        origin = source.run.manifest
        cautions.refuse_unshown(source.task, source.model, origin.verdict)
        chosen = train_settings(source.task, origin.noise, settings, run.settings_so_far())
        asked = _manifest(source, chosen)
        run.claim(asked)
        frame = run.manifest.frame or source.task.frame
        source = replace(source, task=replace(source.task, frame=frame))
        evaluator = Evaluator(written, source, evaluations, is_planner(chosen.controller))
        plain, simulator = source.simulators(chosen, chosen.seed)
        with run.lock:
            run.claim(asked)  # another process may have gone on with it meanwhile
            if run.manifest.model is None:
                _save_source(run, source, plain.objective)
            else:
                logger.info("%s holds this run, at epoch %d.", out, len(run.manifest.epochs))
            trainer = Trainer(
                source, chosen, plain, simulator, evaluator, run, "episodes" in settings
            )
            is_unchecked = origin.logs is not None and origin.validation is None
            early_warnings = cautions.on_logs(source.task, source.episodes, is_unchecked)
            for sentence in early_warnings:
                warn(sentence)
            with progress_bar("training", chosen.epochs, progress) as advance:
                for epoch in trainer.epochs():
                    advance(1)
                    if on_epoch is not None:
                        with users_compilations():
                            on_epoch(epoch)
            with progress_bar("predicting", None, progress):
                outlook = run.manifest.outlook or trainer.conclude(early_warnings)
        policy = load_policy(out, written, device=device)
    for sentence in outlook.warnings[len(early_warnings) :]:
        warn(sentence)
    return Training(
        policy=policy,
        epochs=run.manifest.epochs,
        best_epoch=run.manifest.best_epoch or 0,
        outlook=outlook,
        controller=run.manifest.controller or chosen.network,
    )


def _manifest(source: Source, settings: TrainSettings) -> Manifest:
    """Return a new run's manifest, which keeps what the model's own says of it and of its logs."""
    origin = source.run.manifest
    weights = member(source.run.path, str(origin.model)).read_bytes()
    kept = ("layout", "noise", "logs", "sample_time", "headings", "validation", "verdict")
    changes = {"source": digest_of(weights), "frame": source.task.frame}
    changes |= {name: getattr(origin, name) for name in kept}
    return manifest_of("train", source.task, settings).model_copy(update=changes)


def _save_source(run: RunStore, source: Source, objective: Objective) -> None:
    """Copy the model, its logs and the objective into the run, so that it stands alone."""
    run.save_data(source.run.episodes())
    run.save_signals(source.task.signals)
    run.commit(
        {
            "model": ("model.safetensors", source.run.forecaster()),
            "objective": ("objective.safetensors", objective.without_code()),
        }
    )
