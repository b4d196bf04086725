"""The bench's tests by frequency: on each model that the logs allow, over the operating range."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Complex, Float

from rollcast.controllers.controller import Controller
from rollcast.controllers.margins import DELAY, GAIN
from rollcast.data.episode import Episode
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.failures import Failure, Wording
from rollcast.synthesis.margins import Margins, is_as_stable, margins_of
from rollcast.synthesis.model_error import error_bounds, noise_filter
from rollcast.synthesis.operating_range import POINTS, OperatingPoint, operating_points
from rollcast.synthesis.probing import Probe
from rollcast.systems.local_responses import is_alike_everywhere, local_response
from rollcast.systems.mixture import Forecaster, Mixture, alone, lead_of

logger = logging.getLogger(__name__)

FREQUENCIES = 400
HOPELESS = 10.0  # the shortfall of a loop that is unstable


class Evidence(NamedTuple):
    """All that is known of a plant."""

    model: Forecaster
    logs: Sequence[Episode]  # with their disturbances


class Analysis(NamedTuple):
    margins: Margins  # with an entry for each loop that was tested, of which the lead's come first
    failures: list[Failure]


class Plants(NamedTuple):
    """Each member at each point, from the actions to the scaled readings. The lead comes first."""

    G: Complex[np.ndarray, "member point frequency state action"]
    counts: Bool[np.ndarray, "member point"]  # whether it is tested


@dataclass(frozen=True, eq=False)
class Robustness:
    """The tests for one task.

    Attributes:
        model: The lead at the design point, with the task.
        evidence: The other models, and the logs.
        part: The steps in which a loop is expected to settle.
        size: That of the errors; 1 gives those of controllers/margins.py.
    """

    model: DesignModel
    evidence: Evidence
    part: int
    size: float

    def analysed(self, controller: Controller) -> Analysis:
        """Return a controller's margins, and the tests that it fails."""
        (K, dies_out), (G, counts) = self._probe.of(controller), self._plants
        S = np.linalg.inv(np.eye(K.shape[2]) + K @ G)
        margins = margins_of(S, self._frequencies)
        is_stable = is_as_stable(S, S[:1]) & dies_out
        failures = [
            *self._of_the_lead(Margins(*(part[0] for part in margins)), dies_out),
            *self._of_the_others(margins.peak.max(axis=2), is_stable),
            *self._of_the_error(S[0] @ K),
            *self._of_dissent,
        ]
        none = 1, 1, 0, 0, np.inf  # the margins of a loop that is unstable
        kept = (
            np.where(is_stable[..., None], own, unstable)[counts]
            for own, unstable in zip(margins, none, strict=True)
        )
        return Analysis(Margins(*kept), [own for own in failures if own.shortfall > 0])

    def common_gain_margin(self, controller: Controller, factors: Float[np.ndarray, " _"]) -> float:
        """Return the last of these rising factors that each loop bears on all actions at once."""
        L, borne = self._probe.of(controller).K @ self._plants.G, 1.0
        eye = np.eye(L.shape[-1])
        nominal = np.linalg.inv(eye + L[:1])
        for factor in factors.tolist():
            if not is_as_stable(np.linalg.inv(eye + factor * L), nominal)[
                self._plants.counts
            ].all():
                break
            borne = factor
        return borne

    @property
    def models(self) -> int:
        """How many are tested."""
        return int(self._plants.counts.any(axis=1).sum())

    @cached_property
    def points(self) -> list[OperatingPoint]:
        count = 1 if all(map(is_alike_everywhere, self._mixture.members)) else POINTS
        return operating_points(self.model.task, self._mixture.lead, count)

    def _of_the_lead(self, margins: Margins, dies_out: Bool[np.ndarray, " point"]) -> list[Failure]:
        """Each action's own error of gain and of delay, with the other actions as they are."""
        if not dies_out.all():
            return [self._wording.unsettled(HOPELESS * np.mean(~dies_out), int(dies_out.argmin()))]
        gain, delays = GAIN**self.size, DELAY * self.size * self.model.lags[1]
        of_gain = gain * np.maximum(1 / margins.gain_up, margins.gain_down)
        return [
            self._wording.of_gain(*_worst(of_gain), gain),
            self._wording.of_delay(*_worst(delays / (margins.delay + 1e-9))),
        ]

    def _of_the_others(
        self, peaks: Float[np.ndarray, "member point"], is_stable: Bool[np.ndarray, "member point"]
    ) -> list[Failure]:
        """On each other model, the loop must keep half of its distance from instability."""
        ratios = peaks / peaks[0] * self.size / (1 + self.size)
        ratios = np.where(is_stable, np.minimum(ratios, HOPELESS), HOPELESS) * self._plants.counts
        ratios *= is_stable[0]
        _, (_, point) = _worst(ratios)
        # Every model that fails counts, so a search sees each one that it wins over.
        return [self._wording.of_members(float(np.log(np.maximum(ratios, 1)).sum()), point)]

    def _of_the_error(
        self, Q: Complex[np.ndarray, "point frequency action state"]
    ) -> list[Failure]:
        """The small-gain theorem, where Q takes an error of the readings to the actions."""
        if self._error is None:
            return []
        H, bounds = self._error
        gains = self.size * np.abs(np.linalg.eigvals(np.abs(Q @ H) @ bounds)).max(axis=-1)
        shortfall, (_, frequency) = _worst(gains)
        action = int(np.argmax(bounds[frequency].max(axis=0) * self.model.inputs[1, : Q.shape[2]]))
        period = 2 * np.pi / self._frequencies[frequency]
        return [self._wording.of_the_error(shortfall, action, period)]

    @cached_property
    def _of_dissent(self) -> list[Failure]:
        """Nothing passes at a point where the members that do not count have most weight."""
        weights = np.asarray(self._mixture.weights)
        shares = weights @ ~self._plants.counts / weights.sum()
        return [self._wording.of_dissent(float(shares.max()) - 0.5, int(shares.argmax()))]

    @cached_property
    def _wording(self) -> Wording:
        return Wording(self.model.task, self.points)

    @cached_property
    def _mixture(self) -> Mixture:
        model = self.evidence.model
        return (model if isinstance(model, Mixture) else alone(lead_of(model))).on_host()

    @cached_property
    def _frequencies(self) -> Float[np.ndarray, " frequency"]:
        return np.geomspace(2 / self.part, np.pi, FREQUENCIES)

    @cached_property
    def _probe(self) -> Probe:
        return Probe(self.model.task, self.points, self._frequencies, 2 * self.part)

    @cached_property
    def _plants(self) -> Plants:
        """A member does not count where no controller could suit both it and the lead: where its
        gain has the other sign, or it has another number of unstable poles."""
        mixture, task, found = self._mixture, self.model.task, []
        with jax.enable_x64(True):
            for member in mixture.members:
                is_alike = is_alike_everywhere(member)
                own = [
                    local_response(mixture, member, point.rest, self._frequencies)
                    for point in self.points[: 1 if is_alike else None]
                ]
                found.append(own * (len(self.points) // len(own)))
        G = np.array([[own.G for own in row] for row in found])[..., : task.layout.n_action]
        G = G / np.array(task.frame.scale)[:, None]
        growing = 1 + self._frequencies[0]  # a slower pole is not told from an integrator
        unstable = np.array([[np.sum(abs(own.poles) > growing) for own in row] for row in found])
        slow = G[:, :, 0][..., list(task.weights), :]
        ratios = np.linalg.eigvals(
            np.eye(slow.shape[2]) + (slow - slow[0]) @ np.linalg.pinv(slow[0])
        )
        counts = (ratios.real.min(axis=-1) > 0) & (unstable == unstable[0])
        logger.info(
            "The loop is tested on %d of %d pairs of a model and a point.",
            counts.sum(),
            counts.size,
        )
        return Plants(G, counts)

    @cached_property
    def _error(
        self,
    ) -> tuple[Complex[np.ndarray, "_ state state"], Float[np.ndarray, "_ state action"]] | None:
        model, frequencies = self.model, self._frequencies
        bounds = error_bounds(model, self._mixture.lead, self.evidence.logs, frequencies)
        return None if bounds is None else (noise_filter(model, frequencies), bounds)


def _worst(ratios: Float[np.ndarray, "row column"]) -> tuple[float, tuple[int, int]]:
    """Return the logarithm of the largest ratio, which must be under 1, and its place."""
    row, column = np.unravel_index(np.argmax(ratios), ratios.shape)
    return float(np.log(np.clip(ratios[row, column], 1e-9, HOPELESS))), (int(row), int(column))
