"""PID loops in the standard form, u = Kp (e + ∫e dt / Ti − Td dy/dt), paired by relative gain."""

from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rollcast.controllers.actuator import actuate
from rollcast.controllers.controller import Controller
from rollcast.controllers.gain_schedule import GainSchedule
from rollcast.controllers.loop import GainRow, Loop
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.scaling import Values
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.estimation.estimator import Rest
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.goal import Goal
from rollcast.tasks.limits import Limits

FILTER = 5  # the derivative's filter has the time constant Td over this


class Terms(NamedTuple):
    """A PID's memory: its I and D terms and its last output, each in the action's own unit."""

    integral: Float[Array, "*batch action"]
    derivative: Float[Array, "*batch action"]
    action: Float[Array, "*batch action"]


@storable("pid")
class Pid(Controller[Terms]):
    """One loop for each action, by backward differences, with time in steps and Tf = Td / 5:

        I ← I + Kp e / Ti
        D ← (Tf D − Kp Td (y − previous y)) / (Tf + 1)
        u = Kp e + I + D

    An action that is in no loop has no gain, and stays where it started. In a loop with a
    schedule, y and the target are characterised first, and the gains are this step's. I is in the
    action's unit, so a change of gains moves nothing while the loop is at rest.
    """

    aim: Goal | None
    bands: Limits | None  # a state with no target is held in the middle of its band
    middles: Float[Values, "side state"] | None
    paired: tuple[int, ...] = eqx.field(static=True)  # each action's state
    gains: Float[Values, "3 action"]  # Kp for scaled states; Ti and Td in steps
    rest: Rest
    schedules: tuple[GainSchedule | None, ...] = ()  # each action's, if any has one

    @property
    def lags(self) -> int:
        return 1

    @property
    def goal(self) -> Goal | None:
        return self.aim

    def resting(
        self, reading: Float[Array, "*batch state"], signals: Float[Array, "*batch signal"] | None
    ) -> Float[Array, "*batch action"]:
        return self.rest(reading, signals)

    def initial_memory(self, window: Window) -> Terms:
        action = window.actions[..., -1, :]
        return Terms(action, jnp.zeros_like(action), action)

    def act(
        self, memory: Terms, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "*batch action"], Terms]:
        (Kp, Ti, Td), y = self._gains_now(window), self._as_seen(window.state)
        proportional = Kp * (self._as_seen(self._targets(window, set_point, step)) - y)
        change = Kp * (y - self._as_seen(window.states[..., 0, :]))
        derivative = Td * (memory.derivative - FILTER * change) / (Td + FILTER)
        integral = memory.integral + proportional / Ti
        demand = proportional + integral + derivative
        action = actuate(demand, self.bounds)
        winds_up = (demand - action) * proportional > 0
        return action, Terms(jnp.where(winds_up, memory.integral, integral), derivative, action)

    def _gains_now(self, window: Window) -> Float[Values, "3 ... action"]:
        if not self.schedules:
            return self.gains
        fixed = jnp.ones((*window.state.shape[:-1], 3), window.state.dtype)
        factors = [
            schedule.factors_at(window, state) if schedule else fixed
            for schedule, state in zip(self.schedules, self.paired, strict=True)
        ]
        return jnp.moveaxis(self.gains * jnp.stack(jnp.broadcast_arrays(*factors), -1), -2, 0)

    def _as_seen(self, states: Float[Array, "*batch state"]) -> Float[Array, "*batch action"]:
        """Return each loop's state, through its characteriser."""
        if not self.schedules:
            return states[..., np.array(self.paired)]
        seen = [
            schedule.characterised(states[..., state]) if schedule else states[..., state]
            for schedule, state in zip(self.schedules, self.paired, strict=True)
        ]
        return jnp.stack(seen, axis=-1)

    def _targets(
        self, window: Window, set_point: SetPoint, step: Step
    ) -> Float[Array, "... state"]:
        targets = jnp.zeros_like(window.states[..., -1:, :])
        if self.aim is not None:
            targets = self.aim.ahead(window, set_point, step, [0])
        if self.bands is not None and self.middles is not None:
            targets += self.bands.at(window.signals_at(np.zeros(1, int))) @ self.middles
        return targets[..., 0, :]

    def with_applied(self, memory: Terms, action: Float[Array, "*batch action"]) -> Terms:
        """The integral tracks the actuator, so that it takes over from manual with no bump."""
        return Terms(memory.integral + action - memory.action, memory.derivative, action)

    @property
    def tracks_the_actuator(self) -> bool:
        return True

    @property
    def allows_for_gaps(self) -> bool:
        return True

    def under_gaps(self, bridged: Float[Array, " state"], usable: Bool[Array, " state"]) -> "Pid":
        """An old error has been acted on already, so the action is then the integral alone. After
        a gap, the integral's step will act for as long again, and the change is not one step's."""
        (Kp, Ti, Td), paired = self.gains, np.array(self.paired)
        steps = 1 + bridged[paired]
        return replace(self, gains=jnp.stack([Kp * usable[paired], Ti * steps, Td / steps]))

    @property
    def kept_bands(self) -> Limits | None:
        return self.bands

    def with_gains(
        self,
        task: BoundTask,
        gains: Float[np.ndarray, "3 action"],
        step_time: float,
        shortest_td: float = 0.25,
    ) -> "Pid":
        """Return it with these gains, as `loops` prints them. A Td under `shortest_td` is 0.

        Those of a loop with a schedule are its middle row's, and the other rows keep in proportion.
        """
        Kp, Ti, Td = gains
        gains = np.array([Kp, Ti, np.where(Td >= shortest_td, Td, 0)])
        units = self._units(task, step_time)
        shown = _rounded(gains * units)
        schedules = tuple(
            schedule and _with_round_rows(schedule, middle)
            for schedule, middle in zip(self.schedules, shown.T, strict=False)
        )
        gains, schedules = cast((shown / units, schedules), np.float32)
        return replace(self, gains=gains, schedules=schedules)

    def loops(self, task: BoundTask, step_time: float) -> list[Loop]:
        """Return each loop's gains, and its schedule, in the logs' units."""
        gains = _rounded(np.asarray(self.gains, float) * self._units(task, step_time))
        names, loops = task.layout.state_names, []
        for action, state, schedule, (kp, ti, td) in zip_longest(
            task.layout.action_names, self.paired, self.schedules, gains.T
        ):
            loop = Loop(action=action, state=names[state], kp=kp, ti=ti, td=td)
            loops.append(loop if schedule is None else _with_schedule(loop, schedule, task, state))
        return [loop for loop in loops if loop.kp]

    def _units(self, task: BoundTask, step_time: float) -> Float[np.ndarray, "3 action"]:
        times = np.full(len(self.paired), step_time)
        return np.stack([1 / np.array(task.frame.of(self.paired).scale), times, times])


