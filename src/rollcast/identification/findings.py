"""What the logs show of the plant beyond its gains, and what they leave open, in sentences."""

from collections.abc import Mapping, Sequence

import numpy as np

from rollcast.data.layout import Layout
from rollcast.identification.arx import MAX_LAGS, affordable_lags, lag_table, left_by
from rollcast.identification.banks.taps import taps_of
from rollcast.identification.effects import Channel
from rollcast.identification.survey import Survey
from rollcast.systems.banks.actuators import Pipe, StickingValve
from rollcast.systems.banks.model import BankModel
from rollcast.systems.mixture import Mixture
from rollcast.systems.posterior import Posterior
from rollcast.systems.verdict import Effect, StaticCurve

MOST = 0.5  # the weight of its members from which a mixture is said to have found something


def of_the_mixture(model: Mixture, unit: float) -> list[str]:
    """Returns what the mixture has found of the actuators and the sensors."""
    layout, found = model.layout, []
    if model.feedthrough is not None:
        for column, state in np.argwhere(model.feedthrough).tolist():
            found.append(
                f"{layout.state_names[state]} answers to {layout.action_names[column]} within the "
                f"same row, by {model.feedthrough[column, state]:.3g} for each unit."
            )
    pairs = zip(model.members, model.weights.tolist(), strict=True)
    banks = [(member, weight) for member, weight in pairs if isinstance(member, BankModel)]
    for kind in (StickingValve, Pipe):
        own = [
            (bank.bank.actuator, weight)
            for bank, weight in banks
            if type(bank.bank.actuator) is kind
        ]
        actuator = own[0][0] if sum(weight for _, weight in own) > MOST else None
        if isinstance(actuator, StickingValve):
            name, scale = layout.action_names[actuator.column], model.actions.scale[actuator.column]
            found.append(
                f"{name} sticks, so its logged value is not what acts: it stays until that is "
                f"{actuator.band * scale:.2g} away, and then jumps by {actuator.jump * scale:.2g}. "
                "Forecasts allow for that, but controllers do not, and may cycle."
            )
        elif isinstance(actuator, Pipe):
            name, flow = (layout.action_names[i] for i in (actuator.column, actuator.flow_column))
            found.append(
                f"The dead time of {name} goes inversely with {flow}, and is about "
                f"{actuator.volume * unit:.2g} at its mean."
            )
    if sum(weight for bank, weight in banks if not bank.is_smooth) > MOST:
        found.append(
            "The plant has dry friction, or something else that turns with a speed's sign."
        )
    return found


def of_stability(
    channels: Mapping[tuple[int, int], Channel], layout: Layout, horizon: int, unit: float
) -> list[str]:
    """Names the readings that do not settle. One is unstable if it grows e-fold in `horizon`."""
    found = []
    for state, name in enumerate(layout.state_names):
        own = {
            column: own for (column, of), own in channels.items() if of == state and not own.gain
        }
        growth = max((channel.growth for channel in own.values()), default=0.0)
        if growth > np.exp(1 / horizon):
            found.append(
                f"{name} is unstable: without its controller, an error doubles every "
                f"{np.log(2) / np.log(growth):.2g} steps."
            )
        elif own:
            rates = [
                f"{channel.rate / unit:.3g} for a unit of {layout.action_names[column]}"
                for column, channel in own.items()
            ]
            found.append(
                f"{name} integrates, or settles too slowly for these logs to show. In a unit of "
                f"time it moves by {', and '.join(rates)}."
            )
    return found


def of_saturation(curves: Sequence[StaticCurve], model: Posterior, flat: float = 0.2) -> list[str]:
    """Names the sensors that saturate, and the inputs whose static curve is `flat` at an end."""
    layout, (lowest, highest), found = model.layout, model.logged_ranges, []
    for state, ends in enumerate(model.sensor_ranges.T):
        for end in ends[
            (ends > 2 * lowest[state] - highest[state])
            & (ends < 2 * highest[state] - lowest[state])
        ]:
            found.append(f"The sensor of {layout.state_names[state]} saturates at {end:.4g}.")
    for curve in curves if not found else []:
        slopes = np.abs(np.diff(np.median(curve.states, axis=0), axis=0) / model.usual[0][1]).max(
            axis=1
        )
        acts = np.flatnonzero(slopes > flat * slopes.max())
        ends = [f"below {curve.inputs[acts[0]]:.3g}"] if len(acts) and acts[0] > 0 else []
        if len(acts) and acts[-1] < len(slopes) - 1:
            ends.append(f"above {curve.inputs[acts[-1] + 1]:.3g}")
        if ends:
            found.append(
                f"{curve.input_name} has little effect {' or '.join(ends)}, as where an actuator "
                "or the plant saturates."
            )
    return found


def of_resonances(effects: Sequence[Effect]) -> list[str]:
    """Names the readings that ring, each with the first resonance that was found in it."""
    ringing = {own.state: own.resonance for own in reversed(effects) if own.resonance}
    return [
        f"{name} rings at {ringing[name]} cycles for each unit of time."
        for name in reversed(ringing)
    ]


def open_gains(effects: Sequence[Effect], survey: Survey, wide: float = 1.0) -> list[str]:
    """Says which inputs' gains the logs do not fix, on the reading that each moves most.

    A gain is open if its interval is `wide` times as long as its estimate is large.
    """
    scales, doubts = dict(zip(survey.layout.state_names, survey.readings[1], strict=True)), []
    for name in survey.layout.action_names:
        gains = [(own.gain, own.state) for own in effects if own.input == name and own.gain]
        if not gains:
            continue
        gain, state = max(gains, key=lambda pair: abs(pair[0].estimate) / scales[pair[1]])
        if gain.high - gain.low > wide * abs(gain.estimate):
            doubts.append(
                f"the logs do not fix the gain from '{name}' to {state}, which may be anything "
                f"from {gain.low:.3g} to {gain.high:.3g}; log steps of it, each held until {state} "
                "has settled"
            )
    return doubts


def moves_a_reading(survey: Survey, column: int, poles: Sequence[float] = (0.0, 0.5, 0.9)) -> bool:
    """Tells whether a small ARX model is better with an input than without it, by its BIC.

    The input enters with its square, so that an effect need have no slope at the mean.
    """
    series = survey.sample.delayed(survey.delays)
    rows = np.flatnonzero(series.scored[1:].any(axis=1) & ~series.first[1:])
    others = np.hstack([series.y, np.delete(series.u, column, axis=1)])
    known = lag_table(series, others, range(affordable_lags(series, MAX_LAGS)))[rows]
    own = taps_of(series, series.u[:, [column]] ** np.array([1, 2]), poles)[rows]
    y, variances = series.y[rows + 1], []
    for powers in range(3):
        x = np.hstack([known, own[:, :powers].reshape(len(rows), -1)])
        variances.append(left_by(x, y).var(axis=0) + 1e-10)
    gains = len(rows) * np.log(variances[0] / np.array(variances[1:])).max(axis=1)
    return bool(np.any(gains > np.array([1, 2]) * len(poles) * np.log(len(rows))))
