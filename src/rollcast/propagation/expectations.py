"""An objective's expected rewards under Gaussian beliefs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float, Int

from rollcast.core.scaling import wrap
from rollcast.propagation.belief import Gaussian, sigma_points
from rollcast.propagation.scenario import Scenario
from rollcast.tasks.rewards import TargetReward

PROBIT = 1.7  # sigmoid(1.7 x) is close to Φ(x)


def expected_rewards(
    scenario: Scenario, joints: Gaussian, softness: float, heed_termination: bool
) -> Float[Array, " horizon"]:
    """`joints` are over each step's state, action and next state."""
    objective, n_state = scenario.objective, scenario.starts.state.shape[-1]
    steps = jnp.arange(scenario.horizon)
    rewards = jax.vmap(lambda joint, step: _reward(scenario, joint, step))(joints, steps)
    if not heed_termination or not objective.can_end:
        return rewards
    after = jax.vmap(lambda joint: joint.part(np.arange(-n_state, 0)))(joints)

    def inside(margin: Callable[[Array], Array], blur: float) -> Float[Array, "horizon side"]:
        def at(state: Gaussian) -> Array:
            slopes = jax.jacfwd(lambda x: jnp.ravel(margin(x)))(state.mean)
            variance = jnp.maximum(jnp.sum(slopes @ state.covariance * slopes, axis=1), 0)
            return log_ndtr(jnp.ravel(margin(state.mean)) / jnp.sqrt(variance + blur**2 + 1e-12))

        return jax.vmap(at)(after)

    sides = [inside(margin, PROBIT * softness) for margin in objective.margins]
    if (ending := objective.ending) is not None:
        sides.append(inside(lambda state: ending.logits(state, bool(softness)), PROBIT))
    # A belief is not cut off at a limit, so those who crossed it are still in the later ones.
    going_on = jnp.exp(jax.lax.cummin(jnp.concatenate(sides, axis=1)).sum(axis=1))
    return objective.weighted(rewards, jnp.concatenate([jnp.ones_like(going_on[:1]), going_on]))


def target_expectation(reward: TargetReward, state: Gaussian) -> Float[Array, ""]:
    """The exponential reward's closed form."""
    root = jnp.sqrt(reward.weights).astype(state.mean.dtype)
    error = root * wrap(state.mean - reward.target, reward.turns)
    factor = jnp.linalg.cholesky(jnp.eye(len(root)) + root[:, None] * state.covariance * root)
    solved = jax.scipy.linalg.solve_triangular(factor, error, lower=True)
    return jnp.expm1(-0.5 * solved @ solved - jnp.log(jnp.diagonal(factor)).sum())


def _reward(scenario: Scenario, joint: Gaussian, step: Int[Array, ""]) -> Float[Array, ""]:
    reward, n_state = scenario.objective.reward, scenario.starts.state.shape[-1]
    if isinstance(reward, TargetReward):
        return target_expectation(reward, joint.part(np.arange(-n_state, 0)))
    standard, weights = sigma_points(len(joint.mean), joint.mean.dtype)
    state, action, after = jnp.split(joint.at(standard), [n_state, len(joint.mean) - n_state], 1)
    action = jnp.clip(action, *scenario.bounds)
    return weights @ jax.vmap(reward, in_axes=(0, 0, 0, None))(state, action, after, step)
