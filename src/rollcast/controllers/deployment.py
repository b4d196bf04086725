"""One call on a rig: the agent behind its guards. The live policy and each export are this."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from rollcast.controllers.actuator import actuate
from rollcast.controllers.agent import Agent, AgentState, Preview, current_signals
from rollcast.controllers.controller import Controller
from rollcast.controllers.guards.dropouts import PATIENCE, Dropouts, Gaps, dropouts_of
from rollcast.controllers.guards.fallback import Averages, Fallback, fallback_of
from rollcast.controllers.guards.flags import Flag
from rollcast.controllers.guards.gate import Gate, Track, gate_of
from rollcast.controllers.guards.logged import LogSummary
from rollcast.controllers.guards.stuck import Run, StuckTest, stuck_test_of
from rollcast.core.protocols import SetPoint
from rollcast.core.scaling import Frame
from rollcast.core.trees import Tree, cast, zeros_for
from rollcast.data.episode import Episode, rescaled
from rollcast.data.layout import Layout
from rollcast.tasks.levels import Levels
from rollcast.tasks.limits import RateLimits

SHORTEST_HORIZON = 50  # steps; the guards' waits are shares of the task's horizon, or of this
RATE_ROUNDING = 5e-7  # the relative room that a rate limit leaves for float32's rounding
SET_POINT_ROUNDING = 1e-4  # of its range: a set point no farther outside it raises no flag

Action = Float[Array, " action"]
Truth = Bool[Array, ""]


class Memory(NamedTuple):
    """All that is carried from call to call. It is all zeros before the first.

    An export flattens it into one vector of floats, in which the action comes first and the flags
    last. So the counters and the truth values are floats too.
    """

    agent: AgentState
    step: Float[Array, ""]
    running: Float[Array, ""]  # 1 if the controller gave the last action, and 0 if it was held
    track: Track
    run: Run
    averages: Averages
    missed_share: Float[Array, " state"]
    flags: Float[Array, ""]


class Sensed(NamedTuple):
    """What the guards make of one call's inputs."""

    reading: Float[Array, " state"]  # NaN where it is not believed
    set_point: Float[Array, " ranged"]  # these two have the last good values in place of false ones
    preview: Float[Array, "ahead signal"]
    track: Track
    run: Run
    gaps: Gaps
    is_first: Truth  # no state has been read before
    lacks_a_value: Truth
    must_wait: Truth  # too much is missing to act on


