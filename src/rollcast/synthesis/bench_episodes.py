"""The episodes that the bench runs a controller through.

Every episode runs in its own system, drawn from the posterior. It has three parts of equal length:
from its start to a set point, a step of that set point, and a step of load. Each test is a few
episodes of one batch, so that all the tests share a compilation.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from rollcast.controllers.controller import Controller
from rollcast.controllers.margins import DELAY, GAIN, LOAD
from rollcast.core.expressions import in_place_of
from rollcast.core.padding import padded_size
from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast
from rollcast.data.windows import Windows, evenly
from rollcast.simulation import scenarios
from rollcast.simulation.scenarios import Rollouts
from rollcast.simulation.simulator import Simulator
from rollcast.simulation.stress import Script, Stress, Upsets, random_upsets
from rollcast.synthesis.criteria import CRITERIA
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.goal import Goal, spread_out

EPISODES = 64
VARIED = slice(0, 40)  # random errors of gain and delay, random steps, and a load
CALM = slice(40, 48)  # sensor noise alone
CORNERS = slice(48, EPISODES)  # the largest errors, with no noise


@dataclass(frozen=True, eq=False)
class BenchEpisodes:
    """Every controller meets the same systems, starts, errors and noise here."""

    task: BoundTask
    simulator: Simulator
    starts: Windows
    lags: Float[np.ndarray, "2 action"]  # each action's dead time and apparent delay, in steps
    robustness: float  # the size of the errors; 1 gives those of controllers/margins.py
    seed: int

    @cached_property
    def part(self) -> int:
        """The number of steps in each of an episode's three parts."""
        slowest = self.lags[1].max() + max(self.task.periods, default=0) / 2
        to_settle = CRITERIA.delays_in_a_part * (slowest + 2)
        wanted = max(to_settle, min(self.task.horizon, CRITERIA.horizon_shown))
        return int(np.clip(wanted, CRITERIA.shortest_part, CRITERIA.longest_part))

    @cached_property
    def longest_delay(self) -> int:
        """The added delay, in steps, at which the search for a delay margin ends."""
        return int(max(3, DELAY * self.robustness) * self.lags[1].max()) + 8

    @property
    def has_step(self) -> bool:
        """Whether the second part asks for something else than the first."""
        goal, bands = self.task.goal, self.task.sides("bands")
        return bool(self.task.ranged or any(bands.moving) or (goal and any(goal.moving)))

    def tested(self, controller: Controller) -> Rollouts:
        """Return the varied, calm and corner episodes."""
        return self._run(self._all_tests, controller)

    def swept(
        self,
        controller: Controller,
        gains: Float[np.ndarray, " half"],
        delays: Float[np.ndarray, " half"],
    ) -> Rollouts:
        """Return noiseless episodes, half under each of the `gains` and half under the `delays`."""
        count = len(gains)
        nominal = self._nominal_upsets
        upsets = nominal._replace(
            gain=nominal.gain * np.r_[gains, np.ones(count)][:, None],
            delay=nominal.delay + np.r_[np.zeros(count), delays][:, None],
            load=CRITERIA.usual_errors * nominal.load,
            load_at=np.full((EPISODES, 1), 1.5 * self.part),
        )
        still = self._test_script(stream(self.seed, "sweep"))._replace(
            pace=self._nominal_script.pace
        )
        script = still._replace(
            change_at=np.full((EPISODES, 1), np.inf), noise=np.zeros((EPISODES, 1))
        )
        return self._run(self._stressed(upsets, script), controller)

    def stepped(self, controller: Controller) -> Rollouts:
        """Return episodes with no errors, which all have the same steps of set point and load."""
        return self._run(self._stressed(self._nominal_upsets, self._nominal_script), controller)

    def sticking(self, controller: Controller, stiction: Float[np.ndarray, "2 action"]) -> Rollouts:
        """Return episodes at one set point, with no noise, under valves with this band and jump."""
        upsets = self._nominal_upsets._replace(
            load=np.zeros_like(self._nominal_upsets.load),
            stiction=np.broadcast_to(stiction, (EPISODES, *stiction.shape)),
        )
        zeros = np.zeros((EPISODES, 1))
        script = self._nominal_script._replace(change_at=zeros, noise=zeros)
        return self._run(self._stressed(upsets, script), controller)

    @cached_property
    def _nominal_upsets(self) -> Upsets:
        shape = EPISODES, self.task.layout.n_action
        return Upsets(
            gain=np.ones(shape),
            pivot=scenarios.pivots_at(self.task, self._starts),
            delay=np.zeros(shape),
            load=np.broadcast_to(-LOAD * np.ptp(self.task.bounds, axis=0), shape),
            load_at=np.full((EPISODES, 1), 2.0 * self.part),
            applied=scenarios.last_actions(self.task, self._starts),
        )

    @cached_property
    def _nominal_script(self) -> Script:
        """Set points step from a quarter of their range to three quarters. Signals stand still."""
        set_points = signal_rows = None
        if (goal := self._ranged_goal) is not None:
            shares = np.broadcast_to([[0.25], [0.75]], (EPISODES, 2, len(goal.ranged)))
            set_points = goal.set_points(shares)
        if self.task.signals is not None:
            signal_rows = np.tile(self._step_of_signals(self.task.signals.table), (EPISODES, 1))
        return Script(
            set_points=set_points,
            signal_rows=signal_rows,
            change_at=np.full((EPISODES, 1), float(self.part)),
            pace=np.zeros((EPISODES, 1), np.int32),
            noise=np.ones((EPISODES, 1)),
        )

    @cached_property
    def _all_tests(self) -> Simulator:
        rng = stream(self.seed, "bench")
        upsets = self._test_upsets(rng)
        return self._stressed(upsets, self._test_script(rng))

    def _test_upsets(self, rng: np.random.Generator) -> Upsets:
        nominal, size = self._nominal_upsets, self.robustness
        usual_size = CRITERIA.usual_errors * size
        random = random_upsets(rng, nominal.pivot, self.task.bounds, self.lags, 0, usual_size)
        is_varied, is_corner = _rows_in(VARIED), _rows_in(CORNERS)
        # The corners, in turn: a high gain that is late, on time and early; a low one that is late.
        gain_signs = np.resize([1, 1, 1, -1], (EPISODES, 1))
        delay_signs = np.resize([1, 0, -1, 1], (EPISODES, 1))
        dead_times, apparent_delays = self.lags
        corner_delays = np.maximum(DELAY * delay_signs * size * apparent_delays, -dead_times)
        loads = CRITERIA.usual_errors * -nominal.load * rng.choice([-1, 1], nominal.load.shape)
        is_told = np.arange(EPISODES)[:, None] % 2 == 1
        return Upsets(
            gain=np.where(is_varied, random.gain, GAIN ** (gain_signs * size * is_corner)),
            pivot=nominal.pivot,
            delay=np.where(is_varied, random.delay, corner_delays * is_corner),
            load=loads * (is_varied | is_corner),
            load_at=np.where(is_varied, 2, 1.5) * self.part,  # a corner needs time to settle
            applied=np.where(is_told, nominal.applied, np.nan),
        )

    def _test_script(self, rng: np.random.Generator) -> Script:
        set_points = signal_rows = None
        if (goal := self._ranged_goal) is not None:
            shares = np.stack([spread_out(EPISODES, len(goal.ranged))] * 2, axis=1)
            shares[VARIED, 1] = rng.uniform(size=shares[VARIED, 1].shape)
            set_points = goal.set_points(shares)
        if self.task.signals is not None:
            room = max(len(self.task.signals.table) - 3 * self.part, 1)
            signal_rows = np.tile(self._first_rows(rng, room)[:, None], 2)
        return self._nominal_script._replace(
            set_points=set_points,
            signal_rows=signal_rows,
            pace=_rows_in(VARIED).astype(np.int32),
            noise=1.0 - _rows_in(CORNERS),
        )

    def _first_rows(
        self, rng: np.random.Generator, room: int, tries: int = 64
    ) -> Int[np.ndarray, " batch"]:
        """Return a random row of the signals for each episode to begin at.

        A reference that is followed begins where the plant is, so of some `tries` the nearest wins.
        """
        task, goal = self.task, self.task.goal
        assert task.signals is not None
        if goal is None or not any(goal.moving):
            return rng.integers(room, size=EPISODES, dtype=np.int32)
        rows = rng.integers(room, size=(EPISODES, tries), dtype=np.int32)
        states = self._starts.states[:, -1:]
        targets = np.asarray(in_place_of(states, goal.moving, task.signals.table[rows]))
        distances = np.nansum(np.abs(targets - states) / task.frame.scale, axis=2)
        return rows[np.arange(EPISODES), distances.argmin(axis=1)]

    def _step_of_signals(self, table: Float[np.ndarray, "rows signal"]) -> Int[np.ndarray, " 2"]:
        """Return the rows at which a moving target or band is rather low, and rather high."""
        goal, bands = self.task.goal, self.task.sides("bands")
        expressions = *(goal.moving if goal else ()), *bands.moving
        asked = [expression(table) for expression in expressions if expression]
        order = np.argsort(asked[0] if asked else table[:, 0], kind="stable")
        ranks = [len(order) // 8, -1 - len(order) // 8] if asked else [len(order) // 2] * 2
        return order[ranks].astype(np.int32)

    @property
    def _ranged_goal(self) -> Goal | None:
        """The scaled goal, if it takes set points. It is on the host, where nothing compiles."""
        return jax.device_get(self.simulator.objective.goal) if self.task.ranged else None

    @cached_property
    def _starts(self) -> Windows:
        order = stream(self.seed, "bench starts").permutation(EPISODES)
        return evenly(self.starts, EPISODES)[order]

    @cached_property
    def _padded(self) -> Simulator:
        """Its horizon is one of a few sizes, so that a new model's lag seldom compiles anything."""
        shortest = 3 * CRITERIA.shortest_part
        sizes = (padded_size(3 * self.part, first) for first in (shortest, 3 * shortest // 2))
        starts = scenarios.estimates(self.task, self.simulator.model, self._starts)
        return replace(self.simulator, starts=starts, horizon=min(sizes), freezes=False, cost=None)

    def _stressed(self, upsets: Upsets, script: Script) -> Simulator:
        upsets, script = cast((upsets, script), np.float32)
        longest = padded_size(self.longest_delay, smallest=16)
        return replace(self._padded, stress=Stress(upsets=upsets, script=script, longest=longest))

    def _run(self, simulator: Simulator, controller: Controller) -> Rollouts:
        key = key_from(stream(self.seed, "bench systems"))
        runs = scenarios.rollouts_of(self.task, simulator, controller, key=key)
        padding = simulator.horizon - 3 * self.part
        shortened = {
            name: values[:, : values.shape[1] - padding]
            for name, values in vars(runs).items()
            if values is not None
        }
        return replace(runs, **shortened)


def _rows_in(episodes: slice) -> Bool[np.ndarray, "batch 1"]:
    inside = np.zeros((EPISODES, 1), bool)
    inside[episodes] = True
    return inside
