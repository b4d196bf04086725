"""A fitted model as its user calls it."""

import os
from typing import TYPE_CHECKING, get_args

import jax
import numpy as np
from jaxtyping import Float

from rollcast.core.devices import chosen_device, on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.seeds import stream
from rollcast.core.settings import Noise
from rollcast.data.episode import (
    Episode,
    Given,
    as_columns,
    as_table,
    as_vector,
    check_choices,
    check_columns,
)
from rollcast.data.false_readings.pasts import believed_past
from rollcast.data.windows import Record, thinned
from rollcast.estimation.mixtures import is_upset, paths_of
from rollcast.runs.manifest import Manifest
from rollcast.runs.store import RunStore
from rollcast.systems import same_row
from rollcast.systems.assessment import Assessment
from rollcast.systems.drawn import steady_states
from rollcast.systems.features import feature_names
from rollcast.systems.linearisation import linearise
from rollcast.systems.mixture import Forecaster, feedthrough_of, lead_of
from rollcast.systems.operating_points import Point, at_rest
from rollcast.systems.responses import with_dead_times
from rollcast.systems.steady import LONG
from rollcast.systems.verdict import Verdict

if TYPE_CHECKING:
    import control

FAR_OUTSIDE = 2.0  # standard deviations beyond the data's range, past which a result is flagged
LONGEST_PAST = 8191  # steps; what came before them is forgotten
MAX_SAMPLES = 20_000
MAX_CURVE = 1000  # samples, and points
MAX_FORECAST_VALUES = 50_000_000  # samples × steps × states


