"""Estimator, controller and actuator: the step that is the same in a model, on a rig and exported.

An agent knows only its own readings and actions. So it never sees what came before its first
reading, though the system felt it.
"""

from dataclasses import replace
from typing import Generic, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from rollcast.controllers.actuator import Action, actuate
from rollcast.controllers.controller import Controller, Memory
from rollcast.controllers.levels import (
    Hold,
    first_hold,
    is_followed,
    modulated,
    remainder_after,
    straight_through,
    switched,
)
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.trees import Tree
from rollcast.tasks.levels import Levels
from rollcast.tasks.limits import RateLimits

OFFSET_DECAY = 0.8  # the share of a bumpless start's offset that is left after each step

Reading = Float[Array, "*batch state"]
Preview = Float[Array, "*batch ahead signal"] | None  # the signals now and in the coming steps
Overdue = Bool[Array, "*batch state"] | None  # the readings that should have come, and have not


class Switching(NamedTuple):
    """What an agent carries for its levels and minimum holds."""

    hold: Hold
    demand: Action  # of which the last action was made
    remainder: Action  # the sum of what rounding took from the demands, which later levels make up


class AgentState(NamedTuple):
    """What an agent carries from one step to the next."""

    action: Action  # the one that is applied since the last reading
    window: Window  # the readings and actions up to that reading
    memory: PyTree  # the controller's own
    # What is added to the demand for a bumpless start. Before the first step, it holds where the
    # actuators stand. It is None if the agent is never told that.
    offset: Action | None = None
    switching: Switching | None = None  # if there are levels or holds


