"""An epoch of SAC as one compiled call: episodes in the model, then updates."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.control.recall import views
from rollcast.control.recurrent import Memory, Recurrent
from rollcast.control.sac.losses import Agent, Critic, losses, new_critic, squashed_gaussian
from rollcast.control.sac.replay import Replay, Steps, empty_replay
from rollcast.control.world import World
from rollcast.core.protocols import Past
from rollcast.core.seeds import key_from
from rollcast.core.trees import cast, zeros_for

FIRST_TEMPERATURE = 0.2
SPARE_EPISODES = 8  # times as many are run as would be needed if none ended early


@dataclass(frozen=True)
class SacSizes:
    updates: int  # in an epoch
    steps: int  # gathered in an epoch, rounded up to whole episodes
    capacity: int
    batch: int
    lookback: int
    layers: tuple[int, ...]
    learning_rate: float
    discount: float
    target_rate: float


class SacState(NamedTuple):
    agent: Agent
    target: Critic
    moments: Any
    replay: Replay


class Sac(eqx.Module):
    world: World
    sizes: SacSizes = eqx.field(static=True)

    def start(self, policy: Any, rng: np.random.Generator) -> SacState:
        sizes, critic = self.sizes, new_critic(policy, self.sizes.layers, rng)
        agent = Agent(policy, critic, cast(np.log(FIRST_TEMPERATURE), np.float32))
        capacity = max(sizes.capacity, sizes.steps + 2 * self.world.scenario.horizon)
        replay = empty_replay(capacity, policy.inputs.size, policy.bounds.shape[1])
        return SacState(agent, critic, zeros_for(self._adam().init, agent), replay)

    def policy(self, state: SacState) -> Recurrent:
        return state.agent.actor

    def epoch(
        self, state: SacState, index: int, rng: np.random.Generator
    ) -> tuple[SacState, dict[str, float]]:
        state, readings = self._epoch(state, key_from(rng))
        return state, {name: float(np.mean(np.asarray(one))) for name, one in readings.items()}

    @eqx.filter_jit
    def _epoch(self, state: SacState, key: PRNGKeyArray) -> tuple[SacState, Any]:
        gather_key, update_key = jax.random.split(key)
        replay = state.replay.add(*self.gather(state.agent.actor, gather_key))
        return self.update(state._replace(replay=replay), update_key)

    def gather(self, actor: Recurrent, key: PRNGKeyArray) -> tuple[Steps, Int[Array, " episodes"]]:
        """Exploring episodes, and their lengths: 0 for those past the epoch's share of steps."""
        objective, horizon = self.world.scenario.objective, self.world.scenario.horizon
        count = -(-self.sizes.steps // horizon) * (SPARE_EPISODES if objective.can_end else 1)
        noise_key, run_key = jax.random.split(key)
        normal = jax.random.normal(noise_key, (horizon, count, actor.bounds.shape[1]), jnp.float32)
        episodes = self.world.run(_Exploring(actor, normal), run_key, count, 0.0)
        paths, discount = episodes.paths, self.sizes.discount

        rewards = objective.rewards(paths, costs=episodes.penalties)
        alive = objective.alive(paths) > 0.5
        # Nothing is bootstrapped after an end, so the end itself pays for the steps that it loses.
        rewards += ~alive[:, 1:] * objective.after_end(rewards) * discount / (1 - discount)
        sound = jnp.isfinite(rewards).all(axis=1) & jnp.isfinite(paths.states).all(axis=(1, 2))
        lengths = (sound * alive[:, :-1].sum(axis=1)).astype(jnp.int32)
        lengths *= jnp.cumsum(lengths) - lengths < self.sizes.steps

        observed = jax.vmap(actor.inputs, (1, 0), 1)(views(actor, paths), jnp.arange(horizon + 1))
        actions = actor.normalised(paths.actions)
        last = jnp.pad(actions[:, :-1], ((0, 0), (1, 0), (0, 0)))
        going_on = alive[:, 1:].astype(rewards.dtype)
        return Steps(observed[:, :-1], last, actions, rewards, observed[:, 1:], going_on), lengths

    def update(self, state: SacState, key: PRNGKeyArray) -> tuple[SacState, Any]:
        sizes, actions = self.sizes, state.agent.actor.bounds.shape[1]
        length = min(sizes.lookback, self.world.scenario.horizon)

        def step(carry: Any, noise: Array) -> tuple[Any, Any]:
            agent, target, moments = carry
            batch = state.replay.sample(jax.scipy.special.ndtr(noise[:2, :, 0]), length)
            slope, readings = jax.grad(losses, has_aux=True)(
                agent, target, *batch, noise[2:], sizes.discount
            )
            moves, moments = self._adam().update(slope, moments)
            agent = eqx.apply_updates(agent, moves)
            target = optax.incremental_update(agent.critic, target, sizes.target_rate)
            return (agent, target, moments), readings

        # Drawn inside the loop, each number would be worked out again for every unit that uses it.
        noise = jax.random.normal(
            key, (sizes.updates, length + 3, sizes.batch, actions), jnp.float32
        )
        learned, readings = jax.lax.scan(step, state[:3], noise)
        agent, target, moments = learned
        return SacState(agent, target, moments, state.replay), readings

    def _adam(self) -> Any:
        return optax.adam(self.sizes.learning_rate)


class _Exploring(eqx.Module):
    actor: Recurrent
    normal: Float[Array, "horizon batch action"]

    @property
    def lags(self) -> int:
        return self.actor.lags

    @property
    def bounds(self) -> Float[Array, "2 action"]:
        return self.actor.bounds

    def initial_memory(self, past: Past) -> Memory:
        return self.actor.initial_memory(past)

    def act(
        self, memory: Memory, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch action"], Memory]:
        output, hidden = self.actor.respond(memory, past, step)
        action, _ = squashed_gaussian(output, self.normal[step])
        return self.actor.physical(action), Memory(hidden, action)
