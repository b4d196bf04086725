"""What the bench asks of a controller, and what it finds of one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rollcast.synthesis.failures import Failure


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
        of_the_tests = sum(own.shortfall for own in self.failures)
        shortfall = of_the_tests + math.log(max(self.restlessness, 1))
        return self.stable * (1 + self.is_on_target), -shortfall, self.net_score
