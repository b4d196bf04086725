"""How well a run would tell the members of a mixture apart.

This is the criterion of `criterion.py`, with systems drawn from all the members and not from the
lead alone. Their responses come from NumPy, so it rates runs and gives no gradient.
"""

from dataclasses import dataclass, replace

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from rollcast.core.scaling import Frame
from rollcast.core.seeds import stream
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import Record
from rollcast.estimation.mixtures import members_paths
from rollcast.identification.experiment_design.criterion import DIVERGED, Criterion, task_root_of
from rollcast.identification.experiment_design.plants import SYSTEMS
from rollcast.systems.mixture import Mixture

Runs = Float[np.ndarray, "run steps action"]

_variance_left_by = eqx.filter_jit(Criterion.variance_left_by)


@dataclass(frozen=True, eq=False)
class Rivals:
    """A mixture that starts from `state`, with its actions at `rest` and usual disturbances."""

    mixture: Mixture
    frame: Frame
    state: Float[np.ndarray, " state"]
    rest: Float[np.ndarray, " action"]

    def criterion(self, of_the_lead: Criterion, watched: tuple[int, ...]) -> Criterion:
        """Return the lead's criterion, with the task's uncertainty as the mixture has it."""
        prior_root = cast(np.eye(SYSTEMS), np.float32)
        differences = self._differences(np.asarray(of_the_lead.plans, float))
        task_root = task_root_of(differences, watched, prior_root)
        return replace(of_the_lead, prior_root=prior_root, task_root=task_root)

    def variances_left(self, criterion: Criterion, runs: Runs) -> list[float]:
        """Return the share of that uncertainty which each of the `runs` would leave."""
        by_run = cast(list(self._differences(runs)), np.float32)
        return [float(np.nan_to_num(_variance_left_by(criterion, own), nan=1)) for own in by_run]

    def _differences(self, runs: Runs) -> Float[np.ndarray, "run steps system state"]:
        """Return D(u). Each system counts from its path at rest, which has the same noise."""
        effects = self._paths(runs) - self._paths(0 * runs + self.rest)
        effects = np.nan_to_num(effects / self.frame.scale).clip(-DIVERGED, DIVERGED).swapaxes(1, 2)
        return effects - effects.mean(axis=2, keepdims=True)

    def _paths(self, runs: Runs) -> Float[np.ndarray, "run system steps state"]:
        lead, steps = self.mixture.lead, self.mixture.layout.history
        held = np.r_[self.rest, lead.usual[1][0, len(self.rest) :]]
        episode = Episode(np.tile(self.state, (steps + 1, 1)), np.tile(held, (steps, 1)))
        past = Record([episode]).windows(np.full(len(runs), steps), steps)
        planned = np.tile(held, (*runs.shape[:2], 1))
        planned[..., : len(self.rest)] = runs
        with jax.enable_x64(True):
            mixture, rng = self.mixture.on_host(), stream(0, "rivals")
            return members_paths(mixture, past, planned, SYSTEMS, "smooth", rng)
