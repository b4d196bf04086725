"""How much of the uncertainty that matters to a task a run would leave.

The plant's response to the actions u is taken to be the drawn systems' mean response plus D(u) w.
Each column of D(u) is one system's difference from that mean, and the unknown weights w are
Gaussian, with the precision Λ₀ that the logs give. With Φ(u) for D(u) in units of the noise, a run
raises the precision to

    Λ(u) = Λ₀ + Φ(u)ᵀ Φ(u).

With T for D along episodes that do the task, the share of the task's variance that is left is

    tr(T Λ(u)⁻¹ Tᵀ) / tr(T Λ₀⁻¹ Tᵀ).

This is Bayesian L-optimality, or weighted A-optimality, for a linear model (Chaloner and
Verdinelli, Bayesian Experimental Design: A Review, 1995).
"""

from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from rollcast.core.seeds import key_from
from rollcast.core.trees import cast
from rollcast.identification.experiment_design.descent import minimise_in_unit_box
from rollcast.identification.experiment_design.plants import SYSTEMS, Actions, DrawnPlants

DIVERGED = 1e3  # scaled states are clipped here, so that an unstable draw leaves the rest finite

Responses = Float[Array, "steps system state"]
AtRest = Float[Array, "longest system state"]  # the responses to the action `rest`
Whitening = Float[Array, "lag state state"]  # the taps of a filter that leaves white noise
Root = Float[Array, "system system"]  # R stands for the matrix Rᵀ R


class Criterion(eqx.Module):
    """The terms of the equations above. Matrices are kept as roots, which float32 can hold."""

    plants: DrawnPlants
    at_rest: AtRest
    whitening: Whitening
    prior_root: Root  # of Λ₀
    task_root: Root  # of Tᵀ T / tr(T Λ₀⁻¹ Tᵀ)
    plans: Float[Array, "plan steps action"]  # that do the task

    def variance_left(self, actions: Actions) -> Float[Array, ""]:
        """Return the share of the variance along the task's episodes that this run would leave."""
        return self.variance_left_by(_differences(self.plants, self.at_rest, actions))

    def variance_left_by(self, differences: Responses) -> Float[Array, ""]:
        """Return that share for a run along which the systems have these `differences`."""
        evidence = _whitened(self.whitening, differences)
        _, root = jnp.linalg.qr(jnp.vstack([evidence, self.prior_root]))
        inverse = jax.scipy.linalg.solve_triangular(root, jnp.eye(SYSTEMS, dtype=root.dtype))
        return jnp.sum((self.task_root @ inverse) ** 2)


def criterion_for(
    plants: DrawnPlants,
    logged_actions: Float[np.ndarray, "rows action"],
    watched: tuple[int, ...],
    steps: int,
    rng: np.random.Generator,
) -> Criterion:
    """Return the criterion for runs of up to `steps`, in a task that reads the states `watched`."""
    at_rest = _responses_at_rest(plants, max(steps, plants.simulator.horizon))
    whitening = _fit_whitening(plants, rng)
    prior_root = _prior_root(plants, at_rest, whitening, logged_actions)

    plans = _task_plans(plants, key_from(rng))
    differences = np.asarray(_differences_of_runs(plants, at_rest, plans), float)
    task_root = task_root_of(differences, watched, prior_root)
    return Criterion(plants, at_rest, whitening, prior_root, task_root, plans)


def task_root_of(
    differences: Float[np.ndarray, "plan steps system state"],
    watched: tuple[int, ...],
    prior_root: Root,
) -> Root:
    """Return `Criterion.task_root`, for the systems' `differences` along the task's plans."""
    T = differences[..., list(watched)].swapaxes(2, 3).reshape(-1, SYSTEMS)
    # The tiny rows make the root square, and not zero, however little the systems differ.
    _, task_root = np.linalg.qr(np.vstack([T, 1e-15 * np.eye(SYSTEMS)]))
    return cast(task_root / np.linalg.norm(task_root @ np.linalg.inv(prior_root)), np.float32)


def _differences(plants: DrawnPlants, at_rest: AtRest, actions: Actions) -> Responses:
    """Return D(u). Each system counts from its own resting path, so its start matters little."""
    effects = plants.responses(actions) - at_rest[: len(actions)]
    effects = jnp.nan_to_num(effects).clip(-DIVERGED, DIVERGED)
    return effects - effects.mean(axis=1, keepdims=True)


def _whitened(whitening: Whitening, differences: Responses) -> Float[Array, "rows system"]:
    """Return Φ(u), with a row for each step and state."""
    lags, steps = len(whitening) - 1, len(differences)
    padded = jnp.pad(differences, ((lags, 0), (0, 0), (0, 0)))
    terms = [padded[lags - lag :][:steps] @ taps for lag, taps in enumerate(whitening)]
    white = sum(terms[1:], terms[0])
    return white.swapaxes(1, 2).reshape(-1, SYSTEMS) / SYSTEMS**0.5