class Deployment(eqx.Module):
    """An agent and its guards. Readings and set points are scaled, and the rest is physical."""

    agent: Agent
    bounds: Float[Array, "2 action"]  # rounded inwards
    gate: Gate
    stuck_test: StuckTest
    dropouts: Dropouts
    fallback: Fallback
    nudge: Action  # the size of the step that probes a doubtful sensor
    ahead: int = eqx.field(static=True)  # the rows of signals that a call takes

    @property
    def periods(self) -> tuple[int, ...]:
        """The steps between each state's readings."""
        return self.dropouts.periods

    @property
    def ranged(self) -> tuple[int, ...]:
        """The states that take a set point."""
        return _ranged_states(self.agent.controller)

    def blank(self) -> Memory:
        """Return the memory before the first call."""
        n_state = len(self.periods)
        first_signal = n_state + len(self.ranged)

        def any_memory(values: Float[Array, " value"]) -> Memory:
            """Only the shapes of its result are used."""
            reading = values[:n_state]
            action = self.bounds[0]
            signals = jnp.tile(values[first_signal:], (self.ahead, 1))
            return Memory(
                agent=self.agent.start(reading, action, signals if signals.size else None),
                step=values[0],
                running=values[0],
                track=Track(*[values] * len(Track._fields)),
                run=self.stuck_test.blank(),
                averages=self.fallback.started(values[:first_signal], action),
                missed_share=reading,
                flags=values[0],
            )

        return zeros_for(any_memory, self.gate.middle)

    def __call__(
        self,
        memory: Memory,
        reading: Float[Array, " state"],
        set_point: Float[Array, " ranged"],
        signals: Float[Array, "ahead signal"],
        applied: Action,
    ) -> Memory:
        """Return the next memory, which holds the action to apply and its flags.

        Any input may be any float, NaN and the infinities included. `applied` is where the
        actuators really stand, and NaN if that is not measured.
        """
        position, applied_is_false = self._position(memory, applied)
        last_action = jnp.where(jnp.isnan(position), jnp.clip(0, *self.bounds), position)
        sensed = self._sensed(memory, reading, set_point, signals, last_action)
        aim, is_unreachable = self._reachable(sensed.set_point, sensed.preview)
        preview = sensed.preview if signals.size else None
        before, state, resting = self._controlled(
            memory, sensed, aim, preview, position, last_action
        )
        action = self._limited(state.action, position, preview)

        is_stuck = (sensed.run.stuck > 0).any()
        misses_too_many = self.dropouts.are_too_many(
            self.agent.controller, sensed.gaps, memory.running > 0
        )
        falls_back = is_stuck | misses_too_many
        holds = sensed.must_wait | falls_back | ~jnp.isfinite(state.action + action).all()
        resting = jnp.where(holds, last_action, resting)
        averages = self._averaged(memory, sensed, last_action, resting)
        probing = last_action + self._probe(sensed, last_action)
        held = jnp.where(falls_back, averages.holding, probing)
        action = jnp.where(holds, self._limited(held, position, preview), action)

        raised = {
            Flag.MISSING: sensed.lacks_a_value | applied_is_false,
            Flag.HOLDING: holds,
            Flag.STUCK: is_stuck,
            Flag.UNREACHABLE: is_unreachable,
        }
        flags = sum(flag.value * is_raised for flag, is_raised in raised.items())
        return Memory(
            agent=self._switched(before, state._replace(action=action), preview),
            step=memory.step + 1,
            running=(~holds).astype(reading.dtype),
            track=sensed.track,
            run=sensed.run,
            averages=averages,
            missed_share=sensed.gaps.share,
            flags=jnp.asarray(flags, reading.dtype),
        )

    def _position(self, memory: Memory, applied: Action) -> tuple[Action, Truth]:
        """Return where the actuators stand, or NaN; and whether `applied` is an error code.

        A value that is over a whole range beyond its bounds is a code. The last action that was
        given then stands in for it, as for one that is not measured.
        """
        low, high = self.bounds
        clipped = actuate(applied, self.bounds)
        is_possible = jnp.abs(applied - clipped) <= high - low
        is_possible |= (low == high) & jnp.isfinite(applied)
        given = jnp.where(memory.step > 0, actuate(memory.agent.action, self.bounds), jnp.nan)
        return jnp.where(is_possible, clipped, given), (~is_possible & ~jnp.isnan(applied)).any()

    def _sensed(
        self,
        memory: Memory,
        reading: Float[Array, " state"],
        set_point: Float[Array, " ranged"],
        signals: Float[Array, "ahead signal"],
        last_action: Action,
    ) -> Sensed:
        """Pass the inputs through the gate, the stuck test and the count of dropouts."""
        n = len(reading)
        first_signal = n + len(set_point)
        before = memory.track
        given = jnp.concatenate([reading, set_point, signals[0]])
        track, believed = self.gate(before, given, last_action, memory.step)
        believed_ahead = self.gate.admits(track, signals)
        periods = np.pad(self.periods, (0, len(given) - n), constant_values=1)
        # A slow sensor's NaN is no fault until its next reading is due.
        is_false = ~believed & ((track.missed >= periods) | ~jnp.isnan(given))

        never_read = before.missed >= memory.step
        age = jnp.where(never_read, 0, before.missed + 1)[:n]
        run = self.stuck_test(
            memory.run,
            track.known[:n],
            before.known[:n],
            believed[:n],
            age,
            last_action,
            self.bounds,
        )
        # The controller starts, and starts again, only once it has all that comes at every step.
        is_a_state = np.arange(len(given)) < n
        blocks_a_start = ~believed & (periods == 1) & (never_read | is_a_state)
        is_in_outage = track.missed[:n] > PATIENCE * periods[:n]
        return Sensed(
            reading=jnp.where(believed[:n], reading, jnp.nan),
            set_point=track.known[n:first_signal],
            preview=jnp.where(believed_ahead, signals, track.known[first_signal:]),
            track=track,
            run=run,
            gaps=self.dropouts.gaps(memory.missed_share, before.missed[:n], track.missed[:n]),
            is_first=never_read[:n].all(),
            lacks_a_value=is_false.any() | ~believed_ahead.all(),
            must_wait=((memory.running == 0) & blocks_a_start.any()) | is_in_outage.any(),
        )

    def _reachable(
        self, set_point: Float[Array, " ranged"], signals: Float[Array, "ahead signal"]
    ) -> tuple[SetPoint, Truth]:
        """Return the set point within its range; and whether it was not, or a band's ends cross."""
        goal, bands = self.agent.controller.goal, self.agent.controller.kept_bands
        aim = None
        is_unreachable = jnp.array(False)
        if goal is not None and goal.ranged:
            low, high = goal.ranges
            aim = jnp.clip(set_point, low, high)
            is_unreachable = (jnp.abs(set_point - aim) > SET_POINT_ROUNDING * (high - low)).any()
        if signals.size and bands is not None:
            is_unreachable |= bands.are_crossed(signals)
        return aim, is_unreachable

    def _controlled(
        self,
        memory: Memory,
        sensed: Sensed,
        set_point: SetPoint,
        preview: Preview,
        position: Action,
        last_action: Action,
    ) -> tuple[AgentState, AgentState, Action]:
        """Return the agent's state before and after its step, and where a fresh start would rest.

        The controller acts at every step. While the action is held, it starts afresh each time.
        """
        running = memory.running > 0
        controller = self.dropouts.adapted(self.agent.controller, sensed.gaps)
        agent = replace(self.agent, controller=controller)
        fresh = agent.start(sensed.reading, position, preview)
        state = _either(running, agent.told(memory.agent, last_action), fresh)
        if state.switching is not None and memory.agent.switching is not None:
            # A hold outlasts a fresh start.
            hold = _either(memory.step > 0, memory.agent.switching.hold, state.switching.hold)
            state = state._replace(switching=state.switching._replace(hold=hold))
        step = memory.step.astype(jnp.int32)
        overdue = sensed.gaps.overdue > 0
        after = agent.step(state, sensed.reading, set_point, step, preview, running, overdue)
        return state, after, fresh.action

    def _averaged(
        self, memory: Memory, sensed: Sensed, last_action: Action, resting: Action
    ) -> Averages:
        """Return the fallback's next averages. They begin at the first reading, from `resting`."""
        values = sensed.track.known[: len(self.periods) + len(self.ranged)]
        may_be_stuck = (sensed.run.repeats > 0) & ~self.stuck_test.is_coarse(sensed.run)
        is_alive = (memory.running > 0) & ~jnp.isnan(sensed.reading).all()
        is_alive &= ~(may_be_stuck | (sensed.gaps.overdue > 0)).any()
        averages = self.fallback(memory.averages, values, last_action, is_alive)
        return _either(sensed.is_first, self.fallback.started(values, resting), averages)

    def _probe(self, sensed: Sensed, last_action: Action) -> Action:
        """Return what to add to a held action: nearly always 0, and once a nudge.

        A coarse sensor on a plant that rests far away repeats itself, as an error code does. Once
        that has lasted for a horizon, one small step of the actions tells them apart.
        """
        n = len(self.periods)
        track, run = sensed.track, sensed.run
        could_be_true = (jnp.abs(track.latest - self.gate.middle) <= self.gate.authority)[:n]
        has_lasted = (track.tentative == self.stuck_test.horizon) & (track.missed > 0)
        may_be_coarse = self.stuck_test.is_coarse(run) | (run.noisy_changes == 0)
        is_due = (has_lasted[:n] & could_be_true & may_be_coarse).any()
        inwards = jnp.where(last_action > self.bounds.mean(axis=0), -self.nudge, self.nudge)
        return is_due * inwards

    def _limited(self, action: Action, position: Action, preview: Preview) -> Action:
        """Return the action within its bounds and rate limits, even after float32's rounding."""
        if self.agent.rate_limits is not None:
            most = self.agent.rate_limits.at(current_signals(preview))
            most = jnp.fmax(most - RATE_ROUNDING * (most + jnp.abs(position)), 0)
            limited = jnp.clip(action, position - most, position + most)
            action = jnp.where(jnp.isnan(position), action, limited)
        return actuate(action, self.bounds)

    def _switched(self, before: AgentState, state: AgentState, preview: Preview) -> AgentState:
        """Return the state with its action, maybe a guard's, kept to the levels and holds."""
        if before.switching is None or state.switching is None:
            return state
        action, hold = self.agent.switched(before, state.action, preview)
        return state._replace(action=action, switching=state.switching._replace(hold=hold))


