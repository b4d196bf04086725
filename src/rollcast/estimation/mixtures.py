"""The paths of any fitted model, mixture or not. Call inside `jax.enable_x64`."""

import numpy as np
from jaxtyping import Bool, Float

from rollcast.core.seeds import antithetic
from rollcast.core.settings import Noise
from rollcast.data.gaps import nearest
from rollcast.data.windows import Windows
from rollcast.estimation.host_paths import sampler_for, with_unexplained
from rollcast.estimation.paths import Plans
from rollcast.estimation.upsets.forecasts import forecast_paths, may_be_upset
from rollcast.systems.banks.model import BankModel, Chance
from rollcast.systems.mixture import Forecaster, Mixture
from rollcast.systems.posterior import Posterior
from rollcast.systems.statespace.model import StateSpace

Paths = Float[np.ndarray, "window sample step state"]

UNKNOWN_POLE = 0.95  # of the lag through which a gain that the logs do not show acts
LONGEST_PAST = 1000  # steps that a bank is given; its filters have long forgotten what came before


def is_upset(model: Forecaster, past: Windows) -> Bool[np.ndarray, " window"]:
    """Which pasts contradict the model. A mixture's lead must err more than it did in the logs."""
    if isinstance(model, Mixture):
        return may_be_upset(model.lead, past, float(model.surprising))
    return may_be_upset(model, past)


def paths_of(
    model: Forecaster,
    past: Windows,
    planned: Plans,
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
    upset: Bool[np.ndarray, " window"],
) -> Paths:
    """What the sensors will read after each past. After one that is `upset`, it is the lead's."""
    if not isinstance(model, Mixture):
        return forecast_paths(model, past, planned, samples, noise, rng, upset)
    mixture = model.on_host()
    paths = np.empty((len(past), samples, planned.shape[1], model.layout.n_state))
    if not upset.all():
        paths[:] = members_paths(mixture, past, planned, samples, noise, rng)
    lead = model.lead
    if upset.any():
        sampler = sampler_for(lead, past.actions.shape[1] + planned.shape[1])
        own = past[upset], planned[upset], samples, noise, rng, upset[upset], sampler
        paths[upset] = forecast_paths(_without_shots(lead), *own)
    if model.is_stable:
        paths = without_runaways(paths, lead, rng)
    if isinstance(lead, StateSpace):
        paths = with_unexplained(lead, paths, rng)
    if mixture.gain_spreads is not None:
        paths += _lagged(mixture.errors_outside(planned, samples, rng), UNKNOWN_POLE)
    if mixture.drift.any():
        paths += mixture.drift * unit_drift(paths.shape, float(mixture.drift_time), rng)
    return paths.clip(*lead.sensor_ranges)


def without_runaways(
    paths: Paths, lead: Posterior, rng: np.random.Generator, far: float = 5.0
) -> Paths:
    """The paths of a stable plant, with another in the place of each that runs away.

    Nothing holds a nonlinear model to the plant's stability outside its data, so this conditions on
    it by rejection. A runaway leaves the logged range by a spread, and strays from the median path
    `far` times as much as most do.
    """
    spread, (low, high) = lead.usual[0][1], lead.logged_ranges[:, : paths.shape[3]]
    leaves = ~((paths > low - spread) & (paths < high + spread)).all(axis=2)
    for window in np.flatnonzero(leaves.any(axis=(1, 2))):
        own = np.nan_to_num(paths[window], nan=np.inf)
        strays = np.abs(own - np.median(own, axis=0)).max(axis=1)
        runs = (leaves[window] & (strays > spread + far * np.median(strays, axis=0))).any(axis=1)
        if not runs.all():
            paths[window, runs] = own[rng.choice(np.flatnonzero(~runs), runs.sum())]
    return paths


def unit_drift(shape: tuple[int, ...], time: float, rng: np.random.Generator) -> Paths:
    """An Ornstein–Uhlenbeck process that starts at 0, and whose variance tends to 1."""
    pole = np.exp(-1 / time)
    return np.sqrt((1 + pole) / (1 - pole)) * _lagged(antithetic(rng, shape, 1), pole)


