"""Model predictive control by the improved cross-entropy method, iCEM (Pinneri et al., 2020).

At each step it samples plans round a mean, rates them in drawn systems, and moves the mean and the
spread towards the best of them, the elites. It applies the first action of the best plan. With an
ensemble as the model, this is PETS (Chua et al., 2018).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.controllers.agent import current_signals
from rollcast.controllers.controller import Controller
from rollcast.controllers.levels import Hold
from rollcast.controllers.policies import within_bounds
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.settings import Noise
from rollcast.core.storable import storable
from rollcast.estimation.beliefs import estimate_from, updated_estimate
from rollcast.simulation.simulator import Simulator
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.goal import Goal
from rollcast.tasks.limits import Limits
from rollcast.tasks.objective import SOFTNESS, Tally


@dataclass(frozen=True)
class CrossEntropy:
    """The parameters of iCEM. The spreads are standard deviations, in the actions' half-ranges."""

    elite_share: float = 0.1  # of the population
    kept_share: float = 0.3  # of the elites, which the next iteration and the next step try again
    momentum: float = 0.1  # the share of the old mean and spread that an iteration keeps
    first_spread: float = 0.6
    # The plans' noise runs from white to smooth: its power falls as 1/f to these exponents.
    colours: tuple[float, float] = 0.0, 2.5
    # Beside iCEM's own plans, some lie round the best, and some closely round the mean.
    near_best: float = 0.4  # the spread of the former, over `first_spread`
    polishing: float = 0.1  # the spread of the latter, over the elites'


ICEM = CrossEntropy()


@storable("planner")
@dataclass(frozen=True)
class Planner:
    """How to plan. This is what a run saves; the model and the objective are the run's own."""

    lookahead: int  # the steps in a plan
    population: int  # the plans that an iteration rates
    iterations: int
    particles: int  # the drawn systems in which each plan is rated
    noise: Noise
    seed: int
    choices: tuple[int, ...] = ()  # the values of a discrete action
    history: int = 0  # the earlier steps that the model reads
    shaping: float = 0.0  # the weight of the objective's shaping cost
    estimates: bool = False  # whether the model has a hidden state

    def deployed(self, simulator: Callable[[], Simulator]) -> "Mpc":
        """Return the controller that plans in the run's simulator."""
        # Its costs count past a limit too, so that a rig is brought back.
        planning = replace(
            simulator(), starts=None, noise=self.noise, caps=None, freezes=False, signals=None
        )
        return Mpc(self, planning, bounds=planning.bounds)


@runtime_checkable
class PlannerSettings(Protocol):
    """The settings that a `Planner` takes over. With no `lookahead`, it plans for the horizon."""

    @property
    def lookahead(self) -> int | None: ...

    @property
    def population(self) -> int: ...

    @property
    def iterations(self) -> int: ...

    @property
    def particles(self) -> int: ...

    @property
    def noise(self) -> Noise: ...

    @property
    def seed(self) -> int: ...


def planner_of(task: BoundTask, settings: PlannerSettings, shaping: float = 0.0) -> Planner:
    """Return the planner for a task, which weighs the objective's shaping cost by `shaping`."""
    return Planner(
        lookahead=settings.lookahead or task.horizon,
        population=settings.population,
        iterations=settings.iterations,
        particles=settings.particles,
        noise=settings.noise,
        seed=settings.seed,
        choices=task.layout.choices,
        history=task.layout.history,
        shaping=shaping,
        estimates=bool(task.layout.order),
    )


class Plans(NamedTuple):
    """What one step of planning leaves for the next."""

    mean: Float[Array, "*batch step width"]
    best: Float[Array, "*batch plan step width"]  # the elites that are kept, the best first
    tally: Tally  # of the real episode
    estimate: Window  # the model's, in a batch of one
    hold: Hold | None = None  # of the real episode, if there are levels or minimum holds


