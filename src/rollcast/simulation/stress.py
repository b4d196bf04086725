"""How training and testing are harder than the task: the plant is not quite the model."""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.controllers.margins import DELAY, GAIN, LOAD
from rollcast.core.protocols import Step, Window
from rollcast.core.scaling import Values
from rollcast.systems.banks.actuators import stem_after

KNEE = 0.02  # δ of the pseudo-Huber cost of a move, as a share of the action's range

DelayLine = Float[Array, "batch line action"]  # the actions on their way, oldest first


class Upsets(NamedTuple):
    """The errors between the actuators and the system, with a row for each episode.

    The system feels pivot + gain × (action − pivot) + load, `delay` steps late.
    """

    gain: Float[Values, "batch action"]
    pivot: Float[Values, "batch action"]  # the action that a wrong gain leaves as it is
    delay: Float[Values, "batch action"]  # steps beyond the model's own; it may be negative
    load: Float[Values, "batch action"]
    load_at: Float[Values, "batch 1"]  # the step from which the load acts
    applied: Float[Values, "batch action"]  # as the agent is told at its start; NaN if it is not
    stiction: Float[Values, "batch 2 action"] | None = None  # each valve's band and jump

    def delay_line(self, window: Window, longest: int) -> DelayLine:
        """Return the line at the start of an episode, for delays of up to `longest` steps."""
        known = window.actions[..., : self.gain.shape[1]]
        oldest = known[:, :1] if known.shape[1] else self.pivot[:, None]
        return jnp.hstack([jnp.repeat(oldest, longest + 2, axis=1), known])

    def felt(
        self, line: DelayLine, window: Window, action: Float[Array, "batch action"], step: Step
    ) -> tuple[DelayLine, Window, Float[Array, "batch action"]]:
        """Return the next line; and the window and the action as the system meets them.

        All of the window's actions are shifted by the delay, so a negative one shortens the
        model's own dead time. A fraction of a step is interpolated linearly.
        """
        load = self.load * (step >= self.load_at)
        distorted = self.pivot + self.gain * (action - self.pivot) + load
        if self.stiction is not None:
            distorted = stem_after(line[:, -1], distorted, self.stiction[:, 0], self.stiction[:, 1])
        line = jnp.hstack([line[:, 1:], distorted[:, None]])
        newest = line.shape[1] - 1
        on_time = newest + np.arange(-window.actions.shape[1], 1, dtype=np.int32)[:, None]
        whole_steps = jnp.floor(self.delay)[:, None]
        rows = on_time - whole_steps.astype(int)
        newer = jnp.take_along_axis(line, jnp.minimum(rows, newest), axis=1)
        older = jnp.take_along_axis(line, jnp.minimum(rows - 1, newest), axis=1)
        delayed = newer + (self.delay[:, None] - whole_steps) * (older - newer)
        disturbances = window.actions[..., action.shape[1] :]
        earlier = jnp.concatenate([delayed[:, :-1], disturbances], axis=2)
        return line, replace(window, actions=earlier), delayed[:, -1]


class Script(NamedTuple):
    """What each episode is asked for, before its one change and after it."""

    set_points: Float[Values, "batch 2 ranged"] | None = None
    signal_rows: Int[Values, "batch 2"] | None = None  # the signals' row at step 0
    change_at: Float[Values, "batch 1"] | float = np.inf  # the last step before the change
    pace: Int[Values, "batch 1"] | np.integer | int = 1  # signals' rows in a step; 0 holds them
    noise: Float[Values, "batch 1"] | float = 1.0  # the factor on the system's noise

    def set_point(self, step: Step) -> Float[Array, "batch ranged"] | None:
        """Return each episode's set points at this step, if the task has any."""
        if self.set_points is None:
            return None
        return jnp.where(step > self.change_at, self.set_points[:, 1], self.set_points[:, 0])

    def rows(self, steps: Int[Array, " step"]) -> Int[Array, "batch step"]:
        """Return each episode's rows of the signals at these steps."""
        assert self.signal_rows is not None, "only a task with signals asks for their rows"
        first = jnp.where(steps > self.change_at, self.signal_rows[:, 1:], self.signal_rows[:, :1])
        return first + self.pace * steps


class Stress(eqx.Module):
    """All that a simulator adds to the task. By default, it adds nothing."""

    set_point_changes: float = eqx.field(static=True, default=0.0)  # the share of episodes with one
    # The standard deviation of a steady push on each state. A policy cannot hold against it by some
    # faint effect that only the model has.
    push: Float[Array, " state"] | None = None
    upsets: Upsets | None = None  # with a row for each start
    script: Script | None = None  # with a row for each start, in place of a random one
    longest: int = eqx.field(static=True, default=0)  # of the upsets' delays
    move_costs: Float[Array, " action"] | None = None  # what a move of the whole range costs


def cost_of_moves(
    moves: Float[Array, "batch action"],
    costs: Float[Array, " action"],
    shaping: Float[Array, " batch"],
) -> Float[Array, " batch"]:
    """Return exp(−shaping) Σ cost (√(move² + δ²) − δ), for moves as shares of their ranges.

    The shaping cost is large away from the target, so the moves that are needed there are free.
    """
    settled = jax.lax.stop_gradient(jnp.exp(-shaping))
    return settled * ((jnp.hypot(moves, KNEE) - KNEE) @ costs)


def random_upsets(
    rng: np.random.Generator,
    pivots: Float[Values, "rows action"],
    bounds: Float[np.ndarray, "2 action"],
    delays: Float[np.ndarray, "2 action"],
    horizon: int,
    size: float,
) -> Upsets:
    """Return random errors of gain and delay, and loads, of which a third act from the start.

    `delays` are each action's dead time and apparent delay. At a `size` of 1, the errors reach
    those of `controllers.margins`.
    """
    dead_time, apparent_delay = delays
    gain_error, delay_error = rng.uniform(-size, size, (2, *pivots.shape))
    return Upsets(
        gain=GAIN**gain_error,
        pivot=pivots,
        delay=np.maximum(DELAY * delay_error * apparent_delay, -dead_time),
        load=size * LOAD * np.ptp(bounds, axis=0) * rng.normal(size=pivots.shape),
        load_at=horizon * rng.uniform(-0.5, 1, (len(pivots), 1)),
        applied=np.full(pivots.shape, np.nan),
    )
