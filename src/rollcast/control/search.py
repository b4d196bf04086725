"""Gradient policy search: Adam from several starts, each stopped once it stalls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.control.policies import relative_rates
from rollcast.core.devices import in_threads, on_accelerator
from rollcast.core.protocols import Policy
from rollcast.core.seeds import key_from
from rollcast.core.trees import cast, stack, take, zeros_for
from rollcast.propagation.scenario import Outcome, Propagation, Scenario, Smoothing

CHECK_EVERY = 25  # Adam steps
PATIENCE = 3  # checks
PROGRESS = 0.002  # the least gain that counts, as a share of the return's size
FINAL_RATE_SHARE = 0.1
SMOOTHED_SHARE = 0.7  # of the steps
JITTER = 0.4
# How many steps back a gradient reaches, 1 / (1 − decay), at first and at last.
SHORTEST_REACH = (4.0, 8.0)
LONGEST_REACH = (0.25, 1.0)  # in horizons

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
    value = float(
        np.asarray(simulate(propagation, scenario, policy, key).rewards).sum(axis=1).mean()
    )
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
    """The best policy met. All are rated on the same noise, unsmoothed, and none trained on it."""
    rating_key = key_from(rng)
    schedule = _schedule(steps, learning_rate, len(starts), scenario.horizon, rng)
    bests = [rate(propagation, scenario, policy, rating_key) for policy in starts]
    # A GPU takes the restarts as one batch; a CPU, one to a thread.
    everyone = np.arange(len(starts))
    groups = [everyone] if on_accelerator() else np.split(everyone, len(starts))
    climbers = [stack([(starts[i], zeros_for(_ADAM.init, starts[i])) for i in g]) for g in groups]
    stalled = np.zeros(len(starts), int)

    def climb(check: int, key: PRNGKeyArray, index: int) -> list[Rated]:
        rates, smoothing = take(schedule, check)
        own = cast(
            jax.tree.map(lambda leaf: np.asarray(leaf)[:, groups[index]], smoothing), np.float32
        )
        policies, _ = climbers[index] = _climb(
            propagation, scenario, *climbers[index], rates, own, key
        )
        climbed = (take(policies, row) for row in range(len(groups[index])))
        return [rate(propagation, scenario, policy, rating_key) for policy in climbed]

    for check in range(len(schedule[0])):
        found = in_threads(partial(climb, check, key_from(rng)), range(len(groups)))
        for index, (best, rated) in enumerate(zip(bests, chain(*found), strict=True)):
            gained = rated.value - best.value > PROGRESS * abs(rated.value)
            stalled[index] = 0 if gained else stalled[index] + 1
            bests[index] = max(best, rated, key=lambda one: one.value)
        advance(CHECK_EVERY)
        if stalled.min() >= PATIENCE:
            break
    return max(bests, key=lambda one: one.value)


def _schedule(
    steps: int, learning_rate: float, restarts: int, horizon: int, rng: np.random.Generator
) -> tuple[Float[Array, "check step"], Smoothing]:
    """Steps shrink, jitter fades, and gradients reach further back as the search goes on."""
    done = np.arange(-(-steps // CHECK_EVERY) * CHECK_EVERY).reshape(-1, CHECK_EVERY) / steps
    cosine = 0.5 + 0.5 * np.cos(np.pi * done)
    rates = learning_rate * (FINAL_RATE_SHARE + (1 - FINAL_RATE_SHARE) * cosine) * (done < 1)
    rough = np.maximum(1 - done / SMOOTHED_SHARE, 0)[..., None]
    # No one reach suits both a fast, unstable system and a slow one, so the restarts differ.
    spread = rng.permutation(restarts) / (restarts - 1) if restarts > 1 else rng.uniform(size=1)
    first, last = (
        short * max(share * horizon / short, 1) ** spread
        for short, share in zip(SHORTEST_REACH, LONGEST_REACH, strict=True)
    )
    decay = 1 - rough / first - (1 - rough) / last
    jitter = np.broadcast_to(JITTER * rough, decay.shape)
    return cast(rates, np.float32), Smoothing(*cast((decay, jitter), np.float32))


@eqx.filter_jit
def _climb(
    propagation: Propagation,
    scenario: Scenario,
    policies: Policy,
    state: Any,
    rates: Float[Array, " steps"],
    smoothing: Smoothing,
    key: PRNGKeyArray,
) -> tuple[Policy, Any]:
    def update(policy: Any, state: Any, smoothing: Smoothing, rate: Array, key: Array) -> Any:
        ascent = propagation.ascent(scenario, policy, key, smoothing)
        # Only its direction: its size changes a thousandfold during a search.
        size = optax.tree.norm(ascent) + 1e-20
        moves, state = _ADAM.update(jax.tree.map(lambda leaf: leaf / size, ascent), state)
        moves = jax.tree.map(lambda move, share: rate * share * move, moves, relative_rates(policy))
        return eqx.apply_updates(policy, moves), state

    def step(carry: Any, inputs: Any) -> tuple[Any, None]:
        return jax.vmap(update, in_axes=(0, 0, 0, None, None))(*carry, *inputs), None

    keys = jax.random.split(key, len(rates))
    return jax.lax.scan(step, (policies, state), (smoothing, rates, keys))[0]
