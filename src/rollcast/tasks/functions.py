"""A user's reward and margin, checked once, and called in physical units."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.core.errors import RollcastError, describe
from rollcast.core.padding import pad, padded_size
from rollcast.core.scaling import Frame
from rollcast.core.storable import STORABLE, storable
from rollcast.core.trees import cast
from rollcast.data.layout import Layout

State = Float[Array, " state"]
Action = Float[Array, " action"]


def check_reward(reward: Callable[..., Any], layout: Layout) -> bool:
    """Refuse a reward that cannot be differentiated; say whether it reads its step."""
    call = "reward(state, action, next_state, step)"
    state, action = np.zeros(layout.n_state, np.float32), np.zeros(layout.n_action, np.float32)
    traced = _trace(reward, call, state, action, state, np.zeros((), np.int32))
    if [value.size for value in traced.out_avals] != [1]:
        shapes = [value.shape for value in traced.out_avals]
        raise RollcastError(f"the task's {call} must return one number, not shapes {shapes}")
    step = traced.jaxpr.invars[-1]
    used = [variable for equation in traced.jaxpr.eqns for variable in equation.invars]
    return any(variable is step for variable in [*used, *traced.jaxpr.outvars])


def check_margin(margin: Callable[..., Any], layout: Layout) -> None:
    traced = _trace(margin, "margin(state)", np.zeros(layout.n_state, np.float32))
    if [value.dtype.kind for value in traced.out_avals] != ["f"]:
        raise RollcastError(
            "the task's margin(state) must return a float that turns negative where the episode "
            "ends; a search cannot follow true and false"
        )


def _trace(function: Callable[..., Any], call: str, *arguments: np.ndarray) -> Any:
    try:
        return jax.make_jaxpr(function)(*arguments)
    except Exception as error:
        raise RollcastError(
            f"the task's {call} must take JAX arrays and be written with jax.numpy "
            f"(jnp.where in place of if); calling it gave {describe(error).splitlines()[0]}"
        ) from error


@storable("in-physical-units")
class InPhysicalUnits(eqx.Module):
    """A reward or a margin that is given scaled states."""

    function: Any = eqx.field(static=True)  # None in a saved run, if it is written in Python
    # Arrays, so that other data compiles nothing. The centre is the sum of the first two rows.
    units: Float[Array, "3 state"]
    precise: bool = eqx.field(static=True)  # it needs float64

    def __call__(self, state: Float[Array, " state"], *rest: Array) -> Float[Array, ""]:
        """`rest` is a reward's action, next state and step."""
        evaluate = _in_float64 if self.precise and state.dtype == jnp.float32 else _evaluate
        return evaluate(self.function, self.units, rest[2:], [state, *rest[:2]])

    def without_code(self) -> "InPhysicalUnits":
        return self if type(self.function) in STORABLE.values() else replace(self, function=None)


def in_physical_units(function: Any, frame: Frame) -> InPhysicalUnits:
    rounded = np.array(frame.centre, np.float32)
    units = cast(np.array([rounded, frame.centre - rounded.astype(float), frame.scale]), np.float32)
    return InPhysicalUnits(function, units, frame.needs_float64)


def _evaluate(function: Any, units: Array, step: Any, values: list[Array]) -> Float[Array, ""]:
    centre, rest, scale = units.astype(dtype := values[0].dtype)
    states = [centre + (rest + scale * one) for one in values[::2]]
    return jnp.min(jnp.asarray(function(states[0], *values[1:2], *states[1:], *step), dtype))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_float64(function: Any, units: Array, step: Any, values: list[Array]) -> Float[Array, ""]:
    with jax.enable_x64(True):
        precise = [one.astype(jnp.float64) for one in values]
        return _evaluate(function, units, step, precise).astype(jnp.float32)


@_in_float64.defjvp
def _slope_in_float64(function: Any, primals: Any, tangents: Any) -> Any:
    """The gradient is taken whole inside the scope, which a backward pass would otherwise leave."""
    with jax.enable_x64(True):
        precise = [one.astype(jnp.float64) for one in primals[2]]
        found = jax.value_and_grad(partial(_evaluate, function, *primals[:2]))(precise)
        value, slopes = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), found)
    return value, sum(jnp.sum(a * b) for a, b in zip(slopes, tangents[2], strict=True))


def margins_at(
    margin: Callable[..., Any], states: Float[np.ndarray, "rows state"]
) -> Float[np.ndarray, " rows"]:
    with jax.enable_x64(True):
        padded = jax.device_put(pad(states.astype(np.float64), padded_size(len(states), 256)))
        return np.asarray(_margins(margin, padded))[: len(states)]


_margins = eqx.filter_jit(lambda margin, states: jax.vmap(lambda x: jnp.min(margin(x)))(states))