class _Search(NamedTuple):
    """What one iteration leaves for the next."""

    mean: Float[Array, "step width"]
    spread: Float[Array, "step width"]
    best: Float[Array, "plan step width"]


class Mpc(Controller[Plans]):
    """The planner in its simulator. It takes a batch one system at a time, to bound the memory.

    A plan's values lie in [−1, 1]. For a discrete action they score each choice, and the highest is
    taken; of two choices, the sign of one value decides.
    """

    planner: Planner = eqx.field(static=True)
    simulator: Simulator

    @property
    def lags(self) -> int:
        return 1  # for the action that was applied

    @property
    def goal(self) -> Goal | None:
        return self.simulator.objective.goal

    @property
    def kept_bands(self) -> Limits | None:
        return self.simulator.objective.bands

    def initial_memory(self, window: Window) -> Plans:
        if window.state.ndim > 1:
            return jax.vmap(self.initial_memory)(window)
        planner, goal = self.planner, self.goal
        width = self.bounds.shape[1] if len(planner.choices) <= 2 else len(planner.choices)
        n_kept = max(1, round(ICEM.kept_share * ICEM.elite_share * planner.population))
        plans = jnp.zeros((n_kept, planner.lookahead, width), self.bounds.dtype)

        signals = current_signals(window.signals)
        any_action = jnp.asarray(self.bounds[0])
        any_set_point = jnp.asarray(goal.ranges[0]) if goal and goal.ranged else None
        tally = self.simulator.objective.init(
            window.state, any_action, any_set_point, jnp.int32(0), signals=signals
        )
        # A lag model is told that the plant has rested. A filter is told of nothing before now.
        history = 0 if planner.estimates else planner.history
        inputs = self.simulator.inputs(window.actions[-1], signals)
        past = Window(
            jnp.repeat(window.state[None, None], history + 1, axis=1),
            jnp.repeat(inputs[None, None], history, axis=1),
        )
        estimate = estimate_from(self.simulator.model, past)
        return Plans(plans[0], plans, tally, estimate, self.simulator.new_hold(tally))

    def act(
        self, memory: Plans, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "*batch action"], Plans]:
        if window.state.ndim > 1:
            rows = memory, window, set_point
            return jax.lax.map(lambda row: self.act(row[0], row[1], row[2], step), rows)
        estimate = self._estimate(memory, window, step)
        start = replace(jax.tree.map(lambda leaf: leaf[0], estimate), signals=window.signals)
        signals = current_signals(window.signals)
        tally = self.simulator.objective.init(
            window.state, window.actions[-1], set_point, step, 0.0, memory.tally, signals
        )
        key = jax.random.fold_in(jax.random.key(self.planner.seed % 2**31), step)
        noise_key, model_key = jax.random.split(key)

        def rate(plans: Array) -> Array:
            return self.values(plans, start, set_point, tally, model_key, memory.hold)

        mean, _, best = self._searched(memory, rate, noise_key)
        # The next step starts from the same plans, one step on, with their last action held.
        lookahead = self.planner.lookahead
        shifted = np.minimum(np.arange(lookahead) + 1, lookahead - 1)
        action, hold = self._actions(best[0, 0]), memory.hold
        if hold is not None:  # it asks for what was rated, which leaves the agent nothing to round
            action, hold = self.simulator.actuated(action, tally, hold)
        return action, Plans(mean[shifted], best[:, shifted], tally, estimate, hold)

    def values(
        self,
        plans: Float[Array, "plan step width"],
        estimate: Window,
        set_point: SetPoint,
        now: Tally,
        key: PRNGKeyArray,
        hold: Hold | None = None,
    ) -> Float[Array, " plan"]:
        """Return each plan's expected return.

        Every plan meets the same systems and the same noise, so that luck ranks none of them.
        """
        planner = self.planner

        def value(plan: Array) -> Array:
            _, terms = self.simulator.play(
                self._actions(plan),
                estimate,
                now.action,
                set_point,
                now.step,
                key,
                planner.particles,
                SOFTNESS,
                now,
                hold,
            )
            rewards = terms.reward
            if planner.shaping:
                rewards -= planner.shaping * terms.shaping
            return rewards.sum(axis=1).mean()

        return jnp.nan_to_num(jax.vmap(value)(plans), nan=-jnp.inf)

    def _estimate(self, memory: Plans, window: Window, step: Step) -> Window:
        """Return the model's estimate after the newest reading, which at step 0 it has already."""
        inputs = self.simulator.inputs(window.actions[-1], memory.tally.signals)
        reading = window.state
        if window.unread is not None and self.planner.estimates:
            reading = jnp.where(window.unread, jnp.nan, reading)
        before = memory.estimate
        after = updated_estimate(self.simulator.model, before, inputs[None], reading[None])
        return jax.tree.map(lambda new, old: jnp.where(step > 0, new, old), after, before)

    def _searched(
        self, memory: Plans, rate: Callable[[Array], Array], key: PRNGKeyArray
    ) -> _Search:
        """Run iCEM's iterations from the last step's plans. The population does not shrink."""
        planner = self.planner
        n_kept = len(memory.best)
        n_elite = max(n_kept, round(ICEM.elite_share * planner.population), 2)

        def iterate(search: _Search, noise: Array) -> tuple[_Search, None]:
            mean, spread, best = search
            # The elites' spread soon collapses, so half of the new plans do not follow it.
            sampled = [
                mean + ICEM.first_spread * noise[0::4],
                mean + spread * noise[1::4],
                best[0] + ICEM.near_best * ICEM.first_spread * noise[2::4],
                mean + ICEM.polishing * spread * noise[3::4],
            ]
            plans = jnp.clip(jnp.concatenate([best, mean[None], *sampled]), -1, 1)
            _, ranks = jax.lax.top_k(rate(plans), n_elite)
            elites = plans[ranks]
            mean = ICEM.momentum * mean + (1 - ICEM.momentum) * elites.mean(axis=0)
            spread = ICEM.momentum * spread + (1 - ICEM.momentum) * elites.std(axis=0)
            return _Search(mean, spread, elites[:n_kept]), None

        n_sampled = planner.population - n_kept - 1
        noise = _coloured_noise(key, planner.iterations, n_sampled, *memory.mean.shape)
        first = _Search(memory.mean, jnp.full_like(memory.mean, ICEM.first_spread), memory.best)
        return jax.lax.scan(iterate, first, noise.astype(memory.mean.dtype))[0]

    def _actions(self, plan: Float[Array, "*batch width"]) -> Float[Array, "*batch action"]:
        """Return the physical actions that a plan's values stand for."""
        if not self.planner.choices:
            return within_bounds(plan, self.bounds)
        choices = jnp.array(self.planner.choices, plan.dtype)
        index = (plan[..., 0] > 0).astype(int) if len(choices) == 2 else plan.argmax(axis=-1)
        return choices[index][..., None]


def _coloured_noise(
    key: PRNGKeyArray, iterations: int, count: int, steps: int, width: int
) -> Float[Array, "iterations count steps width"]:
    """Return noise of unit variance, made of cosines whose power falls as 1 / frequency^β.

    The exponent β runs through `ICEM.colours` from the first of the `count` plans to the last.
    """
    frequencies = np.arange(steps)
    cosines = np.cos(np.pi * np.outer(np.arange(steps) + 0.5, frequencies) / steps)
    beta = np.linspace(*ICEM.colours, count)[:, None]
    amplitudes = np.maximum(frequencies, 1.0) ** (-0.5 * beta)
    deviations = np.sqrt(amplitudes**2 @ (cosines**2).T)
    normal = jax.random.normal(key, (iterations, count, steps, width), jnp.float32)
    weighted = normal * amplitudes[..., None].astype(np.float32)
    return cosines.astype(np.float32) @ weighted / deviations[..., None].astype(np.float32)
