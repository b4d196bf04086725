"""Model predictive control by iCEM. With an ensemble as the model, this is PETS."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.protocols import Model, Noise, Past
from rollcast.core.rollout import Lead, OpenLoop, Trajectories, rollout
from rollcast.core.storable import storable
from rollcast.propagation.scenario import SOFTNESS
from rollcast.tasks.objective import Objective

ELITE_SHARE = 0.1
KEPT_SHARE = 0.3  # of the elites, for the next iteration and the next step
MOMENTUM = 0.1
SPREAD = 0.6  # of the first iteration, in half-ranges
NEAR_BEST, POLISH = 0.4, 0.1  # shares of the first spread, and of the elites'
COLOURS = (0.0, 2.5)  # the candidates' noise runs from white to smooth, 1/f to these powers


@storable("planner")
@dataclass(frozen=True)
class Planner:
    """How to plan. This is what a run saves; the model and the objective are the run's own."""

    lookahead: int
    population: int
    iterations: int
    particles: int  # for each candidate
    noise: Noise
    seed: int
    choices: tuple[int, ...] = ()  # the values of a discrete action
    history: int = 0  # the model's
    guidance: float = 0.0  # the weight of the objective's


class Plans(NamedTuple):
    """What one step of planning leaves for the next."""

    mean: Float[Array, "*batch step width"]
    best: Float[Array, "*batch plan step width"]
    # How far each relative limit is excused, and at which set point that was worked out.
    excused: Float[Array, "*batch band"] | None
    set_point: Float[Array, "*batch ranged"] | None


