"""A learned controller as a rig or an environment calls it."""

import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import ArrayLike

from rollcast.core import protocols
from rollcast.core.errors import RollcastError
from rollcast.data.episode import as_vector
from rollcast.data.layout import Layout
from rollcast.storage.manifest import load_manifest, member
from rollcast.storage.weights import load_weights

LARGEST_OBSERVATION = 1e25  # larger ones would overflow float32 and give NaN


class Policy:
    """NumPy in and out, in physical units. Made by `load_policy` or a `Learner`."""

    def __init__(
        self, policy: protocols.Policy, layout: Layout, bounds: Float[np.ndarray, "2 action"]
    ) -> None:
        self._policy, self._layout, self._bounds = policy, layout, bounds
        self.state_names = layout.state_names
        self.action_names = layout.action_names
        self.reset()

    def reset(self) -> None:
        """Call at the start of each episode."""
        self._step = 0
        self._memory: Any = None

    def act(
        self,
        observation: ArrayLike,
        target: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> Float[np.ndarray, " action"]:
        """The action for this model step, within its bounds.

        `applied` is the last action as it was really applied. It matters only to a policy that
        keeps a history, as `target` does only to one trained for a range of set points.
        """
        if target is not None:
            raise RollcastError("this policy was trained for a fixed task; it takes no target")
        if applied is not None:
            as_vector(applied, "applied", self.action_names)
        state = as_vector(observation, "observation", self.state_names)
        state = np.clip(state, -LARGEST_OBSERVATION, LARGEST_OBSERVATION).astype(np.float32)
        with jax.enable_x64(False):
            action, self._memory = _act(
                self._policy, self._memory, *jax.device_put((state, np.int32(self._step)))
            )
        self._step += 1
        return np.clip(np.asarray(action, np.float64), *self._bounds)


@eqx.filter_jit
def _act(
    policy: Any, memory: Any, state: Float[Array, " state"], step: Int[Array, ""]
) -> tuple[Float[Array, " action"], Any]:
    past = protocols.past_of(state, policy.bounds.shape[-1])
    return policy.act(policy.initial_memory(past) if memory is None else memory, past, step)


def load_policy(folder: str | os.PathLike[str]) -> Policy:
    """The policy of a saved run. Nothing that the run names is imported or executed."""
    path = Path(folder)
    manifest = load_manifest(path)
    if manifest.policy is None:
        raise RollcastError(f"{path} holds no policy yet")
    weights = load_weights(member(path, manifest.policy))
    return Policy(weights, manifest.layout, np.array(manifest.bounds))
