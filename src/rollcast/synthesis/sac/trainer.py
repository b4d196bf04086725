"""An epoch of SAC as one compiled call: episodes in the model, then updates."""

import math
from typing import NamedTuple, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import ndtr
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.controllers.controller import Controller
from rollcast.controllers.inputs import NetworkSizes, PolicyInput
from rollcast.controllers.policies import within_bounds
from rollcast.controllers.recurrent import Recurrent, RecurrentMemory, new_recurrent
from rollcast.core.devices import fast_products
from rollcast.core.lockstep import together
from rollcast.core.protocols import SetPoint, Step, Window
from rollcast.core.seeds import key_from
from rollcast.core.trees import zeros_for
from rollcast.estimation.estimator import Estimator
from rollcast.simulation.simulator import Simulator, Trajectories
from rollcast.synthesis.sac.losses import (
    Critic,
    Diagnostics,
    Networks,
    losses,
    new_critic,
    squashed_gaussian,
)
from rollcast.synthesis.sac.replay import Replay, Steps, empty_replay

FIRST_TEMPERATURE = 0.2  # SAC's α, before it is tuned
ANNEALING = 0.4, 1.0  # the shares of the epochs between which the learning rate falls to 0
SPARE_EPISODES = 8  # where episodes can end early, so many times the needed number are run
# Training sequences start with an empty memory, and an episode does not. So a new GRU forgets
# several times over within one, or the actor would act on states of memory that it never met.
FORGETTINGS = 6


@runtime_checkable
class SacSettings(NetworkSizes, Protocol):
    """The settings of `train` that SAC reads."""

    epochs: int
    updates: int  # in an epoch
    gather: int  # new model steps in an epoch
    replay: int  # steps kept in the buffer
    batch: int  # sequences in an update
    lookback: int  # steps in a sequence
    discount: float
    learning_rate: float
    target_rate: float

    @property
    def preset(self) -> str:
        """Under the preset paper, the learning rate is steady, and every episode explores."""


class Sizes(NamedTuple):
    """The settings that shape SAC's compiled program. Runs that share them can share that."""

    memory: int
    units: int
    updates: int
    gather: int
    replay: int
    batch: int
    lookback: int


class SacState(NamedTuple):
    """All of SAC's progress. Checkpoints keep its arrays under these names."""

    agent: Networks
    target: Critic  # the slow copy of the agent's critic
    moments: optax.OptState
    replay: Replay


