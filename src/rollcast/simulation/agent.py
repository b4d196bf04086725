"""Estimator, controller and actuator: the step that is the same in a model and on a rig.

The estimator is a window of the agent's own readings and actions. So a controller never sees what
came before its first reading, though the system felt it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rollcast.core.protocols import Controller, SetPoint, Step, Window


class AgentState(NamedTuple):
    window: Window  # up to the last reading
    action: Float[Array, "*batch action"]  # since then
    memory: Any  # the controller's own


def start(controller: Controller, reading: Float[Array, "*batch state"]) -> AgentState:
    """As if the system had rested there, under the action nearest to none."""
    idle = jnp.clip(0, *controller.bounds).astype(reading.dtype)
    idle = jnp.broadcast_to(idle, (*reading.shape[:-1], len(idle)))
    states = jnp.repeat(reading[..., None, :], controller.lags + 1, axis=-2)
    window = Window(states, jnp.repeat(idle[..., None, :], controller.lags, axis=-2))
    return AgentState(window, idle, controller.initial_memory(window))


def step(
    controller: Controller,
    agent: AgentState,
    reading: Float[Array, "*batch state"],
    set_point: SetPoint,
    step: Step,
) -> AgentState:
    window = agent.window.push(agent.action, reading)
    return AgentState(window, *controller.act(agent.memory, window, set_point, step))


def with_applied(
    controller: Controller, agent: AgentState, action: Float[Array, "*batch action"]
) -> AgentState:
    return AgentState(agent.window, action, controller.with_applied(agent.memory, action))


def windows_along(
    controller: Controller,
    states: Float[Array, "batch rows state"],
    actions: Float[Array, "batch steps action"],
) -> Window:
    """What the controller saw at each row of whole episodes."""
    first = start(controller, states[:, 0]).window
    rows = np.arange(states.shape[1])[:, None] + np.arange(controller.lags + 1)
    states = jnp.concatenate([first.states[:, 1:], states], axis=1)
    return Window(states[:, rows], jnp.concatenate([first.actions, actions], 1)[:, rows[:, :-1]])
