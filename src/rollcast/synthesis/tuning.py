"""The search on the bench for the best of a family of controllers."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from jaxtyping import Float
from threadpoolctl import ThreadpoolController

from rollcast.controllers.controller import Controller
from rollcast.core.devices import in_threads
from rollcast.core.trees import cast
from rollcast.synthesis.bench import Bench
from rollcast.synthesis.criteria import Judgement

logger = logging.getLogger(__name__)

Member = TypeVar("Member", bound=Controller)
Knobs = Float[np.ndarray, " knob"]


@dataclass(frozen=True)
class Family(Generic[Member]):
    """Controllers of one kind that differ in a few positive numbers, their tuning knobs.

    Attributes:
        make: Returns the controller for some knobs. Its fields may be NumPy arrays, but their
            shapes and its static fields should not follow the knobs, or each one compiles. It is
            called from several threads. It raises `numpy.linalg.LinAlgError` where there is none.
        starts: Some values of the knobs. The search begins at the best of them.
        step: The search's first step in the logarithm of each knob.
        halvings: The search ends when it has halved its step this many times.
        limits: The lowest and the highest of each knob, if there are any.
    """

    make: Callable[[Knobs], Member]
    starts: Sequence[Sequence[float | int]]
    step: float = 0.7
    halvings: int = 3
    limits: Sequence[tuple[float, float]] | None = None


@dataclass(frozen=True)
class Tuned(Generic[Member]):
    """A member of a family, with its knobs and what the bench found."""

    controller: Member
    knobs: Knobs
    judgement: Judgement
    on_target: Judgement | None = None  # of the best member that was tried and is on target


def tune(
    family: Family[Member], bench: Bench, rounds: int = 12, progress: float = 3e-3
) -> Tuned[Member]:
    """Return the member with the highest merit that a compass search finds.

    Each round tries a step up and a step down in the logarithm of each knob in turn. The step is
    halved after a round that gains less than the share `progress` of the score (Kolda, Lewis and
    Torczon, Optimization by direct search, 2003).

    Raises:
        numpy.linalg.LinAlgError: The family has no controller at any of its starts.
    """
    search = _Search(family, bench)
    starts = np.log(family.starts)
    search.try_out(starts[:1])  # alone, or each thread would compile the same program
    search.try_out(starts)
    if search.best.judgement.missed == 1 and not search.best.judgement.is_sound:
        return search.best  # no small change will mend that
    step, halvings = family.step, 0
    for _ in range(rounds):
        *nearness, score = search.best.judgement.merit
        for move in step * np.eye(starts.shape[1]):
            here = np.log(search.best.knobs)
            search.try_out([here + move, here - move])
        if not search.best.judgement.merit > (*nearness, score + progress * abs(score)):
            step /= 2
            halvings += 1
        if halvings == family.halvings:
            break
    return search.best


class _Search(Generic[Member]):
    """The members that have been tried, by the logarithms of their knobs."""

    def __init__(self, family: Family[Member], bench: Bench) -> None:
        self._family, self._bench = family, bench
        self._tried: set[tuple[float, ...]] = set()
        self._best: Tuned[Member] | None = None
        self._failure = ""
        self._on_target: list[Judgement] = []
        self._blas = ThreadpoolController().select(user_api="blas")

    @property
    def best(self) -> Tuned[Member]:
        """The one with the highest merit; of equals, the first."""
        if self._best is None:
            raise np.linalg.LinAlgError(self._failure)
        on_target = max(self._on_target, key=lambda found: found.merit, default=None)
        return replace(self._best, on_target=on_target)

    def try_out(self, log_knobs: Iterable[Knobs]) -> None:
        """Judge those that are new, side by side."""
        limits = self._family.limits
        ends = (-np.inf, np.inf) if limits is None else np.log(limits).T
        points = [tuple(np.round(np.clip(point, *ends), 6).tolist()) for point in log_knobs]
        new = [point for point in points if point not in self._tried]
        self._tried.update(new)
        with self._blas.limit(limits=1):  # on such small matrices its threads only wait
            found = in_threads(self._judged, np.exp(new))
        for tuned in filter(None, found):
            if tuned.judgement.is_on_target:
                self._on_target.append(tuned.judgement)
            if self._best is None or tuned.judgement.merit > self._best.judgement.merit:
                self._best = tuned

    def _judged(self, knobs: Knobs) -> Tuned[Member] | None:
        try:
            controller = cast(self._family.make(knobs), np.float32)
        except np.linalg.LinAlgError as error:
            logger.debug("There is no controller for the knobs %s: %s", knobs, error)
            self._failure = str(error)
            return None
        return Tuned(controller, knobs, self._bench.judged(controller))
