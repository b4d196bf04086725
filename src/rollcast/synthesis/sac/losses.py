"""The networks of soft actor-critic (Haarnoja et al., 2018), and their losses on sequences.

With the temperature α, twin critics Q, their slow copies Q̄, and actions a′ drawn from the actor π:

    critic:       (Q(h, a) − r − discount × (min Q̄(h′, a′) − α log π(a′ | h′)))²
    actor:        α log π(a′ | h) − min Q(h, a′)
    temperature:  log α × (entropy − least entropy), where the least is −1 for each action

The history h is the present input and a GRU's state. The actor and the critics each have a GRU.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from rollcast.controllers.gru import Gru, new_gru
from rollcast.controllers.recurrent import Head, Recurrent, new_head
from rollcast.synthesis.sac.replay import Steps

# The limits of the log of an action's standard deviation, before it is squashed.
LOG_DEVIATIONS = -5.0, 2.0
VALUE_UNIT = 10.0  # of a critic's output: a value sums many rewards, and a head is slow to grow

Rows = Float[Array, "rows _"]
Diagnostics = dict[str, Array]


class Critic(eqx.Module):
    """Twin Q heads on one GRU."""

    gru: Gru
    heads: tuple[Head, Head]

    def given(self, history: Rows) -> "ActionValues":
        """Return Q as a function of the action alone."""
        known = slice(history.shape[-1])
        firsts = [history @ head.layers[0].weight[known] for head in self.heads]
        shortcuts = [history @ head.shortcut[known] for head in self.heads]
        return ActionValues(self.heads, firsts, shortcuts)


class ActionValues(eqx.Module):
    """The heads, with the history's part of their first layers and shortcuts worked out.

    That is half of their work, and serves both the logged action and the actor's.
    """

    heads: tuple[Head, Head]
    firsts: list[Rows]
    shortcuts: list[Rows]

    def __call__(self, action: Rows) -> Float[Array, "2 rows"]:
        """Return each head's value of the action."""
        last, values = slice(-action.shape[-1], None), []
        for head, first, shortcut in zip(self.heads, self.firsts, self.shortcuts, strict=True):
            first = first + head.layers[0].bias + action @ head.layers[0].weight[last]
            values.append(head.after_first(first) + shortcut + action @ head.shortcut[last])
        return VALUE_UNIT * jnp.stack(values)[..., 0]


class Networks(NamedTuple):
    """All that SAC trains."""

    actor: Recurrent
    critic: Critic
    log_temperature: Float[Array, ""]


def new_critic(
    actor: Recurrent, layers: Sequence[int], slowest: float, rng: np.random.Generator
) -> Critic:
    """Return an untrained critic, with a GRU of the actor's size and hidden layers of these.

    `slowest` is as for `new_gru`.
    """
    inputs = actor.inputs.size + actor.bounds.shape[1]
    memory = len(actor.gru.loop)
    sizes = [inputs + memory, *layers, 1]
    heads = new_head(rng, sizes), new_head(rng, sizes)
    return Critic(new_gru(rng, inputs, memory, slowest), heads)


def squashed_gaussian(
    output: Float[Array, "*batch output"], normal: Float[Array, "*batch action"]
) -> tuple[Float[Array, "*batch action"], Float[Array, "*batch"]]:
    """Return the action tanh(μ + σ normal) for an output (μ, log σ), and its log density."""
    mean, log_deviation = jnp.split(output, 2, axis=-1)
    log_deviation = jnp.clip(log_deviation, *LOG_DEVIATIONS)
    raw = mean + jnp.exp(log_deviation) * normal
    log_derivative = 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw))  # log(1 − tanh² raw)
    log_density = -0.5 * (normal**2 + math.log(2 * math.pi)) - log_deviation - log_derivative
    return jnp.tanh(raw), log_density.sum(axis=-1)


def losses(
    networks: Networks,
    target: Critic,
    steps: Steps,
    real: Bool[Array, "length batch"],
    normal: Float[Array, "time batch action"],
    discount: Float[Array, ""] | float,
) -> tuple[Float[Array, ""], Diagnostics]:
    """Return the sum of the three losses, each with a gradient for its own part alone.

    Args:
        networks: What is trained.
        target: The slow copy of the critic.
        steps: Sequences from the replay buffer. Each begins with an empty memory.
        real: Which of their steps are not padding.
        normal: Standard normal noise for the actor, with one more row than the steps.
        discount: The factor on each later reward.
    """
    actor, critic, log_temperature = networks
    observed = jnp.concatenate([steps.observed[:1], steps.next_observed])
    last_action = jnp.concatenate([steps.last_action[:1], steps.action])

    # The heads take all steps as one matrix of rows, which is quicker than sequences. That has the
    # step after the last too, since to cut a wide matrix costs more than to compute one step more.
    def as_rows(sequences: Array) -> Array:
        return sequences.reshape(-1, sequences.shape[-1])

    def by_step(rows: Array) -> Array:
        return rows.reshape(*rows.shape[:-1], *observed.shape[:2])

    def history_by(gru: Gru) -> Array:
        hidden = gru.along(jnp.concatenate([observed, last_action], axis=-1))
        return as_rows(jnp.concatenate([observed, hidden], axis=-1))

    def mean(values: Array) -> Array:
        return jnp.where(real, values, 0).sum() / real.sum()

    action, log_density = squashed_gaussian(actor.head(history_by(actor.gru)), as_rows(normal))
    log_density = by_step(log_density)
    temperature = jnp.exp(stop_gradient(log_temperature))

    next_value = by_step(target.given(history_by(target.gru))(action)).min(axis=0)[1:]
    wanted = steps.reward + discount * steps.going_on * (next_value - temperature * log_density[1:])
    Q = critic.given(history_by(critic.gru))
    taken = as_rows(jnp.roll(last_action, -1, axis=0))
    errors = by_step(Q(taken))[:, :-1] - stop_gradient(wanted)
    critic_loss = mean(jnp.mean(errors**2, axis=0))

    value = by_step(stop_gradient(Q)(action)).min(axis=0)[:-1]
    entropy = -mean(log_density[:-1])
    actor_loss = -mean(value) - temperature * entropy

    least_entropy = -action.shape[-1]
    temperature_loss = log_temperature * stop_gradient(entropy - least_entropy)
    diagnostics = {"critic loss": critic_loss, "entropy": entropy, "temperature": temperature}
    return critic_loss + actor_loss + temperature_loss, diagnostics
