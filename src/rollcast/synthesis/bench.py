"""The tests that an engineer would run before switching a controller on, run in the model.

Every episode runs in its own system, drawn from the posterior. It has three parts of equal length:
from its start to a set point, a step of that set point, and a step of load. Each test is a few
episodes of one batch, so that all the tests share a compilation. The tests by frequency, on the
other models that the logs allow, are in robustness.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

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
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.failures import Failure, of_the_corners
from rollcast.synthesis.robustness import HOPELESS, Evidence, Robustness
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.goal import Goal, spread_out

EPISODES = 64
VARIED = slice(0, 40)  # random errors of gain and delay, random steps, and a load
CALM = slice(40, 48)  # sensor noise alone
CORNERS = slice(48, EPISODES)  # the largest errors, with no noise


@dataclass(frozen=True)
class Criteria:
    """How long the tests are, and what counts as good. Actions are measured in their ranges."""

    delays_in_a_part: int = 12
    shortest_part: int = 40  # steps
    horizon_shown: int = 120  # a part is as long as the task's horizon, up to this many steps
    longest_part: int = 1000
    usual_errors: float = 0.5  # a controller is scored under this share of the largest errors
    largest_gain: float = 8.0  # the search for a gain margin ends at this factor
    least_swing: float = 0.02  # a smaller oscillation of an action does not count
    decay: float = 0.6  # an oscillation dies out if it falls to this share in half a part
    slow_decay: float = 0.9  # or to this share, if the targets are held meanwhile
    runaway: float = 1.2  # a state runs away if its speed grows by this factor in half a part
    crossing_cost: float = 5.0  # a step past a limit costs as much as this many lost steps
    error_slope: float = 0.5  # what an error of 1/√weight costs where the reward is flat
    wear: float = 0.12  # twice the travel of the actions costs 2^wear times the score
    usual_peak: float = 2.5  # of the sensitivity, on the worst model
    fragility: float = 0.5  # twice that peak costs 2^fragility times the score
    noise_amplification: float = 0.015  # the largest mean move of a quiet action, once settled
    most_travel: float = 1.5  # of quiet actions, as a multiple of that under a PI set by rule
    off_target: float = 0.5  # the steady error, in units of 1/√weight, that misses a target
    most_missed: float = 0.25  # the target may be out of reach in this share of calm episodes


CRITERIA = Criteria()


class Judgement(NamedTuple):
    """What the bench found of one controller."""

    score: float  # a step's mean reward under the usual errors, with a slope far from the target
    net_score: float  # the score less the wear of the actuators, and the price of fragility
    moves: Float[np.ndarray, " action"]  # noise amplification: each mean move, once settled
    travel: Float[np.ndarray, " action"]  # all its moves through the steps, in its ranges
    failures: tuple[Failure, ...]  # of the tests of stability, the worst first
    restlessness: float  # the moves or travel of actions with no rate cost, over what is allowed
    missed: float  # the share of calm episodes that end early, or off their target

    @property
    def stable(self) -> bool:
        return not self.failures

    @property
    def quiet(self) -> bool:
        return self.restlessness < 1

    @property
    def is_sound(self) -> bool:
        return self.stable and self.quiet

    @property
    def is_on_target(self) -> bool:
        return self.missed <= CRITERIA.most_missed

    @property
    def merit(self) -> tuple[int, float, float]:
        """What controllers are ranked by: stable, on target, near to sound, and then by score."""
        shortfall = sum(own.shortfall for own in self.failures) + math.log(
            max(self.restlessness, 1)
        )
        return self.stable * (1 + self.is_on_target), -shortfall, self.net_score


@dataclass(frozen=True, eq=False)
class Bench:
    """Every controller meets the same systems, starts, errors and noise here."""

    task: BoundTask
    simulator: Simulator
    starts: Windows
    lags: Float[np.ndarray, "2 action"]  # each action's dead time and apparent delay, in steps
    robustness: float  # the size of the errors; 1 gives those of controllers/margins.py
    seed: int
    model: DesignModel | None = None
    evidence: Evidence | None = None
    yardsticks: Sequence[Controller] = ()  # the first that settles sets the usual travel

    @cached_property
    def by_frequency(self) -> Robustness | None:
        """None where a loop has no linearisation: it switches, keeps a band, or reads slowly."""
        task = self.task
        is_smooth = task.goal and not (any(task.levels) or max(task.min_hold) > 1 or task.periods)
        if self.model is None or self.evidence is None or not is_smooth:
            return None
        tests = Robustness(self.model, self.evidence, self.part, self.robustness)
        return tests if tests.points else None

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

    def judged(self, controller: Controller) -> Judgement:
        """Run the controller through the varied, calm and corner episodes, and judge it."""
        runs = self._run(self._all_tests, controller)
        errors = self._weighted_errors(runs)
        moves, travels = self._moves(runs), self._travels(runs)
        score = np.mean(self._scores(runs, errors)[self._scored])
        # A rate cost is the task's own price for a move, so the bench adds none to it.
        is_free = np.equal(self.task.of_actions("rate_costs"), 0)
        travel = np.mean(is_free * travels)
        # Where actions are bought, most of the score is beyond any controller, and travel pays.
        wear = 0 if self.task.written.is_economic else (1 + travel) ** CRITERIA.wear - 1
        settled_moves = moves[CALM, -self.part :].mean(axis=(0, 1))
        late = errors[CALM, -self.part // 2 :]
        by_chance = 2 * np.diff(late, axis=1).std(axis=1) / np.sqrt(late.shape[1])  # of the noise
        steady_errors = np.maximum(np.abs(late.mean(axis=1)) - by_chance, 0)
        is_off = np.linalg.norm(steady_errors, axis=1) > CRITERIA.off_target
        failures = [of_the_corners(self._unsettled(runs))]
        if self.by_frequency is not None and self.robustness:
            analysis = self.by_frequency.analysed(controller)
            failures += analysis.failures
            excess = np.clip(analysis.margins.peak.max() / CRITERIA.usual_peak, 1, HOPELESS)
            wear = (1 + wear) * excess ** (CRITERIA.fragility * self.robustness) - 1
        is_spared = is_free & ~self._switches
        restlessness = max(
            np.max(is_spared * settled_moves) / CRITERIA.noise_amplification,
            np.sum(is_spared * travels) / self._most_travel,
        )
        return Judgement(
            score=float(np.nan_to_num(score, nan=-np.inf)),
            net_score=float(np.nan_to_num(score - abs(score) * wear, nan=-np.inf)),
            moves=settled_moves,
            travel=travels,
            failures=tuple(sorted((own for own in failures if own.shortfall > 0), reverse=True)),
            restlessness=float(np.nan_to_num(restlessness, nan=np.inf)),
            missed=float(np.mean(is_off | ~runs.alive[CALM, -1])),
        )

    def margins(self, controller: Controller) -> tuple[float, float]:
        """Return the largest factor on the gain, and the most added delay, with which it settles.

        Half of the episodes sweep the gain, and the other half the delay.
        """
        count = EPISODES // 2
        gains = np.geomspace(1, CRITERIA.largest_gain, count)
        delays = self.longest_delay * np.linspace(0, 1, count) ** 1.5  # finer where they are short
        nominal = self._nominal_upsets
        upsets = nominal._replace(
            gain=nominal.gain * np.r_[gains, np.ones(count)][:, None],
            delay=nominal.delay + np.r_[np.zeros(count), delays][:, None],
            load=CRITERIA.usual_errors * nominal.load,
            load_at=np.full((EPISODES, 1), 1.5 * self.part),
        )
        script = self._nominal_script._replace(noise=np.zeros((EPISODES, 1)))
        settles = self._settles(self._run(self._stressed(upsets, script), controller))
        before_failing = np.cumprod(settles.reshape(2, count), axis=1).sum(axis=1)
        last_gain, last_delay = np.maximum(before_failing - 1, 0)
        return float(gains[last_gain]), float(delays[last_delay])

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

    @property
    def _scored(self) -> tuple[slice, slice]:
        """A start comes once and from anywhere, and would outweigh the steps, which come daily."""
        return VARIED, slice(self.part if self.has_step else 0, None)

    def _moves(self, runs: Rollouts) -> Float[np.ndarray, "batch move action"]:
        """The first is from where the actuators stood, since a PI's first kick is travel too."""
        before = np.asarray(self._nominal_upsets.pivot)[:, None]
        return np.abs(np.diff(runs.actions, axis=1, prepend=before)) / self._ranges

    def _travels(self, runs: Rollouts) -> Float[np.ndarray, " action"]:
        return self._moves(runs)[self._scored].sum(axis=1).mean(axis=0)

    @cached_property
    def _most_travel(self) -> float:
        for yardstick in self.yardsticks if self.robustness else ():
            runs = self._run(self._all_tests, yardstick)
            if not self._unsettled(runs):
                return CRITERIA.most_travel * float(self._travels(runs).sum()) or np.inf
        return np.inf

    @property
    def _switches(self) -> Bool[np.ndarray, " action"]:
        """Which actions have levels. They never settle, and the plant ripples under them."""
        return np.array([bool(levels) for levels in self.task.levels])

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

    @property
    def _ranges(self) -> Float[np.ndarray, " action"]:
        ranges = np.ptp(self.task.bounds, axis=0)
        return np.where(ranges > 0, ranges, 1)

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

    def _weighted_errors(self, runs: Rollouts) -> Float[np.ndarray, "batch rows aimed"]:
        """Return the errors from the targets, in units of 1/√weight."""
        weights = self.task.weights
        return runs.errors(self.task)[..., list(weights)] * np.sqrt(list(weights.values()))

    def _scores(
        self, runs: Rollouts, errors: Float[np.ndarray, "batch rows aimed"]
    ) -> Float[np.ndarray, "batch horizon"]:
        """Return each step's reward, less a cost in proportion to its error."""
        # A limit costs only while it is crossed, or a few hopeless starts would decide it all.
        is_outside = np.min(runs.margins, axis=2, initial=0) < 0
        stake = abs(float(self.simulator.objective.terminal_reward)) + np.abs(runs.earned)
        charged = runs.earned - CRITERIA.crossing_cost * is_outside * stake
        rewards = np.where(is_outside.any(axis=1, keepdims=True), charged, runs.rewards)
        # Where the task trades errors against other costs, its own reward prices the small ones.
        written = self.task.written
        trades = written.is_economic or written.rate_costs or written.action_costs
        distance = np.linalg.norm(errors[:, 1:], axis=2)
        return rewards - CRITERIA.error_slope * np.maximum(distance - (1 if trades else 0), 0)

    def _unsettled(self, runs: Rollouts) -> float:
        """Return how far the corners are from settling, or 0 if they do.

        Each of the four has four systems, and an odd one may ring whatever controls it.
        """
        swings = swing(runs.actions[CORNERS, -self.part // 2 :] / self._ranges).max(axis=1)
        sizes = ~self._settles(runs)[CORNERS] * (
            CRITERIA.least_swing + np.nan_to_num(swings, nan=1)
        )
        return float(np.sort(sizes.reshape(-1, 4), axis=0)[:-1].sum())

    def _settles(self, runs: Rollouts) -> Bool[np.ndarray, " batch"]:
        """Return whether each episode, in its last part, neither keeps swinging nor runs away."""
        half = self.part // 2
        actions = ~self._switches * runs.actions / self._ranges
        earlier, later = swing(actions[:, -2 * half : -half]), swing(actions[:, -half:])
        earlier, later = earlier.max(axis=1), later.max(axis=1)
        dies_out = (later < CRITERIA.least_swing) | (later < CRITERIA.decay * earlier)
        # To hold a motor still, its torque must ring with the load for as long as that rings.
        ripple = swing(self._weighted_errors(runs)[:, -half:]).max(axis=1, initial=0)
        is_held = bool(self.task.weights) & (ripple < CRITERIA.off_target)
        dies_out |= is_held & (later < CRITERIA.slow_decay * earlier)
        # The distance from the middle of the logs, in their standard deviations.
        watched = self.task.frame.scaled(runs.states)[..., list(self.task.watched)]
        distance = np.abs(watched).max(axis=2)
        first_rise, second_rise = np.diff(distance[:, [-2 * half, -half, -1]], axis=1).T
        gathers_speed = (second_rise > 1) & (second_rise > CRITERIA.runaway * first_rise)
        is_capped = distance[:, -1] > scenarios.CAP_RANGES
        return dies_out & ~(gathers_speed | is_capped)


def _rows_in(episodes: slice) -> Bool[np.ndarray, "batch 1"]:
    inside = np.zeros((EPISODES, 1), bool)
    inside[episodes] = True
    return inside


def swing(values: Float[np.ndarray, "batch rows column"]) -> Float[np.ndarray, "batch column"]:
    """Return the largest change that is undone again."""
    fall = (np.maximum.accumulate(values, axis=1) - values).max(axis=1)
    rise = (values - np.minimum.accumulate(values, axis=1)).max(axis=1)
    return np.minimum(fall, rise)