def _with_round_rows(schedule: GainSchedule, middle: Float[np.ndarray, " 3"]) -> GainSchedule:
    """Return it with factors that make round gains of the `middle` row's."""
    rows = _rounded(middle * np.asarray(schedule.factors, float))
    return replace(schedule, factors=rows / np.where(middle, middle, 1))


def _with_schedule(loop: Loop, schedule: GainSchedule, task: BoundTask, state: int) -> Loop:
    """Return the loop with its characteriser and its table."""
    frame, points = task.frame.of([state]), np.asarray(schedule.points)
    if schedule.signal is None:
        name, points = loop.state, _rounded(frame.shown(points), 12)
    else:  # the shortest decimals that float32 holds as these
        name, points = task.signal_names[schedule.signal], points.astype(str).astype(float)
    rows = _rounded(np.asarray(schedule.factors, float) * [loop.kp, loop.ti, loop.td])
    table = [GainRow(at=at, kp=kp, ti=ti, td=td) for at, kp, ti, td in np.c_[points, rows]]
    pairs = []
    if schedule.characteriser is not None:
        pairs = list(zip(*_rounded(frame.shown(schedule.characteriser), 12).tolist(), strict=True))
    return loop.model_copy(update={"scheduled_on": name, "table": table, "characteriser": pairs})


def _rounded(gains: Float[np.ndarray, "*shape"], digits: int = 3) -> Float[np.ndarray, "*shape"]:
    """Return the gains to so many significant digits, which is what an engineer would type in."""
    return np.vectorize(lambda gain: float(f"{gain:.{digits}g}"))(gains)
