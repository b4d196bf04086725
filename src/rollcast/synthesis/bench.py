"""The tests that an engineer would run before switching a controller on, run in the model.

The simulated ones are judged here. Those by frequency, on the other models that the logs allow, are
in robustness.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

from rollcast.controllers.controller import Controller
from rollcast.simulation import scenarios
from rollcast.simulation.scenarios import Rollouts
from rollcast.synthesis.bench_episodes import CALM, CORNERS, EPISODES, VARIED, BenchEpisodes
from rollcast.synthesis.criteria import CRITERIA, Judgement
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.failures import of_the_corners
from rollcast.synthesis.robustness import HOPELESS, Evidence, Robustness


@dataclass(frozen=True, eq=False)
class Bench(BenchEpisodes):
    """Judges a controller by its episodes, and by its loop's frequency response."""

    model: DesignModel | None = None
    evidence: Evidence | None = None
    yardsticks: Sequence[Controller] = ()  # the first that settles sets the usual travel

    @cached_property
    def by_frequency(self) -> Robustness | None:
        """None for a loop that switches, sticks, keeps only a band or has a slow sensor."""
        task = self.task
        is_smooth = task.goal and not (any(task.levels) or max(task.min_hold) > 1 or task.periods)
        if self.model is None or self.model.in_motion or self.evidence is None or not is_smooth:
            return None
        tests = Robustness(self.model, self.evidence, self.part, self.robustness)
        return tests if tests.points else None

    def judged(self, controller: Controller) -> Judgement:
        """Run the controller through the varied, calm and corner episodes, and judge it."""
        runs = self.tested(controller)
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
        settles = self._settles(self.swept(controller, gains, delays))
        # Each is in a system of its own, and an odd one may ring whatever controls it.
        settles = ndimage.median_filter(settles.reshape(2, count), (1, 3), mode="mirror")
        before_failing = np.cumprod(settles, axis=1).sum(axis=1)
        last_gain, last_delay = np.maximum(before_failing - 1, 0)
        return float(gains[last_gain]), float(delays[last_delay])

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
            runs = self.tested(yardstick)
            if not self._unsettled(runs):
                return CRITERIA.most_travel * float(self._travels(runs).sum()) or np.inf
        return np.inf

    @property
    def _switches(self) -> Bool[np.ndarray, " action"]:
        """Which actions have levels. They never settle, and the plant ripples under them."""
        return np.array([bool(levels) for levels in self.task.levels])

    @property
    def _ranges(self) -> Float[np.ndarray, " action"]:
        ranges = np.ptp(self.task.bounds, axis=0)
        return np.where(ranges > 0, ranges, 1)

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


def swing(values: Float[np.ndarray, "batch rows column"]) -> Float[np.ndarray, "batch column"]:
    """Return the largest change that is undone again."""
    fall = (np.maximum.accumulate(values, axis=1) - values).max(axis=1)
    rise = (values - np.minimum.accumulate(values, axis=1)).max(axis=1)
    return np.minimum(fall, rise)
