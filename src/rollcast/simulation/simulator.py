"""The closed loop. Every search, plan, rating and model environment takes this one step."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.controllers.actuator import actuate
from rollcast.controllers.agent import Agent, AgentState, swap_batch_and_time
from rollcast.controllers.controller import Controller
from rollcast.controllers.levels import Hold, first_hold, straight_through, switched
from rollcast.core.loops import quickly_compiled
from rollcast.core.protocols import Model, SetPoint, Step, System, Window
from rollcast.core.scaling import Values
from rollcast.core.settings import Noise
from rollcast.simulation.analogues import Analogues
from rollcast.simulation.stress import DelayLine, Script, Stress, Upsets, cost_of_moves
from rollcast.tasks.goal import spread_out
from rollcast.tasks.objective import Objective, Softness, Tally, Terms

# The identity on a batch of states, with a gradient of its own that fades or is clipped.
GradientFilter = Callable[[Array], Array]
# What a step costs for the model's uncertainty, given the model, a window and an action.
UncertaintyCost = Callable[[Model, Window, Array], Array]


class Draws(NamedTuple):
    """What is drawn once for each episode."""

    system: System
    script: Script
    upsets: Upsets | None = None
    push: Float[Array, "batch state"] | float = 0.0


class State(NamedTuple):
    """What a batch of episodes carries from step to step, apart from its controller."""

    window: Window  # the system's, whose actions end with the disturbances
    tally: Tally
    delay_line: DelayLine | None = None  # if there are upsets
    analogue_rows: Int[Array, " batch"] | None = None  # if there are analogues
    hold: Hold | None = None  # if there are levels or minimum holds


class Trajectories(NamedTuple):
    """A batch of whole episodes. Their states and set points are scaled."""

    states: Float[Array, "batch rows state"]  # the start, then a row for each step
    actions: Float[Array, "batch horizon action"]
    terms: Terms
    set_points: Float[Array, "batch rows ranged"] | None = None
    signals: Float[Array, "batch _ signal"] | None = None  # for each row, and the last's preview


class Simulator(eqx.Module):
    """Everything that a policy's return depends on, but the policy. States are scaled."""

    model: Model
    objective: Objective
    starts: Window | None  # the model's estimates, all equally likely
    bounds: Float[Array, "2 action"]
    horizon: int = eqx.field(static=True)
    noise: Noise = eqx.field(static=True)
    caps: Float[Array, "2 state"] | None = None  # no state goes beyond these
    cost: UncertaintyCost | None = None
    stress: Stress = Stress()
    freezes: bool = eqx.field(static=True, default=True)  # an episode that is over stays put
    signals: Float[Array, "rows signal"] | None = None  # episodes replay stretches of these
    preview: int = eqx.field(static=True, default=0)  # the later rows that a controller is shown
    disturbances: int = eqx.field(static=True, default=0)  # the first signals, which a model takes
    periods: tuple[int, ...] = eqx.field(static=True, default=())  # between each state's readings
    analogues: Analogues | None = None
    # How many rows of `signals` are real, if the last is repeated to pad them to a common size.
    n_signal_rows: Int[Array, ""] | None = None

    @property
    def first_windows(self) -> Window:
        """`starts`, which only a planner's simulator lacks."""
        assert self.starts is not None, "a planner's simulator plays on from a given window"
        return self.starts

    @property
    def n_starts(self) -> int:
        return 0 if self.starts is None else len(self.starts.states)

    def agent(self, controller: Controller) -> Agent:
        """Return the controller with the actuators' limits, ready for the task's slow sensors."""
        objective = self.objective
        return Agent(controller, objective.rate_limits, bool(self.periods), objective.levels)

    def reset(self, key: PRNGKeyArray, count: int, softness: Softness = 0.0) -> tuple[Draws, State]:
        """Return the draws and the first state of `count` new episodes."""
        start_key, system_key, set_point_key, signal_key, push_key = jax.random.split(key, 5)
        stress = self.stress
        rows = self._start_rows(start_key, count)
        by_start = self.first_windows, stress.upsets, stress.script
        window, upsets, script = jax.tree.map(lambda leaf: leaf[rows], by_start)
        if script is None:
            script = self._random_script(set_point_key, signal_key, count)
        draws = Draws(self.model.draw(system_key, count, self.noise), script, upsets)
        if stress.push is not None:
            normal = jax.random.normal(push_key, (count, len(stress.push)), self.bounds.dtype)
            draws = draws._replace(push=stress.push * normal)

        step = jnp.int32(0)
        signals = self.signals_at(script, step)
        window = draws.system.start(self._with_past_disturbances(window, signals))
        tally = self.objective.init(
            window.state, self.bounds[0], script.set_point(step), step, softness, None, signals
        )
        delay_line = None if upsets is None else upsets.delay_line(window, stress.longest)
        analogue_rows = None if self.analogues is None else self.analogues.nearest(window.state)
        return draws, State(window, tally, delay_line, analogue_rows, self.new_hold(tally))

    def step(
        self,
        draws: Draws,
        state: State,
        action: Float[Array, "batch action"],
        white: Float[Array, "batch noise"],
        softness: Softness = 0.0,
        through: GradientFilter | None = None,
        luck: Float[Array, " batch"] | None = None,
        unscored: Float[Array, "..."] | float = 0.0,
    ) -> tuple[State, Terms]:
        """Return the state one step later, and that step's score.

        Args:
            draws: Each episode's system, script and upsets, from `reset`.
            state: The episodes so far.
            action: What the controller asks for. The actuator's limits are applied here.
            white: A fresh row of `draws.system.white`.
            softness: The width over which an episode fades out at a limit; 0 is a hard limit.
            through: What the new state passes through, to shape the gradient there.
            luck: If given, an episode ends once its chance of going on is no more than this.
            unscored: The later steps for which an episode that ends pays at once.
        """
        window, tally, delay_line, analogue_rows, hold = state
        action, hold = self.actuated(action, tally, hold)
        felt = action
        if draws.upsets is not None and delay_line is not None:
            delay_line, window, felt = draws.upsets.felt(delay_line, window, action, tally.step)
        inputs = self.inputs(felt, tally.signals)

        after, hidden = draws.system.step(window, inputs, jnp.asarray(draws.script.noise * white))
        after += draws.push
        if self.analogues is not None and analogue_rows is not None:
            analogue_rows, after = self.analogues.played(analogue_rows, window.state, after)
        if self.caps is not None:
            # The gradient passes a cap, or a policy that ran into one would never come back.
            after += jax.lax.stop_gradient(jnp.clip(after, *self.caps) - after)
        if through is not None and hidden is None:
            after = through(after)
        elif through is not None and hidden is not None:
            after, hidden = jnp.split(through(jnp.hstack([after, hidden])), [after.shape[1]], 1)
        if self.freezes and self.objective.can_end:
            after = jnp.where(tally.is_over[:, None], window.state, after)

        tally, terms = self.objective.step(
            tally,
            window.state,
            action,
            after,
            draws.script.set_point(tally.step + 1),
            softness,
            signals=self.signals_at(draws.script, tally.step + 1),
            cost=0.0 if self.cost is None else self.cost(self.model, window, inputs),
            luck=luck,
            unscored=unscored,
        )
        window = window.push(inputs, after, hidden)
        return State(window, tally, delay_line, analogue_rows, hold), terms

    def run(
        self,
        controller: Controller,
        key: PRNGKeyArray,
        count: int,
        softness: Softness = 0.0,
        action_noise: Float[Array, "horizon batch action"] | None = None,
        through: GradientFilter | None = None,
        luck: Float[Array, " batch"] | None = None,
        unscored: Float[Array, ""] | float = 0.0,
    ) -> Trajectories:
        """Return `count` episodes under the controller, each in a drawn system of its own.

        `action_noise` is added to the controller's actions without its knowledge. The other
        arguments are those of `step`.
        """
        draws, first = self.reset(key, count, softness)
        script = draws.script
        agent = self.agent(controller)
        ahead = self.preview + 1

        def advance(
            carry: tuple[State, AgentState], noises: tuple[Array, Array | None]
        ) -> tuple[tuple[State, AgentState], tuple[Array, Array, Terms]]:
            state, before = carry
            white, jitter = noises
            step = state.tally.step
            reading = self.readings(state.window.state, step)
            preview = self.signals_from(script, step, ahead)
            acting = agent.step(before, reading, script.set_point(step), step, preview)
            action = acting.action if jitter is None else acting.action + jitter
            state, terms = self.step(draws, state, action, white, softness, through, luck, unscored)
            terms = self._with_move_costs(terms, (step > 0) * (acting.action - before.action))
            return (state, acting), (state.window.state, state.tally.action, terms)

        start = first.window.state
        noise_key = jax.random.fold_in(key, 5)  # the next after those that `reset` splits off
        white = draws.system.white(noise_key, start, self.horizon)
        applied = None if draws.upsets is None else jnp.asarray(draws.upsets.applied)
        acting = agent.start(start, applied, self.signals_from(script, jnp.int32(0), ahead))
        _, steps = jax.lax.scan(advance, (first, acting), (white, action_noise))
        states, actions, terms = swap_batch_and_time(steps)
        return Trajectories(
            states=jnp.hstack([start[:, None], states]),
            actions=actions,
            terms=terms,
            set_points=jax.vmap(script.set_point, out_axes=1)(jnp.arange(self.horizon + 1)),
            signals=self.signals_from(script, jnp.int32(0), self.horizon + ahead),
        )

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
        hold: Hold | None = None,
    ) -> tuple[Float[Array, "batch steps state"], Terms]:
        """Return the states and the scores that given actions lead to, in `count` drawn systems.

        They begin in mid-episode, at `step`, from the model's estimate `start`, whose `signals`
        are those from then on. `before` is the episode's tally so far, and `hold` its hold.
        """
        system_key, noise_key = jax.random.split(key)
        simulator = replace(self, signals=start.signals)
        signal_rows = jnp.full(2, -step)  # so that `step` reads the first row
        for_each = replace(start, signals=None), actions, set_point, signal_rows
        window, actions, held, signal_rows = jax.tree.map(
            lambda leaf: jnp.repeat(leaf[None], count, axis=0), for_each
        )
        script = Script(None if held is None else jnp.stack([held, held], axis=1), signal_rows)
        draws = Draws(self.model.draw(system_key, count, self.noise), script)
        signals = simulator.signals_at(script, step)
        window = draws.system.start(self._with_past_disturbances(window, signals))
        tally = self.objective.init(
            window.state, last_action, held, step, softness, before, signals
        )

        if hold is None and self.objective.levels is not None:
            hold = Hold(last_action, last_action, jnp.zeros_like(last_action))  # free to change
        hold = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, tally.action.shape), hold)
        first = State(window, tally, hold=hold)

        def advance(state: State, row: tuple[Array, Array]) -> tuple[State, tuple[Array, Terms]]:
            action, white = row
            state, terms = simulator.step(draws, state, action, white, softness)
            return state, (state.window.state, terms)

        white = draws.system.white(noise_key, window.state, actions.shape[1])
        _, steps = jax.lax.scan(advance, first, (actions.swapaxes(0, 1), white))
        return swap_batch_and_time(steps)

    def signals_from(
        self, script: Script, step: Step, rows: int
    ) -> Float[Array, "batch rows signal"] | None:
        """Return each episode's signals for `rows` steps from `step`. The last row holds."""
        if self.signals is None:
            return None
        return self.signals.take(script.rows(step + jnp.arange(rows)), axis=0, mode="clip")

    def signals_at(self, script: Script, step: Step) -> Float[Array, "batch signal"] | None:
        """Return each episode's signals at one step."""
        if self.signals is None:
            return None
        return self.signals.take(script.rows(step[None])[:, 0], axis=0, mode="clip")

    def readings(
        self, state: Float[Array, "*batch state"], step: Int[Values, "..."]
    ) -> Float[Array, "*batch state"]:
        """Return what the sensors give at `step`: NaN for a slow one that is not due."""
        if not self.periods:
            return state
        return jnp.where(step % np.array(self.periods) == 0, state, jnp.nan)

    def inputs(
        self, action: Float[Array, "*batch action"], signals: Float[Array, "*batch signal"] | None
    ) -> Float[Array, "*batch input"]:
        """Return the model's inputs: the action, and then the measured disturbances."""
        if not self.disturbances:
            return action
        assert signals is not None, "the disturbances are the first signals"
        return jnp.concatenate([action, signals[..., : self.disturbances]], axis=-1)

    def new_hold(self, tally: Tally) -> Hold | None:
        """Return the hold before an episode's first action, if there are levels or holds."""
        if self.objective.levels is None:
            return None
        return first_hold(jnp.full_like(tally.action, jnp.nan))

    def actuated(
        self, action: Float[Array, "*batch action"], tally: Tally, hold: Hold | None
    ) -> tuple[Float[Array, "*batch action"], Hold | None]:
        """Return what the actuators make of an action, and their next hold."""
        action = self._within_limits(action, tally)
        levels, rate_limits = self.objective.levels, self.objective.rate_limits
        if levels is None or hold is None:
            return action, None
        most = None if rate_limits is None else rate_limits.at(tally.signals)
        allowed, hold = switched(levels, hold, action, tally.action, self.bounds, most)
        return straight_through(allowed, action), jax.lax.stop_gradient(hold)

    def _with_past_disturbances(
        self, window: Window, signals: Float[Array, "batch signal"] | None
    ) -> Window:
        """Take the earlier disturbances that are not known to have been as they are now."""
        if not self.disturbances or signals is None:
            return window
        unknown_action = jnp.full((len(signals), self.bounds.shape[1]), jnp.nan)
        now = self.inputs(unknown_action, signals)
        filled = jnp.where(jnp.isnan(window.actions), now[:, None], window.actions)
        return replace(window, actions=filled)

    def _within_limits(
        self, action: Float[Array, "*batch action"], tally: Tally
    ) -> Float[Array, "*batch action"]:
        """Return the action within its bounds and, after the first step, its rate limits."""
        action = actuate(action, self.bounds)
        if self.objective.rate_limits is None:
            return action
        limited = self.objective.rate_limits(action, tally.action, tally.signals)
        # An agent has shaped the gradient at its own rate limit, so here it passes unchanged.
        return action + jax.lax.stop_gradient(limited - action) * (tally.step > 0)

    def _with_move_costs(self, terms: Terms, change: Float[Array, "batch action"]) -> Terms:
        """Return the step's score, less what the stress charges for this change of action."""
        if self.stress.move_costs is None:
            return terms
        moves = change / (jnp.ptp(self.bounds, axis=0) + 1e-30)
        cost = cost_of_moves(moves, self.stress.move_costs, terms.shaping)
        return terms._replace(reward=terms.reward - terms.running * cost)

    def _start_rows(self, key: PRNGKeyArray, count: int) -> Int[Array, " batch"]:
        """Return evenly spaced starts: a stratified sample, which is cheaper than a shuffle.

        They begin at a random one, unless a script has given each row its own part.
        """
        spaced = jnp.arange(count) * self.n_starts // count
        if self.stress.script is not None:
            return spaced
        offset = (jax.random.bits(key, dtype=jnp.uint32) % self.n_starts).astype(int)
        return (offset + spaced) % self.n_starts

    def _random_script(
        self, set_point_key: PRNGKeyArray, signal_key: PRNGKeyArray, count: int
    ) -> Script:
        """Return set points that cover their ranges evenly, and random stretches of the signals."""
        script = Script()
        goal = self.objective.goal
        if goal is not None and goal.ranged:
            size = len(goal.ranged)
            uniform = jax.random.uniform(set_point_key, (count, 2 * size + 1), self.bounds.dtype)
            shifts, second, timing = jnp.split(uniform, [size, 2 * size], axis=1)
            first = (shifts[0] + spread_out(count, size)) % 1
            set_points = goal.set_points(jnp.stack([first, second], axis=1))
            # Only the stress's share of these times falls within the horizon.
            change_at = self.horizon * timing / self.stress.set_point_changes
            script = Script(set_points, change_at=change_at)
        if self.signals is not None:
            n_rows = jnp.int32(len(self.signals))
            if self.n_signal_rows is not None:
                n_rows = jnp.minimum(n_rows, self.n_signal_rows)
            room = jnp.maximum(n_rows - self.horizon - self.preview, 1)
            rows = jax.random.randint(signal_key, (count, 1), 0, room, jnp.int32)
            script = script._replace(signal_rows=jnp.hstack([rows, rows]))
        return script


run = quickly_compiled(Simulator.run)  # for callers on the host
