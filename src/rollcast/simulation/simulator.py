"""The closed loop. Every search, plan, rating and model environment takes this one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Controller, Model, SetPoint, Step, System, Window
from rollcast.core.scaling import Values
from rollcast.core.settings import Noise
from rollcast.simulation import agent
from rollcast.tasks.goal import spread_out
from rollcast.tasks.objective import Objective, Softness, Tally, Terms

Through = Callable[[Float[Array, "batch _"]], Float[Array, "batch _"]]


class Stress(eqx.Module):
    """How training is harder than the task."""

    set_point_changes: float = eqx.field(static=True, default=0.0)  # the share of episodes with one
    # The size of a steady error on each action, which teaches integral action.
    actuator_error: Float[Array, " action"] | None = None
    # That of a steady push on each state. A policy cannot hold against it by some faint effect
    # that only the model has.
    push: Float[Array, " state"] | None = None


class Draws(NamedTuple):
    """What is drawn once for each episode."""

    system: System
    set_points: Float[Values, "2 batch ranged"] | None = None  # before and after its change
    change_at: Float[Array, "batch 1"] | float = jnp.inf
    actuator_error: Float[Array, "batch action"] | float = 0.0
    push: Float[Array, "batch state"] | float = 0.0

    def set_point(self, step: Step) -> SetPoint:
        if self.set_points is None:
            return None
        return jnp.where(step > self.change_at, self.set_points[1], self.set_points[0])


class State(NamedTuple):
    window: Window  # the system's
    tally: Tally


class Trajectories(NamedTuple):
    states: Float[Array, "batch rows state"]  # the start, then one row a step
    actions: Float[Array, "batch horizon action"]
    terms: Terms
    set_points: Float[Array, "batch rows ranged"] | None = None


class Simulator(eqx.Module):
    """Everything that a policy's return depends on, but the policy. States are scaled."""

    model: Model
    objective: Objective
    starts: Window | None  # the model's estimates, equally likely
    bounds: Float[Array, "2 action"]
    horizon: int = eqx.field(static=True)
    noise: Noise = eqx.field(static=True)
    caps: Float[Array, "2 state"] | None = None
    cost: Any = None  # of the model's uncertainty, given the model, a window and an action
    stress: Stress = Stress()
    freezes: bool = eqx.field(static=True, default=True)  # an episode that is over stays put

    @property
    def n_starts(self) -> int:
        return 0 if self.starts is None else len(self.starts.states)

    def reset(self, key: PRNGKeyArray, count: int, softness: Softness = 0.0) -> tuple[Draws, State]:
        start_key, draw_key, aim_key, *stress_keys = jax.random.split(key, 5)
        known, goal, stress = self.n_starts, self.objective.goal, self.stress
        # Evenly spaced from a random offset: a stratified sample, and cheaper than a shuffle.
        offset = (jax.random.bits(start_key, dtype=jnp.uint32) % known).astype(int)
        rows = (offset + jnp.arange(count) * known // count) % known
        window = jax.tree.map(lambda leaf: leaf[rows], self.starts)
        draws, dtype = Draws(self.model.draw(draw_key, count, self.noise)), self.bounds.dtype
        if goal is not None and (size := len(goal.ranged)):
            uniform = jax.random.uniform(aim_key, (count, 2 * size + 1), dtype)
            shares = jnp.stack(
                [(uniform[0, :size] + spread_out(count, size)) % 1, uniform[:, size:-1]]
            )
            change_at = self.horizon * uniform[:, -1:] / stress.set_point_changes
            draws = draws._replace(set_points=goal.set_points(shares), change_at=change_at)
        for own, name in zip(stress_keys, ("actuator_error", "push"), strict=True):
            if (deviation := getattr(stress, name)) is not None:
                normal = jax.random.normal(own, (count, len(deviation)), dtype)
                draws = draws._replace(**{name: deviation * normal})
        first, window = jnp.int32(0), draws.system.start(window)
        tally = self.objective.init(
            window.state, self.bounds[0], draws.set_point(first), first, softness
        )
        return draws, State(window, tally)

    def step(
        self,
        draws: Draws,
        state: State,
        action: Float[Array, "batch action"],
        white: Float[Array, "batch state"],
        softness: Softness = 0.0,
        through: Through = lambda state: state,
        **ending: Any,
    ) -> tuple[State, Terms]:
        """`through` shapes the gradient at the new state. `ending` is as for `Objective.step`."""
        window, tally = state
        action = actuate(action + draws.actuator_error, self.bounds)
        after, hidden = draws.system.step(window, action, white)
        after += draws.push
        if self.caps is not None:
            # The gradient passes a cap, or a policy that ran into one would never come back.
            after += jax.lax.stop_gradient(jnp.clip(after, *self.caps) - after)
        if hidden is None:
            after = through(after)
        else:
            after, hidden = jnp.split(through(jnp.hstack([after, hidden])), [after.shape[1]], 1)
        if self.freezes and self.objective.can_end:
            after = jnp.where(tally.is_over[:, None], window.state, after)
        cost = 0.0 if self.cost is None else self.cost(self.model, window, action)
        set_point = draws.set_point(tally.step + 1)
        tally, terms = self.objective.step(
            tally, window.state, action, after, set_point, softness, cost=cost, **ending
        )
        return State(window.push(action, after, hidden), tally), terms

    def play(
        self,
        actions: Float[Array, "steps action"],
        start: Window,
        last_action: Float[Array, " action"],
        set_point: SetPoint,
        step: Step,
        key: PRNGKeyArray,
        count: int,
        softness: Softness = 0.0,
        before: Tally | None = None,
    ) -> tuple[Float[Array, "batch steps state"], Terms]:
        """Given actions from mid-episode on, in `count` systems."""
        draw_key, noise_key = jax.random.split(key)
        start, actions, held = jax.tree.map(
            lambda leaf: jnp.repeat(leaf[None], count, axis=0), (start, actions, set_point)
        )
        system = self.model.draw(draw_key, count, self.noise)
        start = system.start(start)
        draws = Draws(system, None if held is None else jnp.stack([held, held]))
        tally = self.objective.init(start.state, last_action, held, step, softness, before)

        def advance(state: State, given: Any) -> tuple[State, Any]:
            state, terms = self.step(draws, state, given[0], given[1], softness)
            return state, (state.window.state, terms)

        white = jax.random.normal(noise_key, (actions.shape[1], *start.state.shape), actions.dtype)
        steps = jax.lax.scan(advance, State(start, tally), (actions.swapaxes(0, 1), white))[1]
        return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps)

    def run(
        self,
        controller: Controller,
        key: PRNGKeyArray,
        count: int,
        softness: Softness = 0.0,
        action_noise: Float[Array, "horizon batch action"] | None = None,
        **options: Any,
    ) -> Trajectories:
        """`count` episodes, each in a system of its own. `options` are those of `step`."""
        noise_key = jax.random.fold_in(key, 5)  # the next after those that `reset` splits off
        draws, first = self.reset(key, count, softness)
        start = first.window.state

        def advance(carry: tuple[State, agent.AgentState], chance: Any) -> tuple[Any, Any]:
            (state, acting), (white, shake) = carry, chance
            now = state.tally.step
            acting = agent.step(controller, acting, state.window.state, draws.set_point(now), now)
            action = acting.action if shake is None else acting.action + shake
            state, terms = self.step(draws, state, action, white, softness, **options)
            return (state, acting), (state.window.state, state.tally.action, terms)

        # Drawn at once: a random generator inside the loop is slow to compile and to run.
        white = jax.random.normal(noise_key, (self.horizon, *start.shape), start.dtype)
        steps = jax.lax.scan(
            advance, (first, agent.start(controller, start)), (white, action_noise)
        )
        states, actions, terms = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), steps[1])
        set_points = jax.vmap(draws.set_point, out_axes=1)(jnp.arange(self.horizon + 1))
        return Trajectories(jnp.hstack([start[:, None], states]), actions, terms, set_points)


def actuate(
    action: Float[Array, "*batch action"], bounds: Float[Array, "2 action"]
) -> Float[Array, "*batch action"]:
    """Within the bounds. An action that is just on one keeps its whole gradient."""
    return jnp.where(
        action < bounds[0], bounds[0], jnp.where(action > bounds[1], bounds[1], action)
    )


run = eqx.filter_jit(Simulator.run)