class Model:
    """A fitted dynamics model. It takes and returns NumPy arrays, in physical units.

    It comes from `fit`, `load_model` or `Learner.model`, and is not made directly.

    Attributes:
        state_names: The measured values that it forecasts.
        action_names: The inputs that a controller chooses.
        disturbance_names: The inputs that are measured and not chosen.
        history: The number of earlier steps that is enough for a forecast.
        noise: The kind of noise that forecasts have by default.
        validation: The scores of `fit` on held-out replays, if it was validated.
        verdict: What `fit` chose and why, and what it found of each input's effect.
        parameters: For a physics model, each parameter's estimate and standard deviation.

    Examples:
        >>> model = rollcast.load_model("tank-model")  # from the example of fit
        >>> model.state_names, model.action_names
        (('level',), ('inflow',))
    """

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    disturbance_names: tuple[str, ...]
    history: int
    noise: Noise
    validation: Assessment | None
    verdict: Verdict | None
    parameters: dict[str, tuple[float, float]]

    def __init__(self, model: Forecaster, noise: Noise, manifest: Manifest | None = None) -> None:
        layout = model.layout
        self._forecaster = model
        self._model = lead_of(model)
        self._device = chosen_device()
        self._labels = manifest.labels if manifest else layout
        self._step_time = manifest.step_time if manifest else None
        self.state_names = layout.state_names
        self.action_names = layout.chosen_names
        self.disturbance_names = layout.disturbance_names
        self.history = layout.history
        self.noise = noise
        self.validation = manifest.validation if manifest else None
        self.verdict = manifest.verdict if manifest else None
        self.parameters = self._model.parameters

    def forecast(
        self,
        states: Given,
        actions: Given,
        samples: int = 200,
        seed: int = 0,
        noise: Noise | None = None,
        disturbances: Given | None = None,
    ) -> Float[np.ndarray, "samples horizon state"]:
        """Sample paths of what the sensors will read after `states`.

        Data frames, series and dicts are matched by name; arrays are in the model's order. A
        forecast that goes far outside the data gives a `RollcastWarning`.

        Args:
            states: The readings so far, a row for each step, with NaN where there is none.
                `history + 1` rows are enough, and fewer widen the paths.
            actions: The actions, aligned with `states` from the first row: one row fewer than it
                has, then one for each step ahead. For a model with no action, give `[[]] * rows`.
            samples: The number of paths, up to 20,000.
            seed: Seeds the sampling.
            noise: smooth keeps each path in one drawn system; independent draws at each step.
                The default is the model's own.
            disturbances: The measured disturbances, in the rows of `actions`, if the model has any.

        Returns:
            An array of shape (samples, steps ahead, states). Angles continue from the last
            reading, in their own unit and without wrapping.

        Raises:
            RollcastError: If a table has the wrong columns or too few rows, there is no reading to
                start from, or the forecast would hold over 50 million values.

        Examples:
            >>> model = rollcast.load_model("tank-model")  # from the example of fit
            >>> paths = model.forecast([[25.0], [25.2]], [[50.0]] + [[60.0]] * 10, samples=100)
            >>> paths.shape
            (100, 10, 1)
            >>> low, high = np.quantile(paths, [0.05, 0.95], axis=0)
        """
        states, inputs = self._checked(states, actions, disturbances)
        noise = self.noise if noise is None else noise
        past = len(states) - 1
        _check_sampling(samples, seed, noise)
        if samples * (len(inputs) - past) * states.shape[1] > MAX_FORECAST_VALUES:
            raise RollcastError(f"a forecast is limited to {MAX_FORECAST_VALUES:,} values")
        states, inputs = believed_past(
            states, inputs, self._model.layout, self._model.logged_ranges
        )
        rng = stream(int(seed), "")
        steps = int(np.clip(past, self._model.layout.span, LONGEST_PAST))
        # The last step's reading is taken with the last action held.
        at_once, feedthrough = np.zeros((len(inputs) + 1, 1)), feedthrough_of(self._forecaster)
        if feedthrough is not None:
            at_once = same_row.at_once(np.vstack([inputs, inputs[-1:]]), feedthrough)
        applied = Episode(states - at_once[: past + 1], inputs[:past])
        known = Record([applied]).windows(np.array([past]), steps)
        with on_device(self._device), jax.enable_x64(True):
            drawing = samples, noise, rng, is_upset(self._forecaster, known)
            (paths,) = paths_of(self._forecaster, known, inputs[None, past:], *drawing)
        paths = paths + at_once[past + 1 :]
        enough_for_a_median = 200
        median = np.median(paths[:enough_for_a_median], axis=0)
        typical = Episode(np.vstack([states, median]), inputs)
        self._flag_if_outside(typical, past, "this forecast goes")
        return paths

    def steady_states(
        self, actions: Given, samples: int = 64, disturbances: Given | None = None
    ) -> Float[np.ndarray, "samples count state"]:
        """Return the static curve: where the plant rests under each action, in drawn systems.

        Args:
            actions: The actions, a row for each point of the curve, up to 1,000.
            samples: The number of systems, up to 1,000. They are the same at every call.
            disturbances: The measured disturbances, in the rows of `actions`. By default they are
                at the logs' mean.

        Returns:
            An array of shape (samples, points, states). It is NaN where a state does not come to
            rest, as one that integrates does not.

        Raises:
            RollcastError: If a table has the wrong columns, or a limit is passed.

        Examples:
            >>> model = rollcast.load_model("tank-model")  # from the example of fit
            >>> levels = model.steady_states([[20.0], [80.0]])
            >>> np.median(levels, axis=0).round()
            array([[10.],
                   [40.]])
        """
        labels, (usual_states, usual_inputs) = self._labels, self._model.usual
        inputs = _inputs(actions, "actions", labels.chosen_names, 0)
        measured = np.tile(usual_inputs[0, inputs.shape[1] :], (len(inputs), 1))
        if disturbances is not None:
            measured = _inputs(disturbances, "disturbances", labels.disturbance_names, 0)
        inputs = _side_by_side([inputs, measured])
        check_choices(inputs, self._model.layout.choices)
        if not isinstance(samples, int | np.integer) or not 1 <= samples <= MAX_CURVE:
            raise RollcastError(f"samples must be from 1 to {MAX_CURVE}, not {samples!r}")
        if len(inputs) > MAX_CURVE:
            raise RollcastError(f"a static curve is limited to {MAX_CURVE:,} points")
        steps = self._model.layout.span + 1
        settling = LONG
        if self.verdict and self.verdict.effects and self.validation:
            settling = self.verdict.settling_steps(self.validation.horizon, self._step_time or 1.0)
        with on_device(self._device), jax.enable_x64(True):
            found = steady_states(self._forecaster, inputs, int(samples), settling)
        held = np.repeat(inputs, steps, axis=0)
        self._flag_if_outside(
            Episode(np.tile(usual_states[0], (len(held) + 1, 1)), held),
            steps - 1,
            "this curve goes",
        )
        return found[stream(0, "curve").permutation(len(found))]

    def linearize(
        self,
        state: Given | None = None,
        action: Given | None = None,
        disturbance: Given | None = None,
    ) -> "control.StateSpace":
        """Linearise the model's mean about a point that is held steady.

        Whatever is not given or found is at the logs' mean. If the model cannot rest at the point,
        a `RollcastWarning` says which point is used.

        Args:
            state: The steady state. Given alone, it is taken with the action that holds it.
            action: The steady action. Given alone, it is taken with the state that it holds.
            disturbance: The steady values of the measured disturbances.

        Returns:
            A discrete-time python-control system, of deviations from that point. Its inputs are
            the actions, then the disturbances. Dead times are among its states, and `dt` is in the
            unit of the logs' time.

        Raises:
            RollcastError: If the model has no input, or a vector has the wrong size or names, or is
                not finite.

        Examples:
            >>> model = rollcast.load_model("tank-model")  # from the example of fit
            >>> system = model.linearize(state=[25.0])
            >>> print(f"{system.dcgain():.1f}")
            0.5
        """
        import control  # late: it takes a second

        labels, layout = self._labels, self._model.layout
        if not layout.n_action:
            raise RollcastError("this model has no input, and python-control's systems need one")
        states, inputs = self._model.usual
        x = states[0]
        u, d = np.split(inputs[0], [len(self.action_names)])
        if state is not None:
            x = as_vector(state, "state", labels.state_names)
        if action is not None:
            u = as_vector(action, "action", labels.chosen_names)
        if disturbance is not None:
            d = as_vector(disturbance, "disturbance", labels.disturbance_names)
        with on_device(self._device), jax.enable_x64(True):
            steady = Point(x, np.append(u, d))
            if (state is None) != (action is None):
                steady = self._at_rest(steady, finds_action=action is None)
            linear = linearise(self._model, *steady)
        A, B, C = with_dead_times(linear, layout.delays)
        # python-control keeps the full stop for a signal of a subsystem.
        ins = [name.replace(".", "_") for name in layout.action_names]
        outs = [name.replace(".", "_") for name in layout.state_names]
        D, feedthrough = np.zeros((len(outs), len(ins))), feedthrough_of(self._forecaster)
        if feedthrough is not None:
            A, B, C, D = same_row.with_feedthrough(A, B, C, feedthrough.T)
        return control.ss(A, B, C, D, self._step_time or 1, inputs=ins, outputs=outs)

    def _at_rest(self, start: Point, finds_action: bool, tolerance: float = 0.1) -> Point:
        """Return the steady point that has the state of `start`, or else its action.

        It warns if the state misses by more than `tolerance` standard deviations of the logs.
        """
        model, layout = self._model, self._model.layout
        # A linear model is the same everywhere, and a discrete action has no value between.
        if model.is_linear or (finds_action and (layout.choices or not self.action_names)):
            return start
        found = at_rest(model, start, finds_action)
        if found is None:
            missing = "action" if finds_action else "state"
            cause = "no action holds this state" if finds_action else "this action holds no state"
            warn(
                f"in the model {cause} steady, so it is linearised at the logs' mean {missing}; "
                f"give {missing}= to choose another"
            )
            return start
        miss = np.abs(found.state - start.state) / model.usual[0][1]
        if finds_action and miss.max() > tolerance:
            pairs = zip(self.state_names, found.state, strict=True)
            nearest = ", ".join(f"{name} = {value:.4g}" for name, value in pairs)
            warn(
                "in the model no action holds this state steady, so it is linearised at the "
                f"nearest that can be held: {nearest}"
            )
        steps = layout.span + 1
        held = Episode(np.tile(found.state, (steps + 1, 1)), np.tile(found.inputs, (steps, 1)))
        self._flag_if_outside(held, layout.span, "this steady point is")
        return found

    def _checked(
        self, states: Given, actions: Given, disturbances: Given | None
    ) -> tuple[Float[np.ndarray, "rows state"], Float[np.ndarray, "steps input"]]:
        """Return the states, and the actions beside the disturbances, as checked tables."""
        labels, measured = self._labels, self.disturbance_names
        states = as_columns(states, "states", labels.state_names, gaps=True)
        if len(self.state_names) > 1 and states.shape == (len(self.state_names), 1):
            states = states.T  # one state, given flat
        check_columns(states, "states", self.state_names)
        if np.isnan(states[-LONGEST_PAST:]).all():
            raise RollcastError("states has no reading to start from")
        if measured and disturbances is None:
            raise RollcastError(
                f"this model needs disturbances=, the values of {', '.join(measured)}"
            )
        if disturbances is not None and not measured:
            raise RollcastError("this model was fitted with no --disturbance")
        past = len(states) - 1
        parts = []
        if self.action_names or not measured:
            parts.append(_inputs(actions, "actions", labels.chosen_names, past))
        if disturbances is not None:
            parts.append(_inputs(disturbances, "disturbances", labels.disturbance_names, past))
        inputs = _side_by_side(parts)
        check_choices(inputs[~np.isnan(inputs)], self._model.layout.choices)
        return states, inputs

    def _flag_if_outside(
        self, path: Episode, past: int, subject: str, most_rows: int = 20_000
    ) -> None:
        """Warn if `path` leaves the data after its `past`. A long one is thinned to `most_rows`."""
        layout = self._model.layout
        rows = thinned(np.arange(past, len(path)) + 1, most_rows)
        inputs = self._model.inputs_of(Record([path]).windows(rows, layout.span + 1))
        excess = np.nan_to_num(self._model.support.excess(inputs)).max(axis=0)
        if excess.max() > FAR_OUTSIDE:
            warn(
                f"{subject} outside the data: {feature_names(layout)[excess.argmax()]} is "
                f"up to {excess.max():.1f} standard deviations beyond anything the model has seen"
            )


