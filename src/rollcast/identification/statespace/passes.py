"""Passes of the filter for state-space forms. Call inside `jax.enable_x64`."""

from dataclasses import replace

import numpy as np

from rollcast.data.series import Series
from rollcast.identification.passes import Causes, Pass, Runner
from rollcast.identification.statespace.states import widened
from rollcast.systems.dynamics import Dynamics
from rollcast.systems.statespace.form import InnovationsForm

AWAY = 30.0  # standard deviations of a state


class FormRunner(Runner):
    """For forms of the shape of `like`. The states of its passes are x alone, without e.

    Linear models of many orders are tried. Their states are padded to a multiple of 4, so that they
    share a few compiled programs. Units would cost too much to pad.
    """

    def __init__(self, series: Series, like: InnovationsForm) -> None:
        super().__init__(series)
        self._order = like.order
        self._extra = -like.order % 4 if like.is_linear else 0
        numbered = like.with_theta(np.arange(1.0, like.n_theta + 1))
        self._places = np.flatnonzero(widened(numbered, self._extra).theta)  # in the padded θ

    def run(self, dynamics: Dynamics, causes: Causes | None = None) -> Pass:
        assert isinstance(dynamics, InnovationsForm)
        padded = widened(dynamics, self._extra)
        done = super().run(padded, None if causes is None else self._places[causes])
        return done._replace(states=done.states[:, : self._order])


class RunawayTest:
    """Tells whether a form of the shape of `like` runs away with no reading to hold it.

    A filter can hide a mode that is unstable but barely read.
    """

    def __init__(self, series: Series, like: InnovationsForm) -> None:
        self._runner = FormRunner(replace(series, seen=series.seen & series.first[:, None]), like)

    def __call__(self, form: InnovationsForm) -> bool:
        return not np.abs(self._runner.run(form).states).max() < AWAY
