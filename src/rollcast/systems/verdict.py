"""What `fit` chose and why, and what it found of each input. Times are in the logs' unit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Complex, Float
from pydantic import BaseModel

# Two of the reasons in `Verdict.unshown`, which other modules tell apart.
CONSTANT = "never varied"
NO_EFFECT = (
    "had no effect that stands out from the noise; if it has one, log larger or longer steps"
)
IGNORED = 0.3  # the share of its usual response under which a plant has ignored an input


class Interval(BaseModel):
    """An estimate with its 90% interval.

    Attributes:
        estimate: The median.
        low: The 5% quantile.
        high: The 95% quantile.
    """

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        low, estimate, high = (
            f"{float(f'{x:.3g}'):g}" for x in (self.low, self.estimate, self.high)
        )
        return estimate if low == high else f"{estimate} ({low} to {high})"


class Effect(BaseModel):
    """The effect of one input on one state, near the mean of the logs.

    Attributes:
        input: The input's name.
        state: The state's name.
        gain: The steady change of the state for a unit of the input; None if it does not settle.
        time_constants: Up to three, slowest first, in the logs' unit of time.
        dead_time: The time before the state begins to answer, in the same unit.
        resonance: The frequency at which it rings most, in cycles for that unit, or None.
    """

    input: str
    state: str
    gain: Interval | None
    time_constants: list[Interval]
    dead_time: Interval
    resonance: Interval | None = None

    def row(self) -> dict[str, str]:
        """Returns it as the cells of a table, by their titles."""
        return {
            "input": self.input,
            "state": self.state,
            "gain": str(self.gain or "does not settle"),
            "time constants": ", ".join(map(str, self.time_constants)) or "none",
            "dead time": str(self.dead_time),
        }


class Change(BaseModel):
    """A place in the logs from which the plant answered its inputs differently.

    Attributes:
        row: The first row of the plant as it then was. Rows count from 0, through all the logs.
        until: The row from which it was as before again, or None if it stayed changed.
        state: The state that shows it most.
        response: The size of that state's response from `row` on, over its size before.
    """

    row: int
    until: int | None
    state: str
    response: float

    def __str__(self) -> str:
        size = f"{self.state} answered {self.response:.2g} times as much"
        if self.until is None:
            return (
                f"the plant changed near row {self.row:,}, after which {size}. The model is of the "
                "plant as it is now, so the earlier rows were left out"
            )
        cause = "the plant was in another state"
        if self.response < IGNORED:
            cause = "the logged input was not what acted, as under manual control or an override"
        return f"in rows {self.row:,} to {self.until - 1:,}, {size}, so {cause}; they were left out"


class Verdict(BaseModel):
    """Which model `fit` chose and why, and what it found of each input.

    Attributes:
        chosen: The name of the lead model, on which controllers are designed.
        why: Its held-out error beside its nearest rival's, in sentences.
        tried: Each model's held-out error, as a share of the signals' spread, simplest first.
        effects: The gain, time constants and dead time from each input to each state.
        unshown: The inputs whose effect the logs cannot show, each with the reason.
        parameters: For a user's equations, each parameter's estimate and standard deviation.
        confounded: The groups of parameters that the logs cannot tell apart. A group of one is a
            parameter that they do not show.
        at_bounds: The parameters whose estimate is on an end of their range.
        unscored: The candidates that were not tried or that failed, each with the reason.
        weights: The models that forecasts are drawn from, each with its share, heaviest first.
        changes: Where the logs' plant changed.
        findings: What else the logs show of the plant, such as that it integrates, in sentences.
        doubts: What they leave open, and what to log, in sentences.
    """

    chosen: str
    why: str
    tried: dict[str, float]
    effects: list[Effect]
    unshown: dict[str, str]
    parameters: dict[str, tuple[float, float]] = {}
    confounded: list[list[str]] = []
    at_bounds: list[str] = []
    unscored: dict[str, str] = {}
    weights: dict[str, float] = {}
    changes: list[Change] = []
    findings: list[str] = []
    doubts: list[str] = []

    def __str__(self) -> str:
        effects = [
            ", ".join(f"{title} {cell}" for title, cell in own.row().items())
            for own in self.effects
        ]
        return "\n".join([*self.sentences(), *effects, *self.advice()])

    def settling_steps(self, horizon: int, unit: float) -> float:
        """Returns steps within which whatever settles has done so, given the replays' `horizon`."""
        slowest = [
            own.time_constants[0].estimate
            for own in self.effects
            if own.gain and own.time_constants
        ]
        return max(3.0 * horizon, 5 * max(slowest, default=0.0) / unit)

    def sentences(self, most: int = 4) -> list[str]:
        """Returns the `most` heaviest models and why they were kept, and then the findings."""
        if not self.weights or list(self.weights) == [self.chosen]:
            return [f"The model is {with_article(self.chosen)}. {self.why}", *self.findings]
        members = [f"{weight:.0%} {name}" for name, weight in self.weights.items()]
        if len(members) > most + 1:
            members[most:] = [f"and {len(members) - most} more"]
        listed = "; ".join(members)
        return [
            f"The model is a mixture of those that the logs cannot tell apart: {listed}.",
            f"Its lead, for designing controllers, is {with_article(self.chosen)}. {self.why}",
            *self.findings,
        ]

    def advice(self) -> list[str]:
        """Returns a sentence for each thing that the logs could not show."""
        # A constant input was warned of when the fit began.
        notes = [unshown_effect(name, why) for name, why in self.unshown.items() if why != CONSTANT]
        notes += [*map(str, self.changes), *map(_with_remedy, self.doubts)]
        for names in self.confounded:
            if len(names) > 1:
                what = f"tell apart {', '.join(names)}; give one"
            else:
                what = f"show {names[0]}; give it"
            notes.append(
                _with_remedy(f"the logs cannot {what} its known value, or log another run")
            )
        return notes + [
            f"{name} is at an end of its range, so the range or the equations may be wrong"
            for name in self.at_bounds
        ]

    def parameter_rows(self) -> list[dict[str, str]]:
        """Returns the parameters as the rows of a table."""
        return [
            {"parameter": name, "estimate": f"{value:.5g}", "standard deviation": f"{spread:.2g}"}
            for name, (value, spread) in self.parameters.items()
        ]


