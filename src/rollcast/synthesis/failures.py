"""The bench's tests that a controller can fail, in words, each with what would help."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollcast.synthesis.operating_range import OperatingPoint
from rollcast.tasks.binding import BoundTask

SHORTER_STEP = "Log at a shorter step, or with less delay in the loop"


class Failure(NamedTuple):
    shortfall: float  # how far it is from passing, which guides a search; 0 or less is a pass
    test: str  # it follows "it", the controller
    advice: str  # a sentence, without its full stop


OFF_TARGET = Failure(
    1.0,
    "does not reach the target in the model",
    "Check that the actions can hold the targets, and log large steps of each action near them",
)


def of_the_corners(shortfall: float) -> Failure:
    return Failure(shortfall, "does not settle under errors of gain and delay", SHORTER_STEP)


@dataclass(frozen=True, eq=False)
class Wording:
    """Words the failures of the tests by frequency. A `place` is a point and an action."""

    task: BoundTask
    points: Sequence[OperatingPoint]

    def unsettled(self, shortfall: float, point: int) -> Failure:
        return Failure(shortfall, f"does not settle{self._at(point)}", self._log_steps(point))

    def of_gain(self, shortfall: float, place: tuple[int, int], gain: float) -> Failure:
        point, action = place
        name = self.task.layout.action_names[action]
        test = f"has a gain margin under {gain:.3g} on '{name}'{self._at(point)}"
        return Failure(shortfall, test, SHORTER_STEP)

    def of_delay(self, shortfall: float, place: tuple[int, int]) -> Failure:
        point, action = place
        name = self.task.layout.action_names[action]
        test = f"has too small a delay margin on '{name}'{self._at(point)}"
        return Failure(shortfall, test, SHORTER_STEP)

    def of_members(self, shortfall: float, point: int) -> Failure:
        test = f"is unstable, or nearly so, on another model that the logs allow{self._at(point)}"
        return Failure(shortfall, test, self._log_steps(point))

    def of_dissent(self, shortfall: float, point: int) -> Failure:
        test = (
            f"cannot suit the models, which disagree on which way the plant goes{self._at(point)}"
        )
        return Failure(shortfall, test, self._log_steps(point))

    def of_the_error(self, shortfall: float, action: int, period: float) -> Failure:
        name = self.task.layout.action_names[action]
        test = f"may be unstable under the model's error at a period of {period:.0f} steps"
        advice = (
            f"Log a run in which '{name}' is also moved up and down every {period / 2:.0f} steps"
        )
        return Failure(shortfall, test, advice)

    def _log_steps(self, point: int) -> str:
        return f"Log steps of each action{self._at(point)}, each held until the plant has answered"

    def _at(self, point: int) -> str:
        """Return where a point is, unless it is the only one."""
        if len(self.points) == 1:
            return ""
        task, (state, inputs) = self.task, self.points[point].rest
        values = {task.layout.state_names[column]: state[column] for column in task.weights}
        values |= dict(zip(task.signal_names, inputs[task.layout.n_action :], strict=False))
        return " at " + ", ".join(f"{name} = {value:.3g}" for name, value in values.items())
