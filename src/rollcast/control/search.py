"""Gradient policy search: Adam from several starts, each stopped once it stalls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.protocols import Policy
from rollcast.core.seeds import key_from
from rollcast.core.trees import stack, take
from rollcast.propagation.scenario import Outcome, Propagation, Scenario

CHECK_EVERY = 25  # Adam steps
PATIENCE = 3  # checks
PROGRESS = 0.002  # the least gain that counts, as a share of the return's size
FINAL_RATE_SHARE = 0.1

# A short memory for the second moment: gradients change size a thousandfold during a search.
_ADAM = optax.scale_by_adam(b1=0.8, b2=0.95, eps=1e-12)


@dataclass(frozen=True)
class Rated:
    policy: Policy
    value: float  # the expected return in the model


@eqx.filter_jit
def simulate(
    propagation: Propagation, scenario: Scenario, policy: Policy, key: PRNGKeyArray
) -> Outcome:
    return propagation.simulate(scenario, policy, key)


def rate(propagation: Propagation, scenario: Scenario, policy: Policy, key: PRNGKeyArray) -> Rated:
    value = float(np.asarray(simulate(propagation, scenario, policy, key).rewards).sum(axis=1).mean())
    return Rated(policy, value if np.isfinite(value) else -np.inf)


def search(
    propagation: Propagation,
    scenario: Scenario,
    starts: Sequence[Policy],
    steps: int,
    learning_rate: float,
    rng: np.random.Generator,
    advance: Callable[[int], None] = lambda steps: None,
) -> Rated:
    """The best policy met. All are rated on the same noise, which none was trained on."""
    rating_key = key_from(rng)
    checks = -(-steps // CHECK_EVERY)
    cosine = 0.5 + 0.5 * np.cos(np.linspace(0, np.pi, checks * CHECK_EVERY))
    rates = learning_rate * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine)
    rates[steps:] = 0

    bests = [rate(propagation, scenario, policy, rating_key) for policy in starts]
    policies, state = stack(starts), stack([_initial_state(policy) for policy in starts])
    stalled = np.zeros(len(starts), int)
    for chunk in rates.astype(np.float32).reshape(checks, CHECK_EVERY):
        policies, state = _climb(propagation, scenario, policies, state, chunk, key_from(rng))
        for index, best in enumerate(bests):
            rated = rate(propagation, scenario, take(policies, index), rating_key)
            gained = rated.value - best.value > PROGRESS * abs(rated.value)
            stalled[index] = 0 if gained else stalled[index] + 1
            bests[index] = max(best, rated, key=lambda one: one.value)
        advance(CHECK_EVERY)
        if stalled.min() >= PATIENCE:
            break
    return max(bests, key=lambda one: one.value)


def _initial_state(policy: Policy) -> Any:
    shapes = jax.eval_shape(_ADAM.init, policy)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


@eqx.filter_jit
def _climb(
    propagation: Propagation,
    scenario: Scenario,
    policies: Policy,
    state: Any,
    rates: Float[Array | np.ndarray, " steps"],
    key: PRNGKeyArray,
) -> tuple[Policy, Any]:
    def update(policy: Policy, state: Any, rate: Array, key: Array) -> tuple[Policy, Any]:
        direction, state = _ADAM.update(propagation.ascent(scenario, policy, key), state)
        return jax.tree.map(lambda value, move: value + rate * move, policy, direction), state

    def step(carry: tuple[Policy, Any], inputs: tuple[Array, Array]) -> tuple[Any, None]:
        return jax.vmap(update, in_axes=(0, 0, None, None))(*carry, *inputs), None

    return jax.lax.scan(step, (policies, state), (rates, jax.random.split(key, len(rates))))[0]
