"""Subspace models as filter banks: the bank is their predictor, which is learned from the logs."""

from dataclasses import replace
from functools import cache

import jax
import numpy as np
from jaxtyping import Float, Int

from rollcast.core.riccati import solve_lq
from rollcast.core.scaling import Scaler
from rollcast.core.trees import stack
from rollcast.identification.arx import affordable_lags, regressed
from rollcast.identification.banks.cascades import OFFSET_PRIOR
from rollcast.identification.banks.field import BankFit, BankFits, Field, noise_root, started
from rollcast.identification.banks.regression import WIDTHS, Regression
from rollcast.identification.problem import FitProblem
from rollcast.identification.statespace.assembly import coverage_of
from rollcast.identification.statespace.subspace import affine, open_loop_states, states_by_weight
from rollcast.systems.banks.filters import Bank
from rollcast.systems.banks.model import BankModel
from rollcast.systems.statespace.model import StateSpace

MAX_LAGS, MAX_REGRESSORS = 40, 320  # of the ARX predictor that the states are drawn from


class Subspaces:
    """The states that the logs show without each fold, which serve every order."""

    def __init__(self, problem: FitProblem) -> None:
        self._field = field = problem.shared(Field)
        self._delays = field.delays(same_row=False)
        self._series = series = field.series.delayed(self._delays)
        self._signals = np.hstack([series.y, series.u])
        self._lags = affordable_lags(
            series, min(MAX_LAGS, MAX_REGRESSORS // self._signals.shape[1])
        )
        self._states = cache(self._states_without)

    def fitted(self, kind: str, order: int) -> BankFits | None:
        """Returns the fits of one order, or None if the logs do not afford so many states."""
        if order > self._lags * self._series.y.shape[1]:
            return None
        by_fold = [self._fit(order, fold) for fold in range(len(self._field.held))]
        whole, fits = self._fit(order, None), [fit for fit in by_fold if fit]
        if whole is None or len(fits) < len(by_fold):
            return None
        return BankFits(f"{kind} of order {order}", fits, lambda: whole)

    def as_state_space(self, model: BankModel) -> StateSpace:
        """Returns the model as a posterior that a controller can be designed on."""
        field, survey = self._field, self._field.survey
        order, history = model.bank.order, max(field.past, *self._delays, 0)
        inputs, support = coverage_of(survey, self._series, self._series.counts)
        return StateSpace(
            members=stack([model.equations(draw) for draw in range(len(model.weights))]),
            fits=1,
            readings=Scaler(*jax.device_put(tuple(survey.readings))),
            actions=Scaler(*jax.device_put(tuple(survey.actions))),
            ranges=jax.device_put(survey.series.ranges),
            curvature=jax.device_put(np.zeros(survey.layout.n_state)),
            layout=replace(survey.layout, order=order, delays=self._delays, history=history),
            inputs=inputs,
            support=support,
        )

    def _states_without(self, fold: int | None) -> Float[np.ndarray, "rows order"]:
        series = self._series if fold is None else self._series.counting(~self._field.held[fold])
        under_feedback = self._field.validation.under_feedback
        return (states_by_weight if under_feedback else open_loop_states)(series, self._lags)

    def _predictor(
        self, x: Float[np.ndarray, "all order"], rows: Int[np.ndarray, " rows"]
    ) -> Float[np.ndarray, "feature order"]:
        """Returns what takes [x, y, u, 1] to the next x: the steady Kalman filter of A, B and C.

        A regression on those four would often be unstable. And a mode that the inputs hardly
        excited may come out unstable in a stable plant, so it is mirrored in the unit circle.
        """
        series, order, ones = self._series, x.shape[1], np.ones((len(rows), 1))
        now, after, inputs = x[rows], x[rows + 1], np.hstack([series.u[rows], ones])
        C, offset = np.split(regressed(np.hstack([now, ones]), series.y[rows]), [order])
        v = series.y[rows] - now @ C - offset
        # Under feedback the inputs tell of the noise, so it is among the regressors.
        A, B, _ = np.split(regressed(np.hstack([now, inputs, v]), after), [order, -v.shape[1]])
        poles, modes = np.linalg.eig(A)
        if self._field.is_stable and np.abs(poles).max() > 1:
            mirrored = poles / np.maximum(np.abs(poles), 1) ** 2
            A = (modes * mirrored @ np.linalg.inv(modes)).real
            B = regressed(np.hstack([inputs, v]), after - now @ A)[: len(B)]
        w = after - now @ A - inputs @ B
        noise = np.cov(np.hstack([w, v]).T) + 1e-12 * np.eye(order + v.shape[1])
        K, _ = solve_lq(A, C, noise[:order, :order], noise[order:, order:], noise[:order, order:])
        return np.vstack([A - C @ K, K, B[:-1], B[-1] - offset @ K])

    def _fit(self, order: int, fold: int | None) -> BankFit | None:
        field, x = self._field, self._states(fold)[:, :order]
        rows = np.flatnonzero(field.usable(settling=self._lags))
        if fold is not None:
            rows = rows[~field.held[fold][rows + 1]]
        ones, y = np.ones((len(rows), 1)), self._series.y[rows + 1]
        try:
            block, drive = np.split(self._predictor(x, rows), [order])
        except np.linalg.LinAlgError:  # a pole on the unit circle, or one that nothing reads
            return None
        columns = tuple(range(len(self._delays)))
        bank = Bank(columns, self._delays, block, affine(drive), drive, drive[:1])
        bank = started(bank, x[rows], self._signals[rows])

        features = np.hstack([x[rows + 1], ones])
        regression = Regression(features, y, np.diag([*[1.0] * order, OFFSET_PRIOR]), [])
        errors = y - features @ regression.estimate(-1, WIDTHS[0])
        shape = BankModel(
            bank,
            inner=np.zeros((order + 1, 0)),
            weights=np.zeros((1, order + 1, y.shape[1])),
            root=noise_root(errors),
            load=np.zeros((2, y.shape[1])),
            limits=field.limits(is_linear=True),
        )
        return BankFit(shape, regression, -1)