@runtime_checkable
class LoopSpec(Protocol):
    """What a deployment must know of its loop. A bound task and a run's manifest both have it."""

    @property
    def layout(self) -> Layout: ...

    @property
    def frame(self) -> Frame | None: ...

    @property
    def bounds(self) -> ArrayLike: ...

    @property
    def horizon(self) -> int: ...

    @property
    def periods(self) -> tuple[int, ...]: ...

    @property
    def signal_names(self) -> tuple[str, ...]: ...

    @property
    def preview(self) -> int: ...


def deployment_of(
    controller: Controller,
    about: LoopSpec,
    rate_limits: RateLimits | None,
    episodes: Sequence[Episode],
    levels: Levels | None = None,
    *,
    response_share: float = 0.1,
    nudge_share: float = 0.1,
) -> Deployment:
    """Return the controller behind guards that are set from the logs.

    Args:
        controller: The control law.
        about: The loop's columns, frame, bounds and timing.
        rate_limits: Those of the actuators, if they have any.
        episodes: The logs, in physical units, which show what a reading can be.
        levels: The actions' levels and minimum holds, if they have any.
        response_share: The share of the horizon in which a plant answers a hard push.
        nudge_share: The size of a probing step, as a share of the action's logged range.
    """
    assert about.frame is not None, "only a run that holds no controller lacks a frame"
    layout = about.layout.without_disturbances
    bounds = np.array(about.bounds, float)
    ranged = _ranged_states(controller)
    scaled = rescaled([episode for episode in episodes if len(episode)], about.frame)
    logs = LogSummary(scaled, layout.in_radians.turns, bounds)
    dead_time = max(layout.delays[: layout.n_action], default=0) + layout.lags
    horizon = max(about.horizon, SHORTEST_HORIZON)
    response_time = max(round(response_share * horizon), dead_time + 1)
    gate = gate_of(logs, controller, len(ranged), len(about.signal_names))
    return Deployment(
        agent=Agent(controller, cast(rate_limits, np.float32), sparse=True, levels=levels),
        bounds=cast(_rounded_inwards(bounds), np.float32),
        gate=gate,
        stuck_test=stuck_test_of(logs, gate, dead_time, response_time, horizon),
        dropouts=dropouts_of(controller, about.periods or (1,) * layout.n_state, dead_time),
        fallback=fallback_of(logs, ranged, response_time),
        nudge=cast(nudge_share * np.ptp(logs.action_ends, axis=0), np.float32),
        ahead=about.preview + 1,
    )


def _ranged_states(controller: Controller) -> tuple[int, ...]:
    return () if controller.goal is None else controller.goal.ranged


def _rounded_inwards(bounds: Float[np.ndarray, "2 action"]) -> Float[np.ndarray, "2 action"]:
    """Return the float32 bounds that are nearest to the true ones without lying outside them."""
    rounded = bounds.astype(np.float32)
    is_outside = np.stack([rounded[0] < bounds[0], rounded[1] > bounds[1]])
    can_move = bounds[0] < bounds[1]
    return np.where(is_outside & can_move, np.nextafter(rounded, rounded[::-1]), rounded)


def _either(condition: Truth, if_true: Tree, if_false: Tree) -> Tree:
    return jax.tree.map(lambda yes, no: jnp.where(condition, yes, no), if_true, if_false)
