"""Our side of the timed rows. Each gives a compiled call, and its operations in matrix products."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

import rollcast
from rollcast.control.mpc import Mpc, Planner
from rollcast.control.policies import new_policy
from rollcast.core.protocols import past_of
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import cut_windows
from rollcast.models.dynamics import fit_dynamics
from rollcast.models.ensemble.network import new_networks
from rollcast.models.ensemble.recipes import PETS
from rollcast.models.ensemble.regressor import Ensemble, Members
from rollcast.models.ensemble.residuals import ResidualKernel
from rollcast.models.options import ModelOptions
from rollcast.models.registry import FITTERS
from rollcast.propagation.replay import replay
from rollcast.propagation.sampling import Sampling
from rollcast.propagation.scenario import Scenario, Smoothing
from rollcast.tasks.classic import PENDULUM
from rollcast.tasks.environment import Environment, problem_of
from rollcast.workflows.episodes import Recording
from rollcast.workflows.offline.settings import settings_for
from rollcast.workflows.offline.starts import resting
from rollcast.workflows.offline.worlds import world_of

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
    """The problem, and random episodes. `copies` pendulums side by side make a larger state."""
    problem, rng, count = problem_of(PENDULUM), np.random.default_rng(0), points // HORIZON
    with closing(Environment(PENDULUM)) as environment:
        runs = [
            Recording().run(environment, problem.objective, lambda _: rng.uniform(-2, 2, 1), 50, n)
            for n in range(count * copies)
        ]
    episodes = [
        Episode(np.hstack([one.states for one in runs[first::count]]), runs[first].actions)
        for first in range(count)
    ]
    reward = problem.objective.reward
    task = rollcast.Task(
        state=[f"s{index}" for index in range(3 * copies)],
        actions={"torque": (-2, 2)},
        horizon=HORIZON,
        target=np.tile(reward.target, copies).tolist(),
        weights=(np.tile(reward.weights, copies) / copies).tolist(),
    )
    return problem_of(task), episodes


def starts_in(episodes, count):
    return np.resize([one.states[0] for one in episodes], (count, episodes[0].states.shape[1]))


def fitted(model, problem, episodes):
    transitions = cut_windows(episodes, 1)
    options, rng = ModelOptions(max_points=len(transitions)), np.random.default_rng(0)
    return cast(fit_dynamics(problem.layout, transitions, FITTERS[model], options, rng), np.float32)


def policy_gradient(model, noise, points=POINTS, particles=PARTICLES, horizon=HORIZON, copies=1):
    problem, episodes = pendulum(points, copies)
    parts = starts_in(episodes, particles), problem.bounds, np.r_[1.0, 0]
    starts, bounds, exact = cast(parts, np.float32)
    dynamics = fitted(model, problem, episodes)
    scenario = Scenario(dynamics, problem.objective, past_of(starts, 1), bounds, horizon)
    states = np.vstack([one.states for one in episodes])
    policy = new_policy("rbf", UNITS, False, problem, states, np.random.default_rng(0))
    arguments = scenario, policy, jax.random.key(0), Smoothing(*exact)
    # A variance takes one product with a points × points matrix, and its gradient another.
    products = 4 * points**2 * 3 * copies * particles * horizon if noise == "independent" else 0
    return Work(Compiled(Sampling(noise, particles).ascent, *arguments), products)


def ensemble(hidden):
    """Untrained, like the peer's; and the operations of its trunk for one row."""
    (problem, episodes), rng = pendulum(), np.random.default_rng(0)
    networks = new_networks(replace(PETS, hidden=hidden), MEMBERS, np.ones(4, bool), 3, True, rng)
    networks = jax.tree.map(lambda leaf: leaf + 0.01 * rng.normal(size=leaf.shape), networks)
    kernel = ResidualKernel(*cast((np.ones((3, 4)), np.full(3, 0.5)), np.float32))
    members = Members(networks, cast(np.ones((MEMBERS, 3)), np.float32))
    dynamics = replace(fitted("linear", problem, episodes), regressor=Ensemble(members, kernel))
    return cast(dynamics, np.float32), sum(2 * a * b for a, b in pairwise([4, *hidden, 6]))


def mpc_step():
    (problem, episodes), (dynamics, operations) = pendulum(), ensemble((200, 200, 200))
    planner, bounds = Planner(15, 500, 5, 20, "independent", 0), cast(problem.bounds, np.float32)
    mpc = Mpc(planner, dynamics, problem.objective, bounds)
    policy = rollcast.Policy(mpc, problem.layout, problem.bounds)
    return Work(lambda: policy.act(episodes[0].states[0]), operations * 15 * 500 * 5 * 20)


def ensemble_rollout(noise, batch=1000):
    (_, episodes), (dynamics, operations) = pendulum(), ensemble((512, 512))
    actions = np.random.default_rng(0).uniform(-2, 2, (batch, HORIZON, 1))
    starts, actions = cast((starts_in(episodes, batch), actions), np.float32)
    arguments = dynamics, past_of(starts, 1), actions, noise, jax.random.key(0)
    return Work(Compiled(replay, *arguments), operations * batch * HORIZON)


def sac_updates():
    (problem, episodes), rng = pendulum(), np.random.default_rng(0)
    problem, starts = replace(problem, horizon=100), resting(problem, starts_in(episodes, 4))
    sizes = {"memory": 128, "units": 128, "batch": 32, "lookback": 64, "updates": SAC_UPDATES}
    settings = settings_for(problem, "independent", {"algorithm": "sac", **sizes})
    model = fitted("linear", problem, episodes)
    world = world_of(problem, model, problem.objective, starts, episodes, "independent")
    sac = settings.learner(world)
    state = sac.start(settings.first_policy(problem, episodes, world, rng), rng)
    gathered = eqx.filter_jit(sac.gather)(state.agent.actor, jax.random.key(0))
    state = state._replace(replay=state.replay.add(*gathered))
    # Passes through a GRU and through a head, a backward one counting twice.
    operations = 32 * 64 * (7 * 2 * 128 * 384 + 15 * 2 * 2 * 128 * 128)
    return Work(Compiled(sac.update, state, jax.random.key(0)), SAC_UPDATES * operations)


def matmul(size=2048):
    matrix = cast(np.random.default_rng(0).normal(size=(size, size)), np.float32)
    return Work(Compiled(lambda a: a @ a, matrix), 2 * size**3)
