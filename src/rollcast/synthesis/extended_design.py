"""Designs the extended Kalman filter of a learned model, with loads that leave no steady error."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Array, Float

from rollcast.core.loops import quickly_compiled
from rollcast.core.riccati import solve_lq
from rollcast.core.scaling import Values
from rollcast.core.trees import cast
from rollcast.estimation.extended import ExtendedEstimator
from rollcast.synthesis.design_model import DesignModel
from rollcast.synthesis.estimator_design import LEAST_NOISE, load_directions
from rollcast.systems.linearisation import state_behind, typical_state
from rollcast.systems.loaded import Loaded
from rollcast.systems.posterior import Posterior
from rollcast.systems.tangent import tangent_of

Matrix = Float[np.ndarray, "_ _"]


@dataclass(frozen=True, eq=False)
class LoadedDesign:
    """The posterior's mean with its loads, and what follows from it at the design point."""

    model: DesignModel
    posterior: Posterior
    linearises: bool = False  # whether the mean's tangent at that point is to stand for it

    def estimator(self, speed: float, doubt: float, recovery: float) -> ExtendedEstimator:
        """Return the filter whose loads wander at this `speed`.

        It takes each sensor to have `doubt` times as much noise again. That slows it down where
        the model's own noise, which was fitted to foretell the next reading, would make it hasty.
        And it takes the actions to have white noise of `recovery` times the loads' steps, which
        brings back the margins of state feedback (loop transfer recovery: Doyle and Stein, 1979).

        Raises:
            numpy.linalg.LinAlgError: The readings cannot show the state and the loads.
        """
        system, z, u, (A, B, Q, C, R) = self._at_the_point
        order, n_action = system.size - len(C), self.model.n_action
        of_loads = self.model.wander(speed) ** 2 * (1 + doubt**2)
        wander = np.r_[np.full(order, 1e-12), np.full(len(C), of_loads)]
        newton = np.linalg.pinv(np.vstack([(A - np.eye(len(A)))[:order], C]), 1e-9)
        is_first = np.array([system.columns.index(action) for action in range(n_action)])
        input_variance = recovery**2 * of_loads * np.sum(np.square(system.on_channels), axis=0)
        Q = Q + np.diag(wander) + B * input_variance @ B.T
        added = (doubt * self.model.noise) ** 2
        return ExtendedEstimator(
            system=replace(system, wander=wander, least_noise=system.least_noise + added),
            state=z,
            action=u[is_first],
            covariance=solve_lq(A.T, C.T, Q, np.diag(R + added)).P,
            input_variance=input_variance,
            newton=newton,
            by_action=-(newton[:, :order] @ (B @ self._of_actions)[:order]).T,
            as_action=np.pad(np.asarray(system.on_channels)[:, is_first], ((order, 0), (0, 0))),
        )

    @cached_property
    def plant(self) -> tuple[Matrix, Matrix, Matrix]:
        """A, B and C without the loads or the delays. The actions are in their ranges."""
        system, _, _, (A, B, _, C, _) = self._at_the_point
        order, n_action = system.size - len(C), self.model.n_action
        units = (self.model.inputs[1] / np.asarray(system.inputs.scale))[:n_action]
        return A[:order, :order], B[:order] @ self._of_actions * units, C[:, :order]

    @property
    def _of_actions(self) -> Float[np.ndarray, "channel action"]:
        return np.equal.outer(self._at_the_point[0].columns, range(self.model.n_action)) * 1.0

    @cached_property
    def _at_the_point(
        self,
    ) -> tuple[Loaded, Float[np.ndarray, " z"], Float[np.ndarray, " u"], list[np.ndarray]]:
        """The system; z and the channels there; and A, B, Q, C and R."""
        model = self.model
        with jax.enable_x64(True):
            scaled = cast(self.posterior.rescaled(model.task.frame), np.float64)
            system = self._loaded(scaled)
            y, inputs = model.plant.reading, model.inputs[0]
            u = system.inputs.on_host(inputs)[list(system.columns)]
            reach = scaled.reach(y, inputs)
            x = state_behind(scaled, system.plant, system.readings.on_host(y), u, reach)
            at = typical_state(system.plant, x, u) if model.in_motion else x
            if self.linearises:
                system = replace(system, plant=tangent_of(system.plant, at, u), is_linear=True)
            z, sloped_at = np.pad([x, at], ((0, 0), (0, len(y))))
            return system, z, u, [np.asarray(part) for part in _linearised(system, sloped_at, u)]

    def _loaded(self, scaled: Posterior) -> Loaded:
        model, plant, (readings, inputs) = self.model, scaled.mean, scaled.scalers
        n_input, n_state = len(model.delays), scaled.layout.n_state
        lags = range(plant.input_lags + 1)
        on_actions, on_readings = load_directions(model.slow_gains, float(model.authority.max()))
        on_inputs = np.pad(on_actions.T, ((0, 0), (0, n_input - model.n_action)))
        return Loaded(
            plant=plant,
            readings=readings,
            inputs=inputs,
            columns=tuple(range(n_input)) * len(lags),
            delays=tuple(delay + lag for lag in lags for delay in model.delays),
            turns=scaled.layout.turns,
            is_linear=scaled.is_linear and not scaled.layout.angles,
            on_channels=np.tile(on_inputs * model.inputs[1] / inputs.scale, len(lags)),
            on_readings=on_readings.T,
            wander=np.zeros(plant.size + n_state),
            least_noise=np.full(n_state, LEAST_NOISE**2),
        )


@quickly_compiled
def _linearised(system: Loaded, z: Float[Array, " z"], u: Float[Array, " u"]) -> tuple[Values, ...]:
    (_, A, B, Q, _), (_, C, R, *_) = system.linearised_f(z, u), system.linearised_h(z)
    return A, B, Q, C, R
