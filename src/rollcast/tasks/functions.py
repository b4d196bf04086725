"""A user's reward and margin, traced once to see that a search can follow them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rollcast.core.errors import RollcastError, describe
from rollcast.data.layout import Layout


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
