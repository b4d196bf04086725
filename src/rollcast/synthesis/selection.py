"""How `train` and `learn` choose a controller: the best that passes the bench."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rollcast.controllers.controller import Controller
from rollcast.core.errors import RollcastError
from rollcast.core.trees import cast
from rollcast.simulation.mpc import Planner
from rollcast.synthesis.criteria import Judgement
from rollcast.synthesis.designer import Designer
from rollcast.synthesis.designers import DESIGNERS, designers_named
from rollcast.synthesis.failures import OFF_TARGET, Failure
from rollcast.synthesis.problem import Checkpoint, ControlProblem, DesignError, Trained

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Contender:
    """A controller that could be chosen. It goes on the bench when its judgement is first read."""

    problem: ControlProblem
    name: str  # of its designer
    controller: Controller | Planner
    value: float | None = None  # its expected return, where that is what ranks it
    is_trained: bool = False
    is_exempt: bool = False  # from the tests: it is MPC, or it has passed them before

    @cached_property
    def judgement(self) -> Judgement:
        assert isinstance(self.controller, Controller)
        return self.problem.bench.judged(self.controller)

    @property
    def stable(self) -> bool | None:
        """Whether it passes the tests of stability; None if that is not tested."""
        return self.judgement.stable if self.problem.is_tested and not self.is_exempt else None

    @property
    def passes(self) -> bool:
        return self.is_exempt or not self.problem.is_tested or self.problem.passes(self.judgement)

    @property
    def suffices(self) -> bool:
        """Whether it leaves nothing for a last resort to do."""
        if self.is_trained or self.is_exempt:
            return True
        return self.judgement.is_sound and self.judgement.is_on_target


def best_passing(contenders: Sequence[Contender]) -> Contender | None:
    """Return the best contender that passes the tests, or None if none does.

    Those that have an expected return are ranked by it. The best of them that passes then meets
    the others on the bench's merit. Of equals, the first wins.
    """
    finalists = [rival for rival in contenders if rival.value is None and rival.passes]
    for rival in _by_value(contenders):
        if rival.passes:
            finalists.append(rival)
            break
    if len(finalists) > 1:
        return max(finalists, key=lambda finalist: finalist.judgement.merit)
    return finalists[0] if finalists else None


def best_to_try(contenders: Sequence[Contender]) -> Contender:
    """Return the best that passes or, as a trial needs one, that with the most expected return."""
    return best_passing(contenders) or _by_value(contenders)[0]


def _by_value(contenders: Sequence[Contender]) -> list[Contender]:
    values = {rival: rival.value for rival in contenders if rival.value is not None}
    return sorted(values, key=values.__getitem__, reverse=True)


@dataclass(frozen=True, eq=False)
class Selection:
    """The designers that the settings ask for, at work on one problem."""

    problem: ControlProblem
    contenders: list[Contender] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # why a designer had none that passes
    failures: list[Failure] = field(default_factory=list)  # the tests that the first of them failed

    def run(self) -> Iterator[tuple[Contender, Checkpoint | None]]:
        """Yield each contender as it is made, with the checkpoint of the epoch that it ends."""
        for designer in self._designers():
            if designer.is_last_resort and self._is_settled:
                continue
            first = len(self.contenders)
            try:
                yield from self._contenders_of(designer)
            except DesignError as error:
                self._pass_over(designer, str(error))
                continue
            self._review(designer, self.contenders[first:])

    def best_passing(self) -> Contender:
        """Return the contender that `train` saves.

        Raises:
            RollcastError: No contender passes.
        """
        self._refuse_if_empty()
        if (best := best_passing(self.contenders)) is None:
            advice = "".join(dict.fromkeys(f"{own.advice}. " for own in self.failures))
            raise RollcastError(
                f"no controller passes the tests, so none is saved. {' '.join(self.passed_over)} "
                f"{advice}Or lower --robustness, where 0 asks for no test"
            )
        logger.info("The controller is %s.", best.name)
        return best

    def best_to_try(self) -> Contender:
        """Return the contender that `learn` tries next, whether or not it passes.

        Raises:
            RollcastError: No designer gave a controller.
        """
        self._refuse_if_empty()
        best = best_to_try(self.contenders)
        logger.info("The controller to try is %s.", best.name)
        return best

    @property
    def _is_settled(self) -> bool:
        """Whether there is nothing left for a last resort to do."""
        suffices = any(rival.suffices for rival in self.contenders)
        return suffices or self.problem.needs_no_last_resort

    def _designers(self) -> list[Designer]:
        """Return the list filtered by name, with the last resorts last."""
        asked = designers_named(self.problem.settings.controller)
        automatic = (designer for designer in DESIGNERS if designer.is_automatic(self.problem))
        return sorted(asked or automatic, key=lambda designer: designer.is_last_resort)

    def _contenders_of(self, designer: Designer) -> Iterator[tuple[Contender, Checkpoint | None]]:
        problem, name = self.problem, designer.name
        if (reason := designer.obstacle(problem)) is not None:
            raise DesignError(reason)
        for given in designer.design(problem):
            checkpoint = None
            if isinstance(given, Trained):
                contender = Contender(
                    problem, name, given.policy, given.value, True, is_exempt=given.has_passed
                )
                checkpoint = given.checkpoint
            elif isinstance(given, Planner) or designer.plans:
                contender = Contender(problem, name, given, is_exempt=True)
            else:
                controller = cast(given, np.float32)
                value = problem.expected_return(controller)
                contender = Contender(problem, name, controller, value)
            self.contenders.append(contender)
            yield contender, checkpoint

    def _review(self, designer: Designer, own: Sequence[Contender]) -> None:
        """Record it if none of a designer's contenders passes."""
        if (best := best_passing(own)) is not None:
            if not best.suffices:
                logger.info("The controller %s is not both quiet and on target.", designer.name)
            return
        # What would reach the target says more than a controller that is stable by doing little.
        tuned = self.problem.tunings.get(designer)
        nearest = max((rival.judgement for rival in own), key=lambda found: found.merit)
        failures = ((tuned and tuned.on_target) or nearest).failures or (OFF_TARGET,)
        if not self.failures:
            self.failures.extend(failures)
        self._pass_over(designer, "it " + ", and ".join(failure.test for failure in failures))

    def _pass_over(self, designer: Designer, reason: str) -> None:
        self.passed_over.append(f"The controller {designer.name} falls short: {reason}.")
        logger.info(self.passed_over[-1])

    def _refuse_if_empty(self) -> None:
        if not self.contenders:
            raise RollcastError(
                f"there is no controller. {' '.join(self.passed_over)} "
                "Name another controller, such as pid, regulator or recurrent"
            )
