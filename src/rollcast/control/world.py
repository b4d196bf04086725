"""Whole episodes in drawn systems, with the state caps and uncertainty penalty of offline RL."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from rollcast.control.recall import Recalling
from rollcast.core.protocols import Noise, Past, Policy, System
from rollcast.core.rollout import Trajectories, rollout
from rollcast.models.doubt import doubt
from rollcast.models.drift import Drift
from rollcast.models.dynamics import Dynamics
from rollcast.propagation.sampling import Shaken
from rollcast.propagation.scenario import Scenario
from rollcast.tasks.goal import spread_out


class Episodes(eqx.Module):
    paths: Trajectories
    penalties: Float[Array, "batch horizon"]


class Rating(eqx.Module):
    returns: Float[Array, " batch"]
    ended: Bool[Array, " batch"]
    # The return less the penalty, with limits softened so that a near miss counts against it.
    value: Float[Array, ""]
    guidance: Float[Array, ""]  # summed over an episode; it tells apart policies that earn nothing


class World(eqx.Module):
    scenario: Scenario
    noise: Noise = eqx.field(static=True)
    caps: Float[Array, "2 state"]
    penalty: Float[Array, ""]  # for a doubt of 1
    typical_change: Float[Array, " state"]  # the unit of doubt
    softness: Float[Array, ""]  # of the limits, in a rating and at the end of a search
    drift: Drift | None = None  # None with known equations
    # The share of episodes whose set points change on the way, as they will on a rig.
    restless: Float[Array, ""] | float = 0.0
    # Of a steady error on each action in training, in half-ranges. It teaches integral action.
    bias: Float[Array, ""] | float = 0.0
    # Of a steady push on each state, in the drift's slopes. A policy cannot hold against it by
    # some faint effect that only the model has.
    push: Float[Array, ""] | float = 0.0

    def run(
        self,
        policy: Policy,
        key: PRNGKeyArray,
        count: int,
        softness: Float[Array, ""] | float,
        through: Callable[[Array], Array] = lambda state: state,
        disturbance: Float[Array, "horizon batch action"] | None = None,
    ) -> Episodes:
        """Each episode has a system of its own. `through` is applied to every new state."""
        scenario, (start_key, draw_key, noise_key) = self.scenario, jax.random.split(key, 3)
        known = len(scenario.starts.states)
        rows = (jax.random.bits(start_key) % known + jnp.arange(count) * known // count) % known
        starts = jax.tree.map(lambda leaf: leaf[rows], scenario.starts)
        pushes = None
        if self.drift is not None:
            normal = jax.random.normal(
                jax.random.fold_in(draw_key, 7), starts.state.shape, jnp.float32
            )
            pushes = self.push * self.drift.deviation * normal
        system = Capped(self.draw(draw_key, count), self.caps, through, pushes)
        set_points = self._set_points(start_key, count)
        if hasattr(policy, "lags"):
            policy = Recalling(policy, set_points)
        if disturbance is not None:
            policy = Shaken(policy, disturbance, scenario.bounds)
        ended = partial(scenario.objective.is_over, softness=softness)
        paths = rollout(system, policy, starts, scenario.horizon, noise_key, ended)
        paths = replace(paths, set_points=set_points)
        return Episodes(paths, self.penalties(starts, paths))

    @eqx.filter_jit
    def rate(self, policy: Policy, key: PRNGKeyArray) -> Rating:
        """By one episode from each start."""
        count = len(self.scenario.starts.states)
        objective, episodes = self.scenario.objective, self.run(policy, key, count, self.softness)
        paths = episodes.paths
        value = objective.rewards(paths, self.softness, costs=episodes.penalties).sum(axis=1).mean()
        ended = objective.alive(paths)[:, -1] < 0.5
        guidance = self.guidance(paths).sum(axis=1).mean()
        return Rating(objective.rewards(paths).sum(axis=1), ended, value, guidance)

    def guidance(self, paths: Trajectories) -> Float[Array, "batch horizon"]:
        """The objective's, while a path is running. Past a relative limit it still is."""
        objective = self.scenario.objective
        running = replace(objective, goal=None).alive(paths)[:, :-1]
        return jax.lax.stop_gradient(running) * objective.guidance(paths)

    def _set_points(
        self, key: PRNGKeyArray, count: int
    ) -> Float[Array, "batch rows ranged"] | None:
        goal, horizon = self.scenario.objective.goal, self.scenario.horizon
        if goal is None or not goal.ranged:
            return None
        size = len(goal.ranged)
        uniform = jax.random.uniform(jax.random.fold_in(key, 1), (count, 2 * size + 1), jnp.float32)
        first, second = (uniform[0, :size] + spread_out(count, size)) % 1, uniform[:, size:-1]
        changed = uniform[:, -1:] < self.restless * jnp.arange(horizon + 1) / horizon
        return goal.set_points(jnp.where(changed[..., None], second[:, None], first[:, None]))

    def draw(self, key: PRNGKeyArray, count: int) -> System:
        model = self.scenario.model
        if isinstance(model, Dynamics):
            model = replace(model, drift=self.drift)
        return model.draw(key, count, self.noise)

    def penalties(self, starts: Past, paths: Trajectories) -> Float[Array, "batch horizon"]:
        model, (count, horizon, _) = self.scenario.model, paths.actions.shape
        if self.drift is None or not isinstance(model, Dynamics):
            return jnp.zeros((count, horizon), paths.actions.dtype)
        rows = np.arange(horizon)[:, None] + np.arange(model.layout.history + 1)
        states = jnp.concatenate([starts.states[:, :-1], paths.states], axis=1)[:, rows]
        actions = jnp.concatenate([starts.actions, paths.actions], axis=1)[:, rows]
        states, actions = (jax.lax.collapse(part, 0, 2) for part in (states, actions))
        past = Past(states, actions[:, :-1])
        doubts = doubt(model, self.drift, past, actions[:, -1], self.typical_change)
        return self.penalty * doubts.reshape(count, horizon)


class Capped(eqx.Module):
    system: System
    caps: Float[Array, "2 state"]
    through: Callable[[Array], Array]
    pushes: Float[Array, "batch state"] | None = None

    def step(
        self, past: Past, action: Float[Array, "batch action"], white: Float[Array, "batch state"]
    ) -> Float[Array, "batch state"]:
        state = self.system.step(past, action, white) + (0 if self.pushes is None else self.pushes)
        # The gradient passes a cap, or a policy that ran into one would never find its way back.
        fixed = jax.lax.stop_gradient(state)
        return self.through(jnp.clip(fixed, *self.caps) + (state - fixed))