class Mpc(eqx.Module):
    """Plans lie in [−1, 1]. For a discrete action they score each choice, and the highest is taken.

    It acts for one system at a time.
    """

    planner: Planner = eqx.field(static=True)
    model: Model
    objective: Objective
    bounds: Float[Array, "2 action"]

    @property
    def lags(self) -> int:
        remembers = self.objective.effort is not None or self.objective.has_bands
        return max(self.planner.history, int(remembers))

    def initial_memory(self, past: Past) -> Plans:
        planner, goal = self.planner, self.objective.goal
        width = self.bounds.shape[1] if len(planner.choices) <= 2 else len(planner.choices)
        kept = max(1, round(KEPT_SHARE * ELITE_SHARE * planner.population))
        plans = jnp.zeros((kept, planner.lookahead, width), self.bounds.dtype)
        if goal is None or not goal.bands:
            return Plans(plans[0], plans, None, None)
        set_point = goal.ranges[0] if goal.ranged else None
        return Plans(plans[0], plans, jnp.full(len(goal.bands), jnp.inf, plans.dtype), set_point)

    def act(
        self, memory: Plans, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, " action"], Plans]:
        planner, (mean, kept) = self.planner, memory[:2]
        if memory.excused is not None:
            memory = self._with_excuses(memory, past, step)
        n_elite = max(len(kept), round(ELITE_SHARE * planner.population), 2)
        key = jax.random.fold_in(jax.random.key(planner.seed % 2**31), step)
        noise_key, model_key = jax.random.split(key)

        def refine(carry: tuple[Array, Array, Array], noise: Array) -> tuple[Any, None]:
            mean, spread, kept = carry
            # The elites' spread soon collapses, so half of the candidates do not follow it.
            tried = [
                mean + SPREAD * noise[0::4],
                mean + spread * noise[1::4],
                kept[0] + NEAR_BEST * SPREAD * noise[2::4],
                mean + POLISH * spread * noise[3::4],
            ]
            plans = jnp.clip(jnp.concatenate([kept, mean[None], *tried]), -1, 1)
            values = self.values(plans, past, step, model_key, memory.excused)
            _, best = jax.lax.top_k(values, n_elite)
            elites = plans[best]
            mean = MOMENTUM * mean + (1 - MOMENTUM) * elites.mean(axis=0)
            spread = MOMENTUM * spread + (1 - MOMENTUM) * elites.std(axis=0)
            return (mean, spread, elites[: len(kept)]), None

        fresh = planner.population - len(kept) - 1
        noise = _coloured(noise_key, planner.iterations, fresh, *mean.shape).astype(mean.dtype)
        (mean, _, kept), _ = jax.lax.scan(refine, (mean, jnp.full_like(mean, SPREAD), kept), noise)
        later = np.minimum(np.arange(planner.lookahead) + 1, planner.lookahead - 1)
        return self._actions(kept[0, 0]), memory._replace(mean=mean[later], best=kept[:, later])

    def values(
        self,
        plans: Float[Array, "plan step width"],
        past: Past,
        step: Int[Array, ""],
        key: PRNGKeyArray,
        excused: Float[Array, " band"] | None = None,
    ) -> Float[Array, " plan"]:
        """Expected returns. Every plan meets the same systems and noise, so luck ranks none."""
        planner, (draw_key, noise_key) = self.planner, jax.random.split(key)
        count = planner.particles
        system = self.model.draw(draw_key, count, planner.noise)
        unseen = len(past.actions) - planner.history
        lead = Lead(past.actions[-1], excused) if len(past.actions) else None
        held = (
            None if past.set_point is None else jnp.tile(past.set_point, (planner.lookahead + 1, 1))
        )
        starts, lead, held = jax.tree.map(
            lambda leaf: jnp.repeat(leaf[None], count, axis=0),
            (Past(past.states[unseen:], past.actions[unseen:]), lead, held),
        )

        def value(plan: Array) -> Array:
            actions = OpenLoop(jnp.repeat(self._actions(plan)[None], count, axis=0))
            paths = rollout(system, actions, starts, planner.lookahead, noise_key)
            paths = replace(paths, set_points=held, lead=lead)
            rewards = self.objective.rewards(paths, SOFTNESS, step)
            if planner.guidance:  # it counts past a limit too, so that a rig is brought back
                rewards -= planner.guidance * self.objective.guidance(paths, step)
            return rewards.sum(axis=1).mean()

        return jnp.nan_to_num(jax.vmap(value)(plans), nan=-jnp.inf)

    def _with_excuses(self, memory: Plans, past: Past, step: Int[Array, ""]) -> Plans:
        """Brought up to date by the step just taken."""
        assert self.objective.goal is not None
        both = jax.tree.map(lambda *two: jnp.stack(two), memory.set_point, past.set_point)
        taken = past.states[-2:], past.actions[-1:], both, Lead(past.actions[-1], memory.excused)
        paths = Trajectories(*jax.tree.map(lambda leaf: leaf[None], taken))
        excused = self.objective.goal.margins(paths, jnp.maximum(step - 1, 0))[1][0]
        return memory._replace(excused=excused, set_point=past.set_point)

    def _actions(self, plan: Float[Array, "*batch width"]) -> Float[Array, "*batch action"]:
        if not self.planner.choices:
            return self.bounds[0] + 0.5 * (plan + 1) * (self.bounds[1] - self.bounds[0])
        choices = jnp.array(self.planner.choices, plan.dtype)
        index = (plan[..., 0] > 0).astype(int) if len(choices) == 2 else plan.argmax(axis=-1)
        return choices[index][..., None]


def _coloured(
    key: PRNGKeyArray, iterations: int, count: int, steps: int, width: int
) -> Float[Array, "iterations count steps width"]:
    """Noise of unit variance, made of cosines whose power falls with their frequency."""
    orders = np.arange(steps)
    cosines = np.cos(np.pi * np.outer(np.arange(steps) + 0.5, orders) / steps)
    amplitudes = np.maximum(orders, 1.0) ** (-0.5 * np.linspace(*COLOURS, count)[:, None])
    deviations = np.sqrt(amplitudes**2 @ (cosines**2).T)
    normal = jax.random.normal(key, (iterations, count, steps, width), jnp.float32)
    weighted = normal * amplitudes[..., None].astype(np.float32)
    return cosines.astype(np.float32) @ weighted / deviations[..., None].astype(np.float32)


class EachAlone(eqx.Module):
    """A planner for a batch of systems, which it takes one at a time to bound the memory."""

    mpc: Mpc

    @property
    def lags(self) -> int:
        return self.mpc.lags

    @property
    def bounds(self) -> Float[Array, "2 action"]:
        return self.mpc.bounds

    def initial_memory(self, past: Past) -> Plans:
        return jax.vmap(self.mpc.initial_memory)(past)

    def act(
        self, memory: Plans, past: Past, step: Int[Array, ""]
    ) -> tuple[Float[Array, "batch action"], Plans]:
        return jax.lax.map(lambda row: self.mpc.act(row[0], row[1], step), (memory, past))
