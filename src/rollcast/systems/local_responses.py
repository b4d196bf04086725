"""How each member of a model answers its inputs at each frequency, near one operating point.

Call inside `jax.enable_x64`. Everything is in the logs' units.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from rollcast.systems.banks.model import BankModel
from rollcast.systems.linear_models import Linearised
from rollcast.systems.linearisation import linearise
from rollcast.systems.mixture import Forecaster, Member, Mixture
from rollcast.systems.on_host import OnHost
from rollcast.systems.operating_points import Point
from rollcast.systems.responses import frequency_responses


class LocalResponse(NamedTuple):
    G: Complex[np.ndarray, "frequency state input"]
    poles: Complex[np.ndarray, " order"]


def local_response(
    model: Forecaster, member: Member, point: Point, frequencies: Float[np.ndarray, " frequency"]
) -> LocalResponse:
    """Return that of the member's best estimate. Frequencies are in radians a step."""
    n_input = len(point.inputs)
    if isinstance(member, BankModel):
        assert isinstance(model, Mixture)
        linear, delays = _of_a_bank(model, member, point)
        columns = np.eye(n_input)[list(member.bank.columns)]
    else:
        linear, columns = linearise(member, *point), np.eye(n_input)
        delays = np.array(member.layout.delays or [0] * n_input, float)
    linear = Linearised(*map(np.nan_to_num, linear))
    G = frequency_responses(linear, delays, frequencies)[0] @ columns
    return LocalResponse(G, np.linalg.eigvals(linear.A[0]).astype(complex))


def is_alike_everywhere(member: Member) -> bool:
    """Return whether its response is the same at every point. Friction has no slope to count."""
    if not isinstance(member, BankModel):
        return member.is_linear
    bank = member.bank
    has_curves = (member.inner.size and member.is_smooth) or bank.drive.inner.size
    return not (has_curves or (bank.actuator and bank.actuator.usual_delay))


def _of_a_bank(
    model: Mixture, member: BankModel, point: Point
) -> tuple[Linearised, Float[np.ndarray, " channel"]]:
    """The bank's filters rest under the point's readings and inputs."""
    bank, equations = member.bank, member.equations(0, smooth=True)
    y, u = model.readings.on_host(point.state), model.actions.on_host(point.inputs)
    columns, order = list(bank.columns), bank.order
    x = np.linalg.solve(np.eye(order) - bank.F.T, bank.drive(np.r_[y, u[columns]]))
    host, z = OnHost(equations), np.pad(x, (0, len(y)))
    _, A, B, *_ = host.linearised_f(z, u[columns])
    B = B[:order] / model.actions.scale[columns]
    C = model.readings.scale[:, None] * host.linearised_h(z).C[:, :order]
    # In a loop, a reading is taken before the action of its own row.
    delays = np.maximum(np.array(bank.delays, float), 0)
    if bank.actuator is not None:
        delays += np.equal(columns, bank.actuator.column) * bank.actuator.delay_under(u)
    return Linearised(*(np.asarray(part)[None] for part in (A[:order, :order], B, C))), delays
