"""A model's plausible systems, one at a time, for analysis. Call inside `jax.enable_x64`.

A mixture's come from all its members, by their weights. They are the same at every call.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Complex, Float

from rollcast.core.seeds import stream
from rollcast.systems.banks.model import BankModel
from rollcast.systems.linear_models import Linearised
from rollcast.systems.linearisation import linearise
from rollcast.systems.mixture import Forecaster, Member, Mixture, lead_of
from rollcast.systems.on_host import OnHost
from rollcast.systems.responses import frequency_responses, step_responses
from rollcast.systems.steady import LONG, resting_readings


@dataclass(frozen=True, eq=False)
class Drawn:
    """So many systems of one `member` of a `model`. Results are in the logs' units."""

    model: Forecaster
    member: Member
    count: int

    @cached_property
    def linear(self) -> Linearised:
        """At the logs' mean. Its inputs are the channels, which for a posterior are the inputs."""
        member = self.member
        if not isinstance(member, BankModel):
            states, inputs = member.usual
            return linearise(member, states[0], inputs[0], self.count)
        assert isinstance(self.model, Mixture)
        order, parts = member.bank.order, []
        for draw in self._draws(member):
            equations = member.equations(draw, smooth=True)
            host, z = OnHost(equations), np.zeros(equations.size)
            step = host.linearised_f(z, np.zeros(len(member.bank.columns)))
            parts.append(
                (step.A[:order, :order], step.B[:order], host.linearised_h(z).C[:, :order])
            )
        A, B, C = map(np.array, zip(*parts, strict=True))
        scales = self.columns @ self.model.actions.scale, self.model.readings.scale[:, None]
        return Linearised(A, B / scales[0], scales[1] * C)

    @property
    def columns(self) -> Float[np.ndarray, "channel input"]:
        """1 where a channel is of an input."""
        eye = np.eye(self.model.layout.n_action)
        return eye[list(self.member.bank.columns)] if isinstance(self.member, BankModel) else eye

    def step_responses(self, steps: int) -> Float[np.ndarray, "draw rows state input"]:
        return step_responses(self.linear, self._delays, steps) @ self.columns

    def frequency_responses(
        self, frequencies: Float[np.ndarray, " frequency"]
    ) -> Complex[np.ndarray, "draw frequency state input"]:
        return frequency_responses(self.linear, self._delays, frequencies) @ self.columns

    def steady_states(
        self, inputs: Float[np.ndarray, "count input"], settling: float
    ) -> Float[np.ndarray, "draw count state"]:
        member = self.member
        if isinstance(member, BankModel):
            assert isinstance(self.model, Mixture)
            readings, actions = self.model.readings, self.model.actions
            systems = [member.equations(draw) for draw in self._draws(member)]
            u = actions.on_host(inputs) @ self.columns.T
            y = np.array([resting_readings(system, u, settling) for system in systems]).clip(
                *member.limits
            )
        else:
            readings, actions = member.scalers
            u = actions.on_host(inputs)
            y = np.array(
                [resting_readings(system, u, settling) for system in member.variants(self.count)]
            )
        return (readings.mean + readings.scale * y).clip(*lead_of(self.model).sensor_ranges)

    @property
    def _delays(self) -> list[int]:
        """Of each channel."""
        if not isinstance(self.member, BankModel):
            layout = self.member.layout
            return list(layout.delays or [0] * layout.n_action)
        bank, actuator = self.member.bank, self.member.bank.actuator
        return [
            delay + (actuator.usual_delay if actuator and column == actuator.column else 0)
            for column, delay in zip(bank.columns, bank.delays, strict=True)
        ]

    def _draws(self, member: BankModel) -> list[int]:
        return (1 + np.arange(self.count) % (len(member.weights) - 1)).tolist()


def drawn_from(model: Forecaster, count: int) -> list[Drawn]:
    """`count` systems in all. They are grouped by member."""
    if not isinstance(model, Mixture):
        return [Drawn(model, model, count)]
    mixture = model.on_host()
    shares = zip(mixture.members, mixture.shares(count).tolist(), strict=True)
    return [Drawn(mixture, member, share) for member, share in shares if share]


def steady_states(
    model: Forecaster,
    inputs: Float[np.ndarray, "count input"],
    samples: int,
    settling: float = LONG,
) -> Float[np.ndarray, "sample count state"]:
    """Where each of so many systems rests under each of the `inputs`, within the `settling` steps.

    It is NaN where most are still moving. Where only a few are, they get the others' median.
    """
    found = np.concatenate(
        [own.steady_states(inputs, settling) for own in drawn_from(model, samples)]
    )
    rests = np.isfinite(found)
    typical = np.ma.median(np.ma.masked_invalid(found), axis=0).filled(np.nan)
    found = np.where(rests.mean(axis=0) > 0.5, np.where(rests, found, typical), np.nan)
    if not isinstance(model, Mixture):
        return found
    return found + model.errors_outside(inputs[None, :], samples, stream(0, "outside"))[0]