def _lagged(paths: Paths, pole: float) -> Paths:
    """The paths through a first-order lag of gain 1."""
    from scipy import signal  # late: a policy that runs has no need of it

    return np.asarray(signal.lfilter([1 - pole], [1, -pole], paths, axis=2))


def bank_paths(
    model: BankModel,
    past: Float[np.ndarray, "window rows state"],
    inputs: Float[np.ndarray, "window steps input"],
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
) -> Paths:
    """Standardised paths, for the arguments of `BankModel.paths`. They come in opposite pairs."""
    errors = np.asarray(model.bank.start_errors)
    pairs = rng.integers(len(errors)) + np.arange(samples) // 2
    sides = np.arange(samples) % 2
    draws = 1 + (2 * pairs + sides) % (len(model.weights) - 1)
    starts = errors[pairs % len(errors)] * (1 - 2 * sides)[:, None]
    white = antithetic(rng, (samples, len(past), inputs.shape[1] - 1, past.shape[2]))
    paths = model.paths(draws * (noise == "smooth"), past, inputs, Chance(starts[:, None], white))
    if model.is_linear and samples > 1:
        # Draws of a lightly damped model drift apart in phase, which would flatten their mean. So
        # each pair is centred on the estimate's path, as under a linearised posterior.
        by_pair = paths[: samples - samples % 2].reshape(-1, 2, *paths.shape[1:])
        by_pair += model.paths(np.zeros(1, int), past, inputs) - by_pair.mean(axis=1, keepdims=True)
    return paths.swapaxes(0, 1)


def from_a_whole_row(
    past: Float[np.ndarray, "window rows state"], inputs: Float[np.ndarray, "window steps input"]
) -> tuple[Float[np.ndarray, "window _ state"], Float[np.ndarray, "window _ input"]]:
    """Standardised pasts and inputs as a bank takes them: with a whole first row, and every input.

    Before a sensor's first reading, and for an unknown input, the nearest value stands in.
    """
    is_begun = np.cumsum(~np.isnan(past), axis=1) > 0
    first = int(is_begun.any(axis=(0, 2)).argmax())
    past = np.where(is_begun, past, np.nan_to_num(nearest(past)))
    return past[:, first:], np.nan_to_num(nearest(inputs))[:, first:]


def members_paths(
    model: Mixture,
    past: Windows,
    planned: Plans,
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
) -> Paths:
    """The members' paths, shuffled so that any part of them is a fair sample."""
    parts = []
    for member, share in zip(model.members, model.shares(samples).tolist(), strict=True):
        if share and isinstance(member, Posterior):
            sampler = sampler_for(member, past.actions.shape[1] + planned.shape[1])
            parts.append(sampler.paths(_without_shots(member), past, planned, share, noise, rng))
        elif share and isinstance(member, BankModel):
            parts.append(_of_a_bank(model, member, past, planned, share, noise, rng))
    return np.concatenate(parts, axis=1)[:, rng.permutation(samples)]


def _of_a_bank(
    model: Mixture,
    member: BankModel,
    past: Windows,
    planned: Plans,
    samples: int,
    noise: Noise,
    rng: np.random.Generator,
) -> Paths:
    """For the last step, the last action is taken as held."""
    y = model.readings.on_host(past.states[:, -LONGEST_PAST - 1 :])
    actions = np.hstack([past.actions[:, -LONGEST_PAST:], planned, planned[:, -1:]])
    known = from_a_whole_row(y, model.actions.on_host(actions))
    with np.errstate(all="ignore"):
        paths = bank_paths(member, *known, samples, noise, rng)
    if model.unknown_gains is not None and len(model.unknown_gains):
        moves = (
            known[1][:, -planned.shape[1] - 1 : -1] - known[1][:, -planned.shape[1] - 2 :][:, :1]
        )
        gains = antithetic(rng, (samples, len(model.unknown_gains), paths.shape[3]))
        paths = paths + _lagged(moves[:, None] @ model.unknown_gains.T @ gains, UNKNOWN_POLE)
    return model.readings.mean + model.readings.scale * paths


def _without_shots(member: Posterior) -> Posterior:
    """The lead's shots are added to all of a mixture's paths alike."""
    return member.for_replay() if isinstance(member, StateSpace) else member
