"""Our side of the timed rows. Each gives a compiled call, and its operations in matrix products."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

import rollcast
from rollcast.controllers.inputs import new_input
from rollcast.core.protocols import window_of
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import cut_windows
from rollcast.experiments.systems.classic import PENDULUM
from rollcast.identification.ensemble.initialisation import new_networks
from rollcast.identification.ensemble.recipes import PETS
from rollcast.identification.lag_fitting import fit_dynamics
from rollcast.identification.options import ModelOptions
from rollcast.identification.registry import FITTERS
from rollcast.simulation.gradients import Relaxation
from rollcast.simulation.mpc import Planner
from rollcast.simulation.sampling import Sampling
from rollcast.simulation.scenarios import simulator_of
from rollcast.simulation.starts import resting
from rollcast.synthesis.designers import network_named
from rollcast.synthesis.sac.trainer import Sac
from rollcast.systems.ensemble.regressor import Ensemble, Members
from rollcast.systems.ensemble.residuals import ResidualKernel
from rollcast.systems.replay import replay
from rollcast.tasks.environment import Environment, bound_task
from rollcast.tasks.objective import SOFTNESS
from rollcast.tasks.objectives import stated_objective
from rollcast.workflows.defaults import train_settings
from rollcast.workflows.episodes import Recording

POINTS, PARTICLES, HORIZON, UNITS, MEMBERS = 200, 100, 50, 35, 5
SAC_UPDATES = 10  # in a call, as they are compiled into one loop


class Work(NamedTuple):
    call: Callable
    operations: float


class Compiled:
    def __init__(self, function, *arguments):
        self.jitted, self.arguments = eqx.filter_jit(function), arguments

    def __call__(self):
        return jax.block_until_ready(self.jitted(*self.arguments))

    def megabytes(self):
        used = self.jitted.lower(*self.arguments).compile().compiled.memory_analysis()
        return (used.argument_size_in_bytes + used.temp_size_in_bytes) / 2**20


@cache
def pendulum(points=POINTS, copies=1):
    """The task, and random episodes. `copies` pendulums side by side make a larger state."""
    bound, rng, count = bound_task(PENDULUM), np.random.default_rng(0), points // HORIZON
    with closing(Environment(PENDULUM)) as environment:
        runs = [
            Recording().run(environment, bound, lambda _: rng.uniform(-2, 2, 1), 50, n)
            for n in range(count * copies)
        ]
    episodes = [
        Episode(np.hstack([run.states for run in runs[first::count]]), runs[first].actions)
        for first in range(count)
    ]
    task = rollcast.Task(
        state=[f"s{index}" for index in range(3 * copies)],
        actions={"torque": (-2, 2)},
        horizon=HORIZON,
        target=np.tile(bound.goal.path[0], copies).tolist(),
        weights=(np.tile([*bound.weights.values()], copies) / copies).tolist(),
    )
    return bound_task(task), episodes


def starts_in(episodes, count):
    return np.resize(
        [episode.states[0] for episode in episodes], (count, episodes[0].states.shape[1])
    )


def fitted(model, bound, episodes):
    transitions = cut_windows(episodes, 1)
    options, rng = ModelOptions(max_points=len(transitions)), np.random.default_rng(0)
    return cast(fit_dynamics(bound.layout, transitions, FITTERS[model], options, rng), np.float32)


def simulator_in(bound, model, episodes, count, noise):
    starts = resting(bound, starts_in(episodes, count))
    return simulator_of(bound, model, stated_objective(bound), starts, noise)


def policy_gradient(model, noise, points=POINTS, particles=PARTICLES, horizon=HORIZON, copies=1):
    bound, episodes = pendulum(points, copies)
    simulator = simulator_in(bound, fitted(model, bound, episodes), episodes, particles, noise)
    inputs, sizes = new_input(bound, episodes, aims=False), SimpleNamespace(units=UNITS)
    policy = network_named("rbf").make(inputs, bound.bounds, sizes, np.random.default_rng(0))
    exact = Relaxation(*cast(np.array([1, 0, SOFTNESS]), np.float32))
    arguments = replace(simulator, horizon=horizon), policy, jax.random.key(0), exact
    # A variance takes one product with a points × points matrix, and its gradient another.
    products = 4 * points**2 * 3 * copies * particles * horizon if noise == "independent" else 0
    return Work(Compiled(Sampling(particles).gradient, *arguments), products)


def ensemble(hidden):
    """Untrained, like the peer's; and the operations of its trunk for one row."""
    (bound, episodes), rng = pendulum(), np.random.default_rng(0)
    networks = new_networks(replace(PETS, hidden=hidden), MEMBERS, np.ones(4, bool), 3, True, rng)
    networks = jax.tree.map(lambda leaf: leaf + 0.01 * rng.normal(size=leaf.shape), networks)
    kernel = ResidualKernel(*cast((np.ones((3, 4)), np.full(3, 0.5)), np.float32))
    members = Members(networks, cast(np.ones((MEMBERS, 3)), np.float32))
    dynamics = replace(fitted("linear", bound, episodes), regressor=Ensemble(members, kernel))
    return cast(dynamics, np.float32), sum(2 * a * b for a, b in pairwise([4, *hidden, 6]))


def mpc_step():
    (bound, episodes), (dynamics, operations) = pendulum(), ensemble((200, 200, 200))
    planner = Planner(15, 500, 5, 20, "independent", 0)
    mpc = planner.deployed(lambda: simulator_in(bound, dynamics, episodes, 1, "independent"))
    policy = rollcast.Policy(mpc, bound)
    return Work(lambda: policy.act(episodes[0].states[0]), operations * 15 * 500 * 5 * 20)


def ensemble_rollout(noise, batch=1000):
    (_, episodes), (dynamics, operations) = pendulum(), ensemble((512, 512))
    actions = np.random.default_rng(0).uniform(-2, 2, (batch, HORIZON, 1))
    starts, actions = cast((starts_in(episodes, batch), actions), np.float32)
    arguments = dynamics, window_of(starts, 1), actions, noise, jax.random.key(0)
    return Work(Compiled(replay, *arguments), operations * batch * HORIZON)


def sac_of(given):
    """SAC with these settings, and its first state."""
    (bound, episodes), rng = pendulum(), np.random.default_rng(0)
    bound = replace(bound, horizon=100)
    settings = train_settings(bound, "independent", {"algorithm": "sac", **given})
    model = fitted("linear", bound, episodes)
    sac = Sac(simulator_in(bound, model, episodes, 4, "independent"), settings)
    return sac, sac.start(sac.new_actor(new_input(bound, episodes), rng), rng)


def sac_updates():
    sizes = {"memory": 128, "units": 128, "batch": 32, "lookback": 64, "updates": SAC_UPDATES}
    sac, state = sac_of(sizes)
    gathered = eqx.filter_jit(sac.gather)(state.agent.actor, jax.random.key(0))
    state = state._replace(replay=state.replay.add(*gathered))
    # Passes through a GRU and through a layer of a head, a backward one counting twice.
    operations = 32 * 64 * (7 * 2 * 128 * 384 + 26 * 2 * 128 * 128)
    return Work(Compiled(sac.update, state, jax.random.key(0)), SAC_UPDATES * operations)


def matmul(size=2048):
    matrix = cast(np.random.default_rng(0).normal(size=(size, size)), np.float32)
    return Work(Compiled(lambda a: a @ a, matrix), 2 * size**3)