class Sac(eqx.Module):
    """Recurrent soft actor-critic, as a `Trainer[Recurrent, SacState]`."""

    simulator: Simulator
    sizes: Sizes = eqx.field(static=True)
    discount: Float[Array, ""]
    later_steps: Float[Array, ""]  # the sum of the discounts of all steps after one
    learning_rate: Float[Array, ""]
    target_rate: Float[Array, ""]
    epochs: Float[Array, ""]
    is_as_published: bool = eqx.field(static=True)

    def __init__(self, simulator: Simulator, settings: SacSettings) -> None:
        self.simulator = simulator
        self.sizes = Sizes(*(getattr(settings, name) for name in Sizes._fields))
        self.is_as_published = settings.preset == "paper"
        self.discount = _scalar(settings.discount)
        self.later_steps = _scalar(settings.discount / (1 - settings.discount))
        self.learning_rate = _scalar(settings.learning_rate)
        self.target_rate = _scalar(settings.target_rate)
        self.epochs = _scalar(settings.epochs)

    def new_actor(self, inputs: PolicyInput, rng: np.random.Generator) -> Recurrent:
        """Return an untrained policy of the form that SAC trains."""
        bounds = np.asarray(self.simulator.bounds)
        return new_recurrent(inputs, bounds, self.sizes, rng, for_sac=True, slowest=self._slowest)

    def start(self, policy: Recurrent, rng: np.random.Generator) -> SacState:
        """Return the state before the first epoch, with a new critic and an empty buffer."""
        sizes = self.sizes
        critic = new_critic(policy, [sizes.units, sizes.units], self._slowest, rng)
        networks = Networks(policy, critic, _scalar(np.log(FIRST_TEMPERATURE)))
        capacity = max(sizes.replay, sizes.gather + 2 * self.simulator.horizon)
        replay = empty_replay(capacity, policy.inputs.size, policy.bounds.shape[1])
        return SacState(networks, critic, zeros_for(self._adam().init, networks), replay)

    def policy(self, state: SacState) -> Recurrent:
        """Return the actor, which acts on its mean outside training."""
        return state.agent.actor

    def epoch(
        self, state: SacState, index: int, rng: np.random.Generator
    ) -> tuple[SacState, dict[str, float]]:
        """Return the state after one more epoch, and the mean of its updates' diagnostics."""
        # At a steady rate the policy wanders from epoch to epoch, by more than methods differ.
        progress = 0 if self.is_as_published else index / float(self.epochs)
        rate_share = _scalar(np.interp(progress, ANNEALING, (1, 0)))
        state, diagnostics = _epoch(self, state, key_from(rng), rate_share)
        means = {name: float(np.mean(np.asarray(values))) for name, values in diagnostics.items()}
        return state, means

    def gather(self, actor: Recurrent, key: PRNGKeyArray) -> tuple[Steps, Int[Array, " episodes"]]:
        """Return exploring episodes, and their lengths.

        The length is 0 for one that is not finite, or that comes after the epoch's share of steps.
        """
        simulator, sizes = self.simulator, self.sizes
        count = math.ceil(sizes.gather / simulator.horizon)
        if simulator.objective.can_end:
            count *= SPARE_EPISODES
        noise_key, luck_key, run_key = jax.random.split(key, 3)
        paths = simulator.run(
            _Exploring(actor, self._noise(noise_key, count), bounds=actor.bounds),
            run_key,
            count,
            luck=jax.random.uniform(luck_key, (count,), jnp.float32),
            # Nothing is bootstrapped after an end, so it pays at once for all discounted steps.
            unscored=self.later_steps,
        )
        rewards, going_on = paths.terms.reward, paths.terms.alive
        is_finite = jnp.isfinite(rewards).all(axis=1) & jnp.isfinite(paths.states).all(axis=(1, 2))
        lengths = (is_finite * (1 + going_on[:, :-1].sum(axis=1))).astype(jnp.int32)
        steps_before = jnp.cumsum(lengths) - lengths
        lengths *= steps_before < sizes.gather

        observed = self._observed_along(actor, paths)
        actions = actor.normalised(paths.actions)
        last_actions = jnp.pad(actions[:, :-1], ((0, 0), (1, 0), (0, 0)))
        steps = Steps(observed[:, :-1], last_actions, actions, rewards, observed[:, 1:], going_on)
        return steps, lengths

    def update(
        self, state: SacState, key: PRNGKeyArray, rate_share: Float[Array, ""] | float = 1.0
    ) -> tuple[SacState, Diagnostics]:
        """Return the state after an epoch's updates, at a share of the learning rate."""
        sizes = self.sizes
        length = min(sizes.lookback, self.simulator.horizon)

        def step(learning: _Learning, noise: Array) -> tuple[_Learning, Diagnostics]:
            networks, target, moments = learning
            uniform, normal = ndtr(noise[:2, :, 0]), noise[2:]
            steps, real = state.replay.sample(uniform, length)
            with fast_products():
                gradient, diagnostics = jax.grad(losses, has_aux=True)(
                    networks, target, steps, real, normal, self.discount
                )
            descent, moments = self._adam().update(gradient, moments)
            networks = optax.tree.add_scale(networks, rate_share, descent)
            target = optax.incremental_update(networks.critic, target, self.target_rate)
            return _Learning(networks, target, moments), diagnostics

        # Two rows pick an update's sequences, and the rest are the actor's noise along them. Drawn
        # inside the loop, each number would be worked out again for every unit that uses it.
        shape = sizes.updates, 2 + length + 1, sizes.batch, self.simulator.bounds.shape[1]
        noise = jax.random.normal(key, shape, jnp.float32)
        first = _Learning(state.agent, state.target, state.moments)
        learned, diagnostics = jax.lax.scan(step, first, noise)
        return SacState(*learned, state.replay), diagnostics

    def _noise(self, key: PRNGKeyArray, count: int) -> Float[Array, "horizon batch action"]:
        """Return the actor's standard normal noise, of which half of the episodes have none.

        The saved policy acts on its mean, and across a dead band that leads to other states than
        its noisy actions do. The critics must know those too.
        """
        horizon, n_action = self.simulator.horizon, self.simulator.bounds.shape[1]
        normal = jax.random.normal(key, (horizon + 1, count, n_action), jnp.float32)
        is_noisy = normal[-1, :, :1] > 0  # not in turn, since rows take the drawn systems in turn
        return (is_noisy | self.is_as_published) * normal[:-1]

    @property
    def _slowest(self) -> float:
        return self.sizes.lookback / FORGETTINGS

    def _observed_along(
        self, actor: Recurrent, paths: Trajectories
    ) -> Float[Array, "batch rows input"]:
        """Return the actor's input at each row of the episodes, the last one included."""
        simulator = self.simulator
        steps = np.arange(simulator.horizon + 1)
        previews = None
        if paths.signals is not None:
            previews = paths.signals[:, steps[:, None] + np.arange(simulator.preview + 1)]
        readings = simulator.readings(paths.states, steps[:, None])
        windows = simulator.agent(actor).windows_along(readings, paths.actions, previews)
        at_each_step = jax.vmap(actor.inputs, in_axes=(1, 1, 0), out_axes=1)
        return at_each_step(windows, paths.set_points, jnp.asarray(steps))

    def _adam(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate)


def _scalar(number: float | int | np.floating) -> Float[Array, ""]:
    """As an array, a number is no part of a compiled program."""
    return jax.device_put(np.float32(number))


@together
def _epoch(
    sac: Sac, state: SacState, key: PRNGKeyArray, rate_share: Float[Array, ""]
) -> tuple[SacState, Diagnostics]:
    gather_key, update_key = jax.random.split(key)
    replay = state.replay.add(*sac.gather(state.agent.actor, gather_key))
    return sac.update(state._replace(replay=replay), update_key, rate_share)


class _Learning(NamedTuple):
    """The part of the state that updates change. The large buffer stays out of their loop."""

    networks: Networks
    target: Critic
    moments: optax.OptState


class _Exploring(Controller[RecurrentMemory]):
    """The actor with its actions drawn at random, from noise that is given for each step."""

    actor: Recurrent
    normal: Float[Array, "horizon batch action"]

    @property
    def lags(self) -> int:
        return self.actor.lags

    @property
    def estimator(self) -> Estimator | None:
        return self.actor.estimator

    def with_applied(
        self, memory: RecurrentMemory, action: Float[Array, "batch action"]
    ) -> RecurrentMemory:
        return self.actor.with_applied(memory, action)

    def initial_memory(self, window: Window) -> RecurrentMemory:
        return self.actor.initial_memory(window)

    def act(
        self, memory: RecurrentMemory, window: Window, set_point: SetPoint, step: Step
    ) -> tuple[Float[Array, "batch action"], RecurrentMemory]:
        output, hidden = self.actor.respond(memory, window, set_point, step)
        action, _ = squashed_gaussian(output, self.normal[step])
        return within_bounds(action, self.bounds), RecurrentMemory(hidden, action)
