"""A fitted model as its user calls it."""

import os
from typing import get_args

import jax
import numpy as np
from jaxtyping import Float

from rollcast.core.devices import chosen_device, on_device
from rollcast.core.errors import RollcastError, warn
from rollcast.core.protocols import Window
from rollcast.core.seeds import key_from, stream
from rollcast.core.settings import Noise
from rollcast.data.episode import Episode, Given, as_columns, check_choices, check_columns
from rollcast.data.layout import Layout
from rollcast.data.windows import cut_windows
from rollcast.models.calibration.assessment import Assessment
from rollcast.models.dynamics import Dynamics
from rollcast.models.features import feature_names
from rollcast.models.replay import replay
from rollcast.runs.store import RunStore

FAR_OUTSIDE = 2.0  # standard deviations beyond the data's range
MAX_SAMPLES = 20_000
MAX_FORECAST_VALUES = 50_000_000


class Model:
    """NumPy in and out, in physical units. Made by `fit`, `load_model` or a `Learner`."""

    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    history: int  # the earlier steps that a forecast needs
    noise: Noise  # the default for forecasts
    validation: Assessment | None  # the scores of `fit` on held-out replays

    def __init__(
        self,
        dynamics: Dynamics,
        noise: Noise,
        validation: Assessment | None = None,
        labels: Layout | None = None,
    ) -> None:
        self._dynamics, self._device = dynamics, chosen_device()
        self._labels = labels or dynamics.layout
        self.validation = validation
        self.noise = noise
        self.state_names = dynamics.layout.state_names
        self.action_names = dynamics.layout.action_names
        self.history = dynamics.layout.history

    def forecast(
        self,
        states: Given,
        actions: Given,
        samples: int = 200,
        seed: int = 0,
        noise: Noise | None = None,
    ) -> Float[np.ndarray, "samples horizon state"]:
        """Sampled paths after `states`, the latest `history + 1` observed.

        `actions` has `history + horizon` rows, aligned with `states` from their first row.
        Data frames, series and dicts are matched by name; arrays are in the model's order.
        Angles continue from the last observed value, in their own unit and without wrapping.
        """
        states, actions = self._checked(states, actions)
        kind = self.noise if noise is None else noise
        if kind not in get_args(Noise):
            raise RollcastError(f"noise must be independent or smooth, not {noise!r}")
        if not isinstance(samples, int | np.integer) or not 1 <= samples <= MAX_SAMPLES:
            raise RollcastError(f"samples must be from 1 to {MAX_SAMPLES}, not {samples!r}")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise RollcastError(f"seed must be a whole number from 0, not {seed!r}")
        if samples * len(actions) * states.shape[1] > MAX_FORECAST_VALUES:
            raise RollcastError(f"a forecast is limited to {MAX_FORECAST_VALUES:,} values")

        def for_each_sample(rows: np.ndarray) -> jax.Array:
            return jax.device_put(np.repeat(rows[None], samples, axis=0))

        with on_device(self._device), jax.enable_x64(True):
            start = Window(for_each_sample(states), for_each_sample(actions[: self.history]))
            planned, key = for_each_sample(actions[self.history :]), key_from(stream(int(seed), ""))
            paths = np.array(replay(self._dynamics, start, planned, kind, key))
        self._flag_if_outside(Episode(np.vstack([states, np.median(paths, axis=0)]), actions))
        return paths

    def _checked(
        self, states: Given, actions: Given
    ) -> tuple[Float[np.ndarray, "rows state"], Float[np.ndarray, "steps action"]]:
        states = as_columns(states, "states", self._labels.state_names)
        actions = as_columns(actions, "actions", self._labels.action_names)
        if self.history == 0 and states.shape == (len(self.state_names), 1):
            states = states.T  # one state, given flat
        check_columns(states, "states", self.state_names)
        check_columns(actions, "actions", self.action_names)
        check_choices(actions, self._dynamics.layout.choices)
        if len(states) != self.history + 1:
            raise RollcastError(
                f"states has {len(states)} rows; with history {self.history} the model "
                f"takes the latest {self.history + 1}"
            )
        if len(actions) <= self.history:
            raise RollcastError(
                f"actions has {len(actions)} rows; it needs the history's {self.history}, "
                "then one for each step ahead"
            )
        return states, actions

    def _flag_if_outside(self, path: Episode) -> None:
        layout = self._dynamics.layout
        inputs = self._dynamics.inputs_of(cut_windows([path], layout.history + 1))
        excess = self._dynamics.support.excess(inputs).max(axis=0)
        if excess.max() > FAR_OUTSIDE:
            warn(
                f"this forecast goes outside the data: {feature_names(layout)[excess.argmax()]} is "
                f"up to {excess.max():.1f} standard deviations beyond anything the model has seen"
            )


def load_model(folder: str | os.PathLike[str]) -> Model:
    """The model of a saved run. Nothing that the run names is imported or executed."""
    run = RunStore.saved(folder)
    return Model(run.model(), run.manifest.noise, run.manifest.validation, run.manifest.labels)