class Agent(eqx.Module, Generic[Memory]):
    """A controller with its estimator before it, and the actuator's limits after it."""

    controller: Controller[Memory]
    rate_limits: RateLimits | None = None
    sparse: bool = eqx.field(static=True, default=False)  # whether a reading may be NaN
    levels: Levels | None = None

    def start(
        self, reading: Reading, applied: Action | None = None, signals: Preview = None
    ) -> AgentState:
        """Return the state before the first step, as if the system had rested at `reading`.

        `applied` is where the actuators stand, and NaN where that is not known.
        """
        controller = self.controller
        estimator = controller.estimator
        signals_now = current_signals(signals)
        # A state that has not been read yet is taken to be at the frame's centre.
        filled = jnp.where(jnp.isnan(reading), 0, reading) if self.sparse else reading
        action = controller.resting(filled, signals_now)
        if applied is not None:
            action = jnp.where(jnp.isnan(applied), action, applied)
        action = actuate(action, jax.lax.stop_gradient(controller.bounds))
        window = Window(
            jnp.repeat(filled[..., None, :], controller.lags + 1, axis=-2),
            jnp.repeat(action[..., None, :], controller.lags, axis=-2),
            None if estimator is None else estimator.start(reading, action, signals_now),
        )
        memory = controller.initial_memory(replace(window, signals=signals))
        if self.levels is None:
            return AgentState(action, window, memory, applied)
        is_unknown = True if applied is None else jnp.isnan(applied)
        hold, zeros = first_hold(jnp.where(is_unknown, jnp.nan, action)), jnp.zeros_like(action)
        return AgentState(action, window, memory, applied, Switching(hold, action, zeros))

    def sensed(
        self,
        window: Window,
        action: Action,
        reading: Reading,
        signals: Preview,
        overdue: Overdue = None,
    ) -> Window:
        """Return the window after `action` has led to `reading`, with the estimate updated.

        The reading before stands in for a missing one; or its estimate does, if it is `overdue`.
        """
        estimator = self.controller.estimator
        filled = jnp.where(jnp.isnan(reading), window.state, reading) if self.sparse else reading
        if estimator is None:
            return window.push(action, filled)
        estimate = estimator.updated(window.x, action, reading, current_signals(signals))
        if overdue is not None:
            filled = jnp.where(overdue, estimator.reading(estimate), filled)
        return window.push(action, filled, estimate)

    def step(
        self,
        state: AgentState,
        reading: Reading,
        set_point: SetPoint,
        step: Step,
        signals: Preview = None,
        running: Bool[Array, ""] | None = None,
        overdue: Overdue = None,
    ) -> AgentState:
        """Return the state after a new reading. Its `action` is the one to apply.

        `running` is false on the first step after a `start`, which by default is step 0. That
        step's action is where the actuators stand, if that is known, and no rate limit binds it.
        """
        controller = self.controller
        if running is None:
            running = step > 0
        window = self.sensed(state.window, self._felt(state), reading, signals, overdue)
        unread = jnp.isnan(reading) if self.sparse else None
        seen = replace(window, signals=signals, unread=unread)
        action, memory = controller.act(state.memory, seen, set_point, step)

        offset = state.offset
        if offset is None and self.rate_limits is None and self.levels is None:
            return AgentState(action, window, memory)
        if offset is not None:
            bump = jnp.where(jnp.isnan(offset), 0, state.action - action)
            if self.levels is not None:
                bump = jnp.where(self.levels.is_stepped, 0, bump)  # a level cannot fade in
            offset = jnp.where(running, OFFSET_DECAY * offset, bump)
            action = actuate(action + offset, jax.lax.stop_gradient(controller.bounds))
        if self.rate_limits is not None:
            limited = self.rate_limits(action, state.action, current_signals(signals))
            if self.levels is not None:  # a level is limited once it has been chosen
                limited = jnp.where(self.levels.is_stepped, action, limited)
            action = jnp.where(running, limited, action)
        action, switching = self._rounded(state, action, signals)
        return self.told(AgentState(action, window, memory, offset, switching), action)

    def switched(self, state: AgentState, demand: Action, signals: Preview) -> tuple[Action, Hold]:
        """Return the nearest action that the levels and holds allow after `state`, and its hold."""
        assert self.levels is not None
        assert state.switching is not None
        most = None if self.rate_limits is None else self.rate_limits.at(current_signals(signals))
        hold, bounds = state.switching.hold, self.controller.bounds
        return switched(self.levels, hold, demand, state.action, bounds, most)

    def _rounded(
        self, state: AgentState, demand: Action, signals: Preview
    ) -> tuple[Action, Switching | None]:
        """Return the action that the levels and the holds make of a demand."""
        levels, before = self.levels, state.switching
        if levels is None or before is None:
            return demand, None
        wanted = jnp.where(levels.is_stepped, modulated(levels, demand, before.remainder), demand)
        action, hold = self.switched(state, wanted, signals)
        remainder = remainder_after(levels, before.remainder, demand, action)
        action = jnp.where(levels.is_stepped, straight_through(action, demand), action)
        return action, Switching(hold, demand, remainder)

    def _unrounded(self, state: AgentState, applied: Action) -> Action:
        """Return the last demand where the actuators took the action made of it; else `applied`."""
        if self.levels is None or state.switching is None:
            return applied
        followed = is_followed(self.levels, state.switching.hold, applied, self.controller.bounds)
        return jnp.where(followed, state.switching.demand, applied)

    def _felt(self, state: AgentState) -> Action:
        """Return the last action as the controller and its estimator are to see it.

        A demand between two levels is a duty cycle, and counts as applied. So a controller that
        goes on from its last action works as it was designed to, and the ripple is noise to it.
        One that demands a level is told what really happened.
        """
        if self.levels is None or state.switching is None:
            return state.action
        below, above = self.levels.around(state.switching.demand)
        return jnp.where(below < above, self._unrounded(state, state.action), state.action)

    def told(self, state: AgentState, applied: Action) -> AgentState:
        """Return the state as it would be, had the last action been `applied`."""
        demand = applied
        if self.controller.tracks_the_actuator:
            demand = self._unrounded(state, applied)  # or it would never reach the next level
        if state.offset is not None and self.controller.tracks_the_actuator:
            demand -= state.offset  # or it would sum the offset up, and push the wrong way
        memory = self.controller.with_applied(state.memory, demand)
        return state._replace(action=applied, memory=memory)

    def windows_along(
        self,
        readings: Float[Array, "batch rows state"],
        actions: Float[Array, "batch steps action"],
        signals: Float[Array, "batch rows ahead signal"] | None = None,
    ) -> Window:
        """Return the windows that the controller saw at each row of whole episodes."""

        def advance(
            window: Window, row: tuple[Array, Array, Array | None]
        ) -> tuple[Window, Window]:
            last_action, reading, preview = row
            window = self.sensed(window, last_action, reading, preview)
            return window, replace(window, signals=preview)

        first = self.start(readings[:, 0], None, None if signals is None else signals[:, 0])
        last_actions = jnp.hstack([first.action[:, None], actions])
        rows = swap_batch_and_time((last_actions, readings, signals))
        _, windows = jax.lax.scan(advance, first.window, rows)
        return swap_batch_and_time(windows)


def current_signals(preview: Preview) -> Float[Array, "*batch signal"] | None:
    """Return the first row of a preview of the signals, if there are any."""
    return None if preview is None else preview[..., 0, :]


def swap_batch_and_time(tree: Tree) -> Tree:
    """Swap the first two axes of each array, since a scan wants the time first."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), tree)
