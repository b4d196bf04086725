"""The reference line of Figure 2: an RBF policy optimised on the true system."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from rollcast.control.evolution import PAIRS, evolve
from rollcast.control.policies import Feedback, new_policy
from rollcast.control.search import search
from rollcast.core.protocols import past_of
from rollcast.core.rollout import Trajectories
from rollcast.core.seeds import stream
from rollcast.core.trees import cast
from rollcast.propagation.sampling import Sampling
from rollcast.propagation.scenario import Scenario
from rollcast.storage.policy import Policy
from rollcast.tasks.environment import Environment, problem_of
from rollcast.tasks.loading import BUILT_IN
from rollcast.tasks.problem import Problem
from rollcast.tasks.scoring import rewards_along
from rollcast.tasks.simulated.classic_control import EQUATIONS
from rollcast.tasks.simulated.simulator import Simulator
from rollcast.workflows.episodes import Recording, evaluate_policy
from rollcast.workflows.learning.learn import BUILT_IN_EVALUATIONS, learn
from rollcast.workflows.learning.settings import PAPER
from rollcast.workflows.sweeps.cell import RUN, Cell, Tables

RESTARTS, STEPS, LEARNING_RATE, PARTICLES, STARTS = 16, 1000, 0.08, 32, 128
GENERATIONS, STARTS_EACH, FINAL_STARTS = 100, 2, 10


def optimum(cell: Cell, scratch: Path) -> Tables:
    """It is scored on the learners' fixed starts, and optimised on others."""
    name, rng, effort = str(cell.task), stream(cell.seed, "optimum"), cell.settings["effort"]
    problem = problem_of(BUILT_IN[name])
    horizon = problem.evaluation_horizon
    with closing(Environment(problem.task)) as environment:
        if name in EQUATIONS:
            best = _by_gradient(problem, environment, EQUATIONS[name], int(effort * RESTARTS), rng)
        else:
            # A search without derivatives is slow, so it starts from a learned policy.
            learned = learn(
                name, scratch / RUN, seed=cell.seed, evaluation_episodes=0
            ).policy._policy
            best = _by_evolution(problem, horizon, learned, int(effort * GENERATIONS), rng)
        live = Policy(best, problem.layout, problem.bounds)
        found = evaluate_policy(environment, problem, problem.objective, live, BUILT_IN_EVALUATIONS)
    rewards = np.array([found.mean_return, *(found.quartiles or ())]) / horizon
    row = dict(zip(("mean_reward", "reward_q1", "reward", "reward_q3"), rewards, strict=True))
    return {"results": pd.DataFrame([row | {"solved_starts": found.solved}]).round(4)}


def _by_gradient(
    problem: Problem,
    environment: Environment,
    system: Simulator,
    restarts: int,
    rng: np.random.Generator,
) -> Any:
    starts, bounds = cast((system.starts(rng, STARTS), problem.bounds), np.float32)
    scenario = Scenario(system, problem.objective, past_of(starts, 1), bounds, problem.horizon)
    # The policy's inputs are scaled by a run that swings: full effort, the way the system moves.
    swinging = Recording().run(
        environment,
        problem.objective,
        lambda state: problem.bounds[int(state[-1] >= 0)],
        problem.horizon,
        0,
    )
    policies = [
        new_policy("rbf", int(PAPER["units"]), False, problem, swinging.states, rng)
        for _ in range(restarts)
    ]
    sampling = Sampling("independent", PARTICLES)
    return search(sampling, scenario, policies, STEPS, LEARNING_RATE, rng).policy


def _by_evolution(
    problem: Problem, horizon: int, policy: Feedback, generations: int, rng: np.random.Generator
) -> Feedback:
    start, unravel = ravel_pytree(policy.network)

    def policy_of(parameters: Float[Array, " parameter"]) -> Feedback:
        return replace(policy, network=unravel(parameters))

    @jax.jit
    @jax.vmap
    def act(parameters: Array, state: Array) -> Array:
        return policy_of(parameters).act(None, past_of(state[None], 1), jax.numpy.int32(0))[0][0]

    def returns(candidates: np.ndarray, count: int = STARTS_EACH) -> np.ndarray:
        weights, seeds = cast(candidates, np.float32), rng.integers(2**31, size=count).tolist()
        runs = [_side_by_side(pool, act, weights, horizon, s) for s in seeds]
        return np.mean(
            [np.asarray(rewards_along(problem.objective, run)).sum(1) for run in runs], 0
        )

    with ExitStack() as stack:
        pool = [stack.enter_context(closing(Environment(problem.task))) for _ in range(2 * PAIRS)]
        centres = evolve(returns, np.asarray(start, np.float64), generations, rng)
        finalists = centres[np.linspace(0, generations, len(pool)).astype(int)]
        best = finalists[returns(finalists, FINAL_STARTS).argmax()]
    return policy_of(cast(best, np.float32))


def _side_by_side(
    pool: Sequence[Environment], act: Any, weights: Array, horizon: int, seed: int
) -> Trajectories:
    states, actions = [np.array([one.reset(seed) for one in pool], np.float32)], []
    for _ in range(horizon):
        actions.append(np.asarray(act(weights, states[-1]), np.float64))
        steps = (one.step(action) for one, action in zip(pool, actions[-1], strict=True))
        states.append(np.array([step.state for step in steps], np.float32))
    return Trajectories(*cast((np.stack(states, 1), np.stack(actions, 1)), np.float32))
