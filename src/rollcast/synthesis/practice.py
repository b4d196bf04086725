"""A large system's actor-critic, which is carried from each fit of the model to the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from rollcast.controllers.actor import Actor, ActorCritic, new_actor_critic
from rollcast.controllers.inputs import new_input
from rollcast.core.seeds import key_from
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.simulation import scenarios
from rollcast.simulation.sampling import Sampling
from rollcast.simulation.simulator import Simulator
from rollcast.simulation.starts import resting
from rollcast.synthesis.critic import ActorCriticTrainer, training_of
from rollcast.synthesis.designer import Designer
from rollcast.synthesis.problem import ControlProblem, Trained
from rollcast.synthesis.search import rate
from rollcast.synthesis.trial_problem import TrialProblem
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.objective import Objective
from rollcast.tasks.scoring import episode_rewards


class Rollout(NamedTuple):
    """The short rollouts that the actor learns from."""

    steps: int
    discount: float
    learning_rate: float


@dataclass(frozen=True)
class Regimen:
    """How much the actor-critic practises after each fit, from where, and with how much noise."""

    first_updates: int = 500
    fewest_updates: int = 300
    most_updates: int = 2000
    updates_per_step: float = 1.5  # of the real system
    chunk: int = 50  # updates in one compiled call
    starts: int = 4096
    early_share: float = 8.0  # times their share of an episode: that of the starts after a reset
    # In steady motion the near future tells all, and more rollouts beat longer ones.
    steady_from: int = 200  # steps in an episode that cannot end
    steady: Rollout = Rollout(5, 0.98, 3e-4)  # noqa: RUF009
    # A fall or a goal is many steps off, and only the model shows what leads there.
    longest: Rollout = Rollout(32, 0.997, 1e-3)  # noqa: RUF009
    least_discount: float = 0.9
    value_unit: float = 0.3  # of the critics, as a share of a typical discounted return
    temperature: float = 0.1  # at first, as a share of the rewards' standard deviation
    least_temperature: float = 3e-4  # as a share of a typical reward
    noise: float = 0.3  # of the actor, as a share of its recent actions' standard deviation
    recent_steps: int = 250
    survival: float = 3.0  # what a step alive is worth while episodes end at once, in mean rewards
    recent_episodes: int = 6


REGIMEN = Regimen()


class Practice(NamedTuple):
    """What a large system's actor-critic has come to."""

    learner: ActorCritic
    best: Actor  # of all its actors so far, by whole episodes in the latest model
    value: Float[Array, ""]  # the expected return of its own actor


class ActorCriticDesigner(Designer):
    """Gives the actor that `practised` trained along with the model."""

    name = "actor-critic"
    can_be_named = False

    def is_automatic(self, problem: ControlProblem) -> bool:
        return isinstance(problem, TrialProblem) and problem.actor is not None

    def design(self, problem: ControlProblem) -> Iterator[Trained]:
        assert isinstance(problem, TrialProblem)
        assert problem.actor is not None
        yield problem.actor


def suits_a_critic(task: BoundTask, objective: Objective) -> bool:
    """Return whether the system is large, and its state is all that the future depends on."""
    is_limited = task.rate_limits or task.switching
    has_more = task.lags or task.tracks or task.signals or is_limited or task.depends_on_time
    has_a_regulator = task.is_loop or objective.errors
    return task.is_large and not (has_more or task.layout.order or has_a_regulator)