def unshown_effect(name: str, why: str) -> str:
    """Returns the sentence for an input in `Verdict.unshown`."""
    return _with_remedy(f"the logs cannot show the effect of '{name}', which {why}")


def with_article(name: str) -> str:
    """Returns a model's name after "a" or "an"."""
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def _with_remedy(sentence: str) -> str:
    return f"{sentence}. `rollcast design` plans such a run"


@dataclass(frozen=True, eq=False)
class Responses:
    """The step and frequency responses of drawn systems, to be plotted."""

    times: Float[np.ndarray, " rows"]
    steps: Float[np.ndarray, "draw rows state input"]
    frequencies: Float[np.ndarray, " frequency"]  # in cycles for a unit of time
    gains: Complex[np.ndarray, "draw frequency state input"]
    state_names: tuple[str, ...]
    input_names: tuple[str, ...]
    curves: Sequence["StaticCurve"] = ()


@dataclass(frozen=True, eq=False)
class StaticCurve:
    """Where drawn systems rest as one input goes through its logged range, to be plotted."""

    input_name: str
    inputs: Float[np.ndarray, " point"]
    states: Float[np.ndarray, "draw point state"]  # NaN where a system does not rest


@dataclass(frozen=True, eq=False)
class Misfit:
    """What the readings had to add to the rates of a user's equations, to be plotted."""

    names: tuple[str, ...]  # of the states, then the inputs
    values: Float[np.ndarray, "rows name"]
    rates: Float[np.ndarray, "rows order"]
