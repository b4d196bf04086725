"""A plant's order, dead times and loads, by the BIC of linear models."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from rollcast.core.devices import in_threads
from rollcast.data.series import Series
from rollcast.identification.arx import MAX_DELAY
from rollcast.identification.statespace.forms import standardised
from rollcast.identification.statespace.refinement import refined
from rollcast.identification.statespace.states import with_loads, with_loads_moving
from rollcast.identification.statespace.subspace import first_model, states_by_weight
from rollcast.systems.statespace.equations import Equations

# A difference in −2 log likelihood that is within chance: about the 95% point of χ² with 1 degree.
WITHIN_CHANCE = 4.0


class Structure(NamedTuple):
    """A linear model's order, each input's dead time, and whether each reading has a load."""

    order: int
    delays: tuple[int, ...]
    loads: bool = False

    def with_delay(self, column: int, delay: int) -> "Structure":
        return self._replace(delays=(*self.delays[:column], delay, *self.delays[column + 1 :]))


@dataclass(frozen=True, eq=False)
class Found:
    """Equations of one structure, and their −2 log likelihood."""

    structure: Structure
    equations: Equations
    cost: float


class Search:
    """Fits linear models of many structures, each once.

    They are fitted to their one-step errors, which is consistent under feedback.
    """

    def __init__(self, series: Series, guess: tuple[int, ...]) -> None:
        # Every delay is judged on the same readings.
        self.series = series.counting(series.age >= max(guess, default=0))
        self.guess = guess
        self._found: dict[Structure, Found] = {}
        self._states: dict[tuple[int, ...], np.ndarray] = {}
        # The least BIC before the fits now under way, so that their order changes nothing.
        self._to_beat = np.inf

    def best(self, order: int | None = None) -> Found:
        """Returns the fit of least BIC: it scans the orders, then moves to better neighbours."""
        self._scan_orders(order)
        while True:
            best = self._least_bic()
            self._to_beat = self.bic(best)
            neighbours = dict.fromkeys(self._neighbours(best, any_order=order is None))
            for loads in (False, True):  # a fit with loads starts from the one without
                alike = [structure for structure in neighbours if structure.loads == loads]
                in_threads(partial(self.fitted, near=self._found[best]), alike)
            if order is None and not self.series.seen.all():
                self._trade_a_state_for_dead_time(best)
            if self._least_bic() == best:
                return self._found[best]

    def delay_range(self, best: Found, column: int, reach: int = 8) -> tuple[int, int]:
        """Returns the ends of one input's dead times that fit nearly as well, within `reach`."""
        ends = []
        for side in (-1, 1):
            near = best
            for _ in range(reach):
                delay = near.structure.delays[column] + side
                if not 0 <= delay <= MAX_DELAY:
                    break
                other = self.fitted(best.structure.with_delay(column, delay), near)
                if other.cost > best.cost + WITHIN_CHANCE:
                    break
                near = other
            ends.append(near.structure.delays[column])
        return ends[0], ends[1]

    def bic(self, structure: Structure) -> float:
        """Returns −2 log likelihood + weights · log(readings) (Schwarz, 1978)."""
        return self.fitted(structure).cost + self._penalty(structure)

    def fitted(
        self, structure: Structure, near: Found | None = None, iterations: int = 30
    ) -> Found:
        """Returns a structure's fit. It starts from `near`, if that differs only in dead time."""
        if structure in self._found:
            return self._found[structure]
        order, delays, loads = structure
        series = self.series.delayed(delays)
        if near is not None and near.structure._replace(delays=delays) == structure:
            start = near.equations
        elif loads:
            plain = self.fitted(structure._replace(loads=False), near).equations
            start = with_loads_moving(with_loads(plain))
        else:
            if delays not in self._states:
                self._states[delays] = states_by_weight(series)
            start = first_model(series, self._states[delays], order)
        to_beat = self._to_beat + WITHIN_CHANCE - self._penalty(structure)
        trial = refined(series, start, order, iterations, to_beat=to_beat)
        self._found[structure] = Found(structure, standardised(trial, order), trial.cost)
        return self._found[structure]

    def _penalty(self, structure: Structure, min_gain: float = 0.02) -> float:
        """On a long log BIC would take any state, so each must cut a log variance by `min_gain`."""
        n_state, n_input = self.series.y.shape[1], self.series.varies.sum()
        for_a_state = n_input + 2 * n_state
        weights = structure.order * for_a_state + structure.loads * n_state * (1 + n_state)
        weights += np.count_nonzero(structure.delays)
        readings = self.series.scored.sum()
        return float(weights * max(np.log(readings), min_gain * readings / for_a_state))

    def _least_bic(self) -> Structure:
        return min(sorted(self._found), key=self.bic)

    def _scan_orders(self, given: int | None, extra_states: int = 7) -> None:
        """Fits rising orders, until two in turn have not gained. The dead times are guessed or 0.

        The lowest order has a state for each sensor. The highest has `extra_states` more, divided
        by the count of sensors, but at least one more for each.
        """
        lowest = self.series.y.shape[1]
        highest = lowest + max(extra_states // lowest, lowest)
        guesses, costs = list(dict.fromkeys([self.guess, (0,) * len(self.guess)])), []
        for order in [given] if given else range(lowest, highest + 1):
            if not given and (order - lowest) % 2 == 0:  # the next is nearly always wanted too
                pair = [Structure(n, delays) for n in (order, order + 1) for delays in guesses]
                in_threads(self.fitted, pair)
            best = min((Structure(order, delays) for delays in guesses), key=self.bic)
            costs.append(self.bic(best))
            if order > lowest:
                guesses = [best.delays]
            if np.argmin(costs) < len(costs) - 2:
                break

    def _trade_a_state_for_dead_time(self, best: Structure) -> None:
        """With one state fewer, lengthen each dead time for as long as the fit gains.

        Missing readings blur the first guess, and a state can then stand in for several steps.
        """
        fewer = self.fitted(best._replace(order=max(best.order - 1, 1)))
        for column in np.flatnonzero(self.series.varies).tolist():
            for delay in range(best.delays[column] + 1, MAX_DELAY + 1):
                later = self.fitted(fewer.structure.with_delay(column, delay), fewer)
                if not later.cost < fewer.cost - WITHIN_CHANCE:
                    break
                fewer = later

    def _neighbours(self, best: Structure, any_order: bool) -> list[Structure]:
        orders = dict.fromkeys([best.order, max(best.order - any_order, 1)])
        others = [
            Structure(order, best.delays, loads) for order in orders for loads in (False, True)
        ]
        for column in np.flatnonzero(self.series.varies).tolist():
            now = best.delays[column]
            others += [best.with_delay(column, delay) for delay in (0, max(now - 1, 0))]
            later = best.with_delay(column, min(now + 1, MAX_DELAY))
            others += [later._replace(order=order) for order in orders]  # a state may be a delay
        return others