def practise(
    task: BoundTask,
    simulator: Simulator,
    episodes: Sequence[Episode],
    resets: Float[np.ndarray, "rows state"],
    last: Practice | None,
    new_steps: int,
    rng: np.random.Generator,
) -> Practice:
    """Return the actor-critic after more updates, as many as the `new_steps` of data call for.

    `simulator` runs whole episodes in the latest model.
    """
    objective = simulator.objective
    rewards = [episode_rewards(task, objective, episode, len(episode))[0] for episode in episodes]
    # Values count from what an episode that is over goes on earning.
    gains = np.concatenate(rewards) - float(objective.terminal_reward) * objective.can_end
    improver = _improver(task, simulator, episodes, gains)
    typical_gain = np.sqrt(np.mean(gains**2)) + float(improver.survival) + 1e-9
    unit = REGIMEN.value_unit * typical_gain / (1 - float(improver.discount))
    inputs = new_input(task, episodes, False, resets, aims=False)
    if last is None:
        temperature = REGIMEN.temperature * gains.std() + REGIMEN.least_temperature * typical_gain
        learner = new_actor_critic(inputs, task.bounds, unit, temperature, rng)
    else:
        learner = last.learner.rescaled(inputs, unit)

    states = _starts(task, simulator, episodes, learner.actor, improver.simulator.horizon, rng)
    starts = scenarios.estimates(task, simulator.model, resting(task, states))
    improver = replace(improver, simulator=replace(improver.simulator, starts=starts))
    fewest = REGIMEN.first_updates if last is None else REGIMEN.fewest_updates
    updates = int(np.clip(REGIMEN.updates_per_step * new_steps, fewest, REGIMEN.most_updates))
    training = training_of(learner)
    for _ in range(updates // REGIMEN.chunk):
        training = improver.advance(training, key_from(rng), REGIMEN.chunk)

    key, best = key_from(rng), training.average.actor
    value = rate(Sampling(1), simulator, key, best).value
    if last is not None and rate(Sampling(1), simulator, key, last.best).value > value:
        best = last.best
    return Practice(training.average, best, cast(np.float64(value), np.float32))


def _rollout(task: BoundTask, objective: Objective) -> Rollout:
    if task.horizon > REGIMEN.steady_from and not objective.can_end:
        return REGIMEN.steady
    longest = REGIMEN.longest
    steps = int(np.clip(task.horizon // 3, 2, longest.steps))
    discount = float(np.clip(1 - 2 / task.horizon, REGIMEN.least_discount, longest.discount))
    return Rollout(steps, discount, longest.learning_rate)


def _improver(
    task: BoundTask,
    simulator: Simulator,
    episodes: Sequence[Episode],
    gains: Float[np.ndarray, " steps"],
) -> ActorCriticTrainer:
    rollout = _rollout(task, simulator.objective)
    # A dash that ends in a fall is a local optimum, unless lasting comes first.
    lost_shares = [
        episode.terminated * (1 - len(episode) / task.horizon)
        for episode in episodes[-REGIMEN.recent_episodes :]
    ]
    survival = REGIMEN.survival * np.mean(lost_shares) * max(gains.mean(), 0)
    recent = np.vstack([episode.actions for episode in episodes])[-REGIMEN.recent_steps :]
    half_ranges = np.ptp(task.bounds, axis=0) / 2
    deviations = REGIMEN.noise * recent.std(axis=0) / (half_ranges + 1e-30) + 1e-3
    entropy = np.log(deviations * np.sqrt(2 * np.pi)).mean() + 0.5  # of a Gaussian
    numbers = np.array([rollout.discount, rollout.learning_rate, entropy, survival])
    change = scenarios.typical_change(task, episodes)
    short = replace(simulator, horizon=rollout.steps)
    return ActorCriticTrainer(short, *cast((*numbers, change), np.float32))


def _starts(
    task: BoundTask,
    simulator: Simulator,
    episodes: Sequence[Episode],
    actor: Actor,
    steps: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "start state"]:
    """Return states that trials reached, the later the likelier, and some soon after a reset."""
    visited = np.vstack([episode.states[:-1] for episode in episodes])
    states = visited[(len(visited) * np.sqrt(rng.random(REGIMEN.starts))).astype(int)]
    paths = scenarios.rollouts_of(task, simulator, actor, key=key_from(rng))
    early = paths.states[:, :steps][paths.alive[:, :steps]]
    count = int(REGIMEN.starts * min(REGIMEN.early_share * steps / task.horizon, 0.5))
    states[:count] = early[rng.integers(len(early), size=count)]
    return rng.permutation(states)
