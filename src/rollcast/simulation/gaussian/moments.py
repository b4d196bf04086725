"""PILCO's step: exact moments through an RBF policy, its squashing and a squared-exponential GP.

Variances here are small differences of large sums, so it needs float64.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.scaling import Turns
from rollcast.simulation.gaussian.belief import Gaussian
from rollcast.simulation.gaussian.closed_forms import gaussian_bases, sines
from rollcast.simulation.gradients import Relaxation
from rollcast.simulation.simulator import Simulator


class Moments(eqx.Module):
    """Each stage appends its outputs to one joint Gaussian, which starts as the state."""

    heeds_termination: ClassVar[bool] = False

    def noise(self, simulator: Simulator, key: PRNGKeyArray, relaxation: Relaxation | None) -> Any:
        """The jitter is a variance before the squashing, where its moments are exact."""
        return jnp.full(simulator.horizon, relaxation.jitter if relaxation else 0.0)

    def joint(
        self, simulator: Any, policy: Any, state: Gaussian, step: Int[Array, ""], noise: Array
    ) -> Gaussian:
        # Recomputed in the backward pass: a step holds a points × points matrix for each pair.
        @jax.checkpoint
        def advance(policy: Any, state: Gaussian) -> Gaussian:
            joint, features = _unrolled(state, simulator.model.layout.turns)
            joint, action = _with_action(joint, features, policy, noise, step)
            joint, after = _with_next_state(joint, np.append(features, action), simulator.model)
            return joint.part(np.concatenate([np.arange(len(state.mean)), action, after]))

        return advance(policy, state)


Rows = Int[np.ndarray, " _"]


def _picking(joint: Gaussian, rows: Rows) -> Float[Array, "rows size"]:
    return jnp.eye(len(joint.mean), dtype=joint.mean.dtype)[rows]


def _last(joint: Gaussian, count: int) -> Rows:
    return np.arange(len(joint.mean) - count, len(joint.mean))


def _with_linear(
    joint: Gaussian, matrix: Float[Array, "new size"], offset: Float[Array, " new"]
) -> tuple[Gaussian, Rows]:
    joint = joint.joined(joint.mapped(matrix, offset), matrix)
    return joint, _last(joint, len(offset))


def _unrolled(state: Gaussian, turns: Turns) -> tuple[Gaussian, Rows]:
    angles, plain = np.flatnonzero(turns), np.flatnonzero(np.equal(turns, 0))
    if not len(angles):
        return state, plain
    phases = jnp.repeat(jnp.array([jnp.pi / 2, 0], state.mean.dtype), len(angles))
    joint = state.joined(*sines(state, _picking(state, np.tile(angles, 2)), phases))
    return joint, np.append(plain, _last(joint, len(phases)))


def _with_action(
    joint: Gaussian, features: Rows, policy: Any, jitter: Float[Array, ""], step: Int[Array, ""]
) -> tuple[Gaussian, Rows]:
    (inputs, bounds), rbf = jax.lax.stop_gradient((policy.inputs, policy.bounds)), policy.network
    clock, count = inputs.clock(step, joint.mean.dtype), len(rbf.bias)
    matrix = _picking(joint, features) / inputs.scaler.scale[:, None]
    matrix = jnp.pad(matrix, ((0, len(clock)), (0, 0)))
    z = joint.mapped(matrix, jnp.append(-inputs.scaler.mean / inputs.scaler.scale, clock))
    shared = rbf.centres.T, jnp.exp(-2 * rbf.log_length)
    centres, precisions = (jnp.repeat(one[None], count, axis=0) for one in shared)
    raw, slope = gaussian_bases(z, centres, precisions, rbf.weights.T)
    offset = rbf.bias - rbf.bases(jnp.zeros_like(z.mean)) @ rbf.weights
    covariance = raw.covariance + jitter**2 * jnp.eye(count, dtype=raw.mean.dtype)
    joint = joint.joined(Gaussian(raw.mean + offset, covariance), slope @ matrix)

    once = _picking(joint, _last(joint, count))
    phases = jnp.zeros(2 * count, once.dtype)
    joint = joint.joined(*sines(joint, jnp.vstack([once, 3 * once]), phases))
    slow, fast = jnp.split(_picking(joint, _last(joint, 2 * count)), 2)
    half_range = 0.5 * (bounds[1] - bounds[0])
    return _with_linear(joint, half_range[:, None] * (9 * slow + fast) / 8, bounds.mean(axis=0))


def _with_next_state(joint: Gaussian, features: Rows, model: Any) -> tuple[Gaussian, Rows]:
    posterior, n_state = model.regressor.outputs, model.layout.n_state
    prior = posterior.covariance
    lengths, variance = jnp.exp(prior.log_length[:, 0]), prior.variances[:, 0]
    matrix = _picking(joint, features) / model.inputs.scale[:, None]
    offset = -model.inputs.mean / model.inputs.scale
    x, root = joint.mapped(matrix, offset), variance[:, None, None] * posterior.root
    y, slope = gaussian_bases(
        x,
        posterior.support[:, 0] * lengths[:, None],
        lengths**-2,
        variance[:, None] * posterior.weights,
        root.swapaxes(1, 2) @ root,
    )
    noise = jax.vmap(lambda one: one.embed(x.mean[None])[1][0])(prior)
    joint = joint.joined(
        Gaussian(y.mean, y.covariance + jnp.diag(variance + noise)), slope @ matrix
    )

    change = model.outputs.scale[:, None] * _picking(joint, _last(joint, n_state))
    shift = model.outputs.mean
    if model.base is not None:
        change += jnp.pad(model.base.T @ matrix, ((0, 0), (0, n_state)))
        shift += offset @ model.base
    return _with_linear(joint, _picking(joint, np.arange(n_state)) + change, shift)