_responses = eqx.filter_jit(DrawnPlants.responses)
_simulate = eqx.filter_jit(DrawnPlants.simulate)
_whitened_runs = eqx.filter_jit(jax.vmap(_whitened, (None, 0)))


@eqx.filter_jit
def _differences_of_runs(
    plants: DrawnPlants, at_rest: AtRest, runs: Float[Array, "run steps action"]
) -> Float[Array, "run steps system state"]:
    return jax.lax.map(lambda actions: _differences(plants, at_rest, actions), runs)


def _resting_actions(plants: DrawnPlants, steps: int) -> Actions:
    return jax.device_put(np.tile(np.asarray(plants.rest), (steps, 1)))


def _responses_at_rest(plants: DrawnPlants, steps: int) -> AtRest:
    return _responses(plants, _resting_actions(plants, steps))


def _fit_whitening(
    plants: DrawnPlants,
    rng: np.random.Generator,
    lags: int = 6,
    steps: int = 64,
    least_noise: float = 1e-3,
) -> Whitening:
    """Fit an autoregression of `lags` to `steps` of what noise alone does to the resting plants.

    White noise of the size `least_noise` is added, so that no reading is taken to be exact.
    """
    resting = _resting_actions(plants, lags + steps)
    noisy, quiet = (
        _simulate(plants, resting, plants.key, SYSTEMS, cast(np.array(scale), np.float32))[0]
        for scale in (1.0, 0.0)
    )
    noise = np.nan_to_num(np.subtract(noisy, quiet, dtype=float)).clip(-DIVERGED, DIVERGED)
    noise += least_noise * rng.normal(size=noise.shape)
    n_state = noise.shape[2]
    present, *earlier = (
        noise[lags - lag :][:steps].reshape(-1, n_state) for lag in range(lags + 1)
    )
    past = np.hstack(earlier)
    weights = np.linalg.lstsq(past, present)[0]
    innovations = present - past @ weights
    root = np.linalg.cholesky(innovations.T @ innovations / len(innovations))
    taps = np.vstack([np.eye(n_state), -weights]).reshape(-1, n_state, n_state)
    return cast(taps @ np.linalg.inv(root).T, np.float32)


def _prior_root(
    plants: DrawnPlants,
    at_rest: AtRest,
    whitening: Whitening,
    logged_actions: Float[np.ndarray, "rows action"],
    pieces: int = 8,
) -> Root:
    """Return the root of Λ₀: the identity, plus what the logs show of the errors of gain.

    The model has learned from the logs already, but those errors were added after it. A few evenly
    spaced `pieces`, each a horizon long, stand for all the logs.
    """
    if not plants.gain_error:
        return cast(np.eye(SYSTEMS), np.float32)
    rows, length = len(logged_actions), plants.simulator.horizon
    firsts = np.linspace(0, max(rows - length, 0), pieces).astype(int)
    runs = logged_actions.take(firsts[:, None] + np.arange(length), axis=0, mode="clip")
    on_device = cast(runs, np.float32)

    exact = replace(plants, gain_error=cast(np.zeros(()), np.float32))
    with_errors = _differences_of_runs(plants, at_rest, on_device)
    without = _differences_of_runs(exact, _responses_at_rest(exact, len(at_rest)), on_device)
    of_errors = jax.device_put(np.subtract(with_errors, without))
    evidence = np.asarray(_whitened_runs(whitening, of_errors), float).reshape(-1, SYSTEMS)
    evidence *= (rows / (pieces * length)) ** 0.5
    return cast(np.linalg.qr(np.vstack([evidence, np.eye(SYSTEMS)]), "r"), np.float32)


@eqx.filter_jit
def _task_plans(
    plants: DrawnPlants,
    key: PRNGKeyArray,
    plans: int = 8,
    knots: int = 6,
    updates: int = 40,
    spread: float = 0.3,
) -> Float[Array, "plan steps action"]:
    """Return open-loop plans that do the task, each for a start and a set point of its own.

    A plan is `knots` held actions. They start at rest, plus noise of `spread` times their range.
    """
    low, high = plants.simulator.bounds
    horizon = plants.simulator.horizon
    knot_of_step = np.arange(horizon) * knots // horizon

    def actions_of(shares: Array) -> Array:
        wanted = (low + shares * (high - low))[knot_of_step]
        return jax.vmap(plants.rate_limited, in_axes=1, out_axes=1)(wanted)

    def loss(shares: Array) -> Array:
        _, terms = plants.simulate(actions_of(shares), key, plans, 0.0)
        return jnp.sum(terms.shaping - terms.earned)

    resting = (plants.rest - low) / (high - low + 1e-30)
    start = resting + spread * jax.random.normal(key, (knots, plans, len(low)), low.dtype)
    return actions_of(minimise_in_unit_box(loss, start.clip(0, 1), updates)).swapaxes(0, 1)
