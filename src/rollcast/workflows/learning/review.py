"""What a model foresaw: of a trial that it had not seen, and under each propagation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.control.search import simulate
from rollcast.core.devices import in_threads
from rollcast.core.padding import pad
from rollcast.core.protocols import Noise, Policy, past_of
from rollcast.core.rollout import Trajectories
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.propagation.registry import NEED_FLOAT64, PROPAGATIONS
from rollcast.propagation.replay import replay
from rollcast.propagation.scenario import Scenario
from rollcast.tasks.problem import Problem
from rollcast.workflows.learning.settings import LearnSettings, obstacle

SAMPLES = 64  # of each stretch

Paths = Float[np.ndarray, "sample rows state"]
Foreseen = tuple[Paths, Float[np.ndarray, "sample steps"]]


def foreseen_by_policy(
    scenario: Scenario, policy: Policy, settings: LearnSettings, key: PRNGKeyArray
) -> Foreseen:
    """States and rewards, in closed loop."""
    sampling = PROPAGATIONS["sampling"](settings.noise, settings.particles)
    outcome = simulate(sampling, scenario, policy, key)
    return np.asarray(outcome.trajectories.states), np.asarray(outcome.rewards, np.float64)


def foreseen_by_planner(
    scenario: Scenario, episode: Episode, lookahead: int, noise: Noise, key: PRNGKeyArray
) -> Foreseen:
    """The real actions replayed, restarting from the real state every `lookahead` steps.

    That is as far as a planner trusts the model; and planning for every sample would take minutes.
    """
    size = -(-max(scenario.horizon, len(episode)) // lookahead) * lookahead
    starts = pad(episode.states[:-1], size)[::lookahead]
    actions = pad(episode.actions, size).reshape(len(starts), lookahead, -1)
    stretches = _replay_stretches(
        scenario, cast(starts, np.float32), cast(actions, np.float32), noise, key
    )
    states, rewards = (
        np.concatenate(np.asarray(part, np.float64), axis=1)[:, : len(episode)]
        for part in stretches
    )
    first = np.broadcast_to(episode.states[0], (SAMPLES, 1, states.shape[2]))
    return np.concatenate([first, states], axis=1), rewards


@eqx.filter_jit
def _replay_stretches(
    scenario: Scenario,
    starts: Float[Array, "stretch state"],
    actions: Float[Array, "stretch step action"],
    noise: Noise,
    key: PRNGKeyArray,
) -> tuple[Float[Array, "stretch sample step state"], Float[Array, "stretch sample step"]]:
    def one(start: Array, actions: Array, first_step: Array, key: Array) -> tuple[Array, Array]:
        start, actions = (jnp.repeat(part[None], SAMPLES, axis=0) for part in (start, actions))
        states = replay(scenario.model, past_of(start, actions.shape[2]), actions, noise, key)
        paths = Trajectories(jnp.concatenate([start[:, None], states], axis=1), actions)
        return states, scenario.objective.rewards(paths, 0.0, first_step)

    firsts = actions.shape[1] * jnp.arange(len(starts))
    return jax.vmap(one)(starts, actions, firsts, jax.random.split(key, len(starts)))


def under_each_propagation(
    scenario: Scenario, policy: Policy, problem: Problem, settings: LearnSettings, key: PRNGKeyArray
) -> dict[str, Paths | str]:
    """The states' distribution over time or, for a propagation that does not apply, why not."""
    plain = settings.model_copy(update={"noise": "independent", "exploration": 0.0})

    def under(name: str) -> Paths | str:
        if reason := obstacle(plain, problem, name):
            return reason
        precise, propagation = (
            name in NEED_FLOAT64,
            PROPAGATIONS[name](settings.noise, settings.particles),
        )
        with jax.enable_x64(precise):
            world, actor = cast((scenario, policy), np.float64 if precise else np.float32)
            return np.asarray(simulate(propagation, world, actor, key).trajectories.states)

    return dict(zip(PROPAGATIONS, in_threads(under, PROPAGATIONS), strict=True))