def _check_sampling(samples: object, seed: object, noise: object) -> None:
    if noise not in get_args(Noise):
        raise RollcastError(f"noise must be independent or smooth, not {noise!r}")
    if not isinstance(samples, int | np.integer) or not 1 <= samples <= MAX_SAMPLES:
        raise RollcastError(f"samples must be from 1 to {MAX_SAMPLES}, not {samples!r}")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise RollcastError(f"seed must be a whole number from 0, not {seed!r}")


def _side_by_side(parts: list[np.ndarray]) -> Float[np.ndarray, "steps input"]:
    """Return the actions, beside the disturbances if there are any."""
    if len(parts[0]) != len(parts[-1]):
        raise RollcastError(
            f"actions has {len(parts[0])} rows, but disturbances has {len(parts[-1])}"
        )
    return np.hstack(parts)


def _inputs(
    given: Given, role: str, names: tuple[str, ...], past: int
) -> Float[np.ndarray, "steps input"]:
    """Return actions or disturbances as a table. Only those of the `past` may be unknown."""
    table = as_columns(given, role, names, gaps=True) if names else as_table(given, role)[:, :0]
    check_columns(table, role, names)
    if len(table) <= past:
        raise RollcastError(
            f"{role} has {len(table)} rows; it needs {past} between the states, "
            "then one for each step ahead"
        )
    as_table(np.vstack([np.nan_to_num(table[:past]), table[past:]]), role)
    return table


def load_model(folder: str | os.PathLike[str]) -> Model:
    """Load the model of a saved run. Nothing that the run names is imported or executed.

    Args:
        folder: A run saved by `fit`, `learn` or `train`, by this release or an earlier one.

    Returns:
        The model, ready to forecast.

    Raises:
        RollcastError: If the folder is not a saved run, holds no model yet, is damaged, or was
            saved by a later release.

    Examples:
        >>> model = rollcast.load_model("tank-model")  # from the example of fit
        >>> model.state_names
        ('level',)
    """
    run = RunStore.saved(folder)
    with on_device(None):
        model = run.forecaster()
    return Model(model, run.manifest.noise, run.manifest)
