"""PILCO's step: exact moments through an RBF policy, its squashing and a squared-exponential GP.

The source is Deisenroth, Fox and Rasmussen (2015), and the equations are in `closed_forms`. Each
stage's moments are exact, but its output is then taken to be Gaussian. Variances here are small
differences of large sums, so it needs float64.
"""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.controllers.controller import Controller
from rollcast.controllers.policies import Feedback, Rbf
from rollcast.core.protocols import Step
from rollcast.core.scaling import Turns
from rollcast.simulation.gaussian.belief import Gaussian
from rollcast.simulation.gaussian.closed_forms import gaussian_bases, sines
from rollcast.simulation.gradients import Relaxation
from rollcast.simulation.simulator import Simulator
from rollcast.systems.gp.regressor import GaussianProcess
from rollcast.systems.lag_model import LagModel

Rows = Int[np.ndarray, " _"]  # the places of some variables in a joint Gaussian


class Moments(eqx.Module):
    """Moment matching. Each stage appends its outputs to one joint Gaussian, at first the state's.

    The settings are checked beforehand for the policy and the model that it needs.
    """

    heeds_termination: ClassVar[bool] = False

    def noise(
        self, simulator: Simulator, key: PRNGKeyArray, relaxation: Relaxation | None
    ) -> Float[Array, " horizon"]:
        """Return the jitter as a standard deviation before the squashing, where that is exact."""
        return jnp.full(simulator.horizon, 0.0 if relaxation is None else relaxation.jitter)

    def joint(
        self,
        simulator: Simulator,
        policy: Controller,
        state: Gaussian,
        step: Step,
        noise: Float[Array, ""],
    ) -> Gaussian:
        model = simulator.model
        assert isinstance(model, LagModel)
        assert isinstance(policy, Feedback)

        # Recomputed in the backward pass: a step holds a points × points matrix for each pair.
        @jax.checkpoint
        def advance(policy: Feedback, state: Gaussian) -> Gaussian:
            joint, features = _unrolled(state, model.layout.turns)
            joint, action = _with_action(joint, features, policy, noise, step)
            joint, after = _with_next_state(joint, np.append(features, action), model)
            return joint.part(np.concatenate([np.arange(len(state.mean)), action, after]))

        return advance(policy, state)


def _unrolled(state: Gaussian, turns: Turns) -> tuple[Gaussian, Rows]:
    """Append each angle's cosine and sine. The rows are those of the features that replace it."""
    angles = np.flatnonzero(turns)
    plain = np.flatnonzero(np.equal(turns, 0))
    if not len(angles):
        return state, plain
    phases = jnp.repeat(jnp.array([jnp.pi / 2, 0], state.mean.dtype), len(angles))
    joint = state.joined(*sines(state, _selection(state, np.tile(angles, 2)), phases))
    return joint, np.append(plain, _last_rows(joint, len(phases)))


def _with_action(
    joint: Gaussian, features: Rows, policy: Feedback, jitter: Float[Array, ""], step: Step
) -> tuple[Gaussian, Rows]:
    """Append the RBF network's output u, then sin u and sin 3u, and then the action.

    The action is (9 sin u + sin 3u) / 8, scaled to its bounds. The rows are the action's.
    """
    rbf = policy.network
    assert isinstance(rbf, Rbf)
    inputs, bounds = jax.lax.stop_gradient((policy.inputs, policy.bounds))
    n_action = len(rbf.bias)
    dtype = joint.mean.dtype

    clock = inputs.clock(step, dtype)
    standardising = _selection(joint, features) / inputs.scaler.scale[:, None]
    standardising = jnp.pad(standardising, ((0, len(clock)), (0, 0)))
    z = joint.mapped(standardising, jnp.append(-inputs.scaler.mean / inputs.scaler.scale, clock))
    centres = jnp.repeat(rbf.centres.T[None], n_action, axis=0)
    precisions = jnp.repeat(jnp.exp(-2 * rbf.log_length)[None], n_action, axis=0)
    u, jacobian = gaussian_bases(z, centres, precisions, rbf.weights.T)
    offset = rbf.bias - rbf.bases(jnp.zeros_like(z.mean)) @ rbf.weights
    u = Gaussian(u.mean + offset, u.covariance + jitter**2 * jnp.eye(n_action, dtype=dtype))
    joint = joint.joined(u, jacobian @ standardising)

    of_u = _selection(joint, _last_rows(joint, n_action))
    phases = jnp.zeros(2 * n_action, dtype)
    joint = joint.joined(*sines(joint, jnp.vstack([of_u, 3 * of_u]), phases))
    sin_u, sin_3u = jnp.split(_selection(joint, _last_rows(joint, 2 * n_action)), 2)
    half_range = 0.5 * (bounds[1] - bounds[0])
    return _with_linear(joint, half_range[:, None] * (9 * sin_u + sin_3u) / 8, bounds.mean(axis=0))


def _with_next_state(joint: Gaussian, features: Rows, model: LagModel) -> tuple[Gaussian, Rows]:
    """Append the GP's output, and then the next state, whose rows are returned.

    A GP's mean is a sum of Gaussian bases. Its variance is the prior's and the noise's, less a
    quadratic form in the same bases.
    """
    assert isinstance(model.regressor, GaussianProcess)
    posterior = model.regressor.outputs
    prior = posterior.covariance
    n_state = model.layout.n_state
    lengths = jnp.exp(prior.log_length[:, 0])
    prior_variance = prior.variances[:, 0]

    standardising = _selection(joint, features) / model.inputs.scale[:, None]
    offset = jnp.asarray(-model.inputs.mean / model.inputs.scale)
    x = joint.mapped(standardising, offset)
    root = prior_variance[:, None, None] * posterior.root
    y, jacobian = gaussian_bases(
        x,
        centres=posterior.support[:, 0] * lengths[:, None],
        precisions=lengths**-2,
        weights=prior_variance[:, None] * posterior.weights,
        explaining=root.swapaxes(1, 2) @ root,
    )
    noise_variance = jax.vmap(lambda covariance: covariance.embed(x.mean[None])[1][0])(prior)
    y = Gaussian(y.mean, y.covariance + jnp.diag(prior_variance + noise_variance))
    joint = joint.joined(y, jacobian @ standardising)

    change = model.outputs.scale[:, None] * _selection(joint, _last_rows(joint, n_state))
    shift = jnp.asarray(model.outputs.mean)
    if model.base is not None:
        change += jnp.pad(model.base.T @ standardising, ((0, 0), (0, n_state)))
        shift += offset @ model.base
    return _with_linear(joint, _selection(joint, np.arange(n_state)) + change, shift)


def _with_linear(
    joint: Gaussian, matrix: Float[Array, "new size"], offset: Float[Array, " new"]
) -> tuple[Gaussian, Rows]:
    """Append matrix x + offset, and return its rows too."""
    joint = joint.joined(joint.mapped(matrix, offset), matrix)
    return joint, _last_rows(joint, len(offset))


def _selection(joint: Gaussian, rows: Rows) -> Float[Array, "rows size"]:
    """Return the matrix that picks these variables out of the joint."""
    return jnp.eye(len(joint.mean), dtype=joint.mean.dtype)[rows]


def _last_rows(joint: Gaussian, count: int) -> Rows:
    return np.arange(len(joint.mean) - count, len(joint.mean))
