"""What a network sees: the state and, as the task needs, its history, targets and the time."""

from collections.abc import Sequence
from dataclasses import replace

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from rollcast.core.protocols import Past
from rollcast.core.scaling import Scaler, Turns, fit_scaler, unroll, whole_turns, wrap
from rollcast.core.storable import storable
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.tasks.goal import Goal
from rollcast.tasks.problem import Problem

LEADS = (1, 4, 12)  # the steps ahead at which a reference is shown
ERROR_CAP = 3.0  # errors level off at this many units
UNIFORM = 12**0.5  # a uniform variable's range over its standard deviation


@storable("lookback")
class Lookback(eqx.Module):
    """The changes of state that led to now, and the actions that made them."""

    lags: int = eqx.field(static=True)
    scaler: Scaler

    def __call__(self, past: Past, turns: Turns) -> Float[Array, "*batch input"]:
        parts = wrap(jnp.diff(past.states, axis=-2), turns), past.actions
        flat = [part.reshape(*part.shape[:-2], -1) for part in parts]
        return self.scaler.standardise(jnp.concatenate(flat, axis=-1))


@storable("aim")
class Aim(eqx.Module):
    """Errors on a scale fine enough to regulate by, and the set points themselves."""

    goal: Goal
    picks: Float[Array, "state error"]  # each aimed state, over its unit
    leads: tuple[int, ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        return len(self.leads) * self.picks.shape[1] + len(self.goal.ranged)

    def __call__(self, past: Past, step: Int[Array, ""]) -> Float[Array, "*batch input"]:
        goal, parts = self.goal, []
        for lead in self.leads:
            gap = past.state - goal.targets(past.set_point, step + lead)
            error = wrap(gap, goal.turns) @ self.picks
            parts.append(error / jnp.sqrt(1 + (error / ERROR_CAP) ** 2))
        if past.set_point is not None:
            low, high = goal.ranges
            parts.append(UNIFORM * ((past.set_point - low) / (high - low) - 0.5))
        return jnp.concatenate(parts, axis=-1)


@storable("policy-input")
class PolicyInput(eqx.Module):
    scaler: Scaler
    angles: tuple[int, ...] = eqx.field(static=True)
    # Time is an input, and stands still after this many steps; 0 leaves it out.
    time_span: int = eqx.field(static=True)
    lookback: Lookback | None = None
    aim: Aim | None = None
    degrees: tuple[int, ...] = eqx.field(static=True, default=())

    @property
    def turns(self) -> Turns:
        n_state = self.scaler.mean.shape[-1] - len(self.angles)
        return whole_turns(n_state, self.angles, self.degrees)

    @property
    def lags(self) -> int:
        return 0 if self.lookback is None else self.lookback.lags

    @property
    def goal(self) -> Goal | None:
        return None if self.aim is None else self.aim.goal

    @property
    def size(self) -> int:
        earlier = 0 if self.lookback is None else self.lookback.scaler.mean.shape[-1]
        aimed = 0 if self.aim is None else self.aim.size
        return self.scaler.mean.shape[-1] + bool(self.time_span) + earlier + aimed

    def __call__(self, past: Past, step: Int[Array, ""]) -> Float[Array, "*batch input"]:
        parts = [z := self.scaler.standardise(unroll(past.state, self.turns))]
        if self.time_span:
            parts.append(jnp.full_like(z[..., :1], self.clock(step, z.dtype)))
        if self.lookback is not None:
            parts.append(self.lookback(past, self.turns))
        if self.aim is not None:
            parts.append(self.aim(past, step))
        return jnp.concatenate(parts, axis=-1)

    def clock(self, step: Int[Array, ""], dtype: np.dtype) -> Float[Array, " _"]:
        """The standardised time, or nothing."""
        if not self.time_span:
            return jnp.zeros(0, dtype)
        return (UNIFORM * (jnp.minimum(step / self.time_span, 1) - 0.5)).astype(dtype)[None]


def new_input(
    problem: Problem, states: Float[np.ndarray, "rows state"], time_input: bool
) -> PolicyInput:
    """The state alone, standardised over `states`."""
    layout = problem.layout
    scaler = cast(fit_scaler(np.asarray(unroll(states, layout.turns))), np.float32)
    time_span = problem.horizon if time_input else 0
    return PolicyInput(scaler, layout.angles, time_span, degrees=layout.degrees)


def full_input(problem: Problem, episodes: Sequence[Episode], time_input: bool) -> PolicyInput:
    """All that the task and the model's history call for."""
    states = np.vstack([one.states for one in episodes])
    plain = new_input(problem, states, time_input)
    lookback, aim = _lookback(problem, episodes), _aim(problem, states)
    return replace(plain, lookback=lookback, aim=aim)


def _lookback(problem: Problem, episodes: Sequence[Episode]) -> Lookback | None:
    if not (lags := problem.lags):
        return None
    changes = np.vstack([np.diff(one.states, axis=0) for one in episodes])
    of_changes = fit_scaler(np.asarray(wrap(changes, problem.layout.turns)))
    of_actions = fit_scaler(problem.bounds)
    mean = np.append(np.zeros(lags * changes.shape[1]), np.tile(of_actions.mean, lags))
    scale = np.append(np.tile(of_changes.scale, lags), np.tile(of_actions.scale, lags))
    # Successive steps are much alike, so together they weigh as one.
    return Lookback(lags, Scaler(*cast((mean, scale * lags**0.5), np.float32)))


def _aim(problem: Problem, states: Float[np.ndarray, "rows state"]) -> Aim | None:
    if problem.goal is None:
        return None
    weights = np.asarray(problem.objective.reward.weights)
    gains = np.maximum(np.sqrt(weights), 1 / np.asarray(fit_scaler(states).scale))
    picks = cast(np.diag(gains)[:, weights > 0], np.float32)
    return Aim(problem.goal, picks, LEADS if len(problem.goal.path) > 1 else (1,))
