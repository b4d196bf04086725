"""A large system's actor-critic, carried from each fit to the next."""

import json
import os
from dataclasses import replace
from typing import Any

import numpy as np

from rollcast.control.actor import new_actor_critic
from rollcast.control.critic import Improver, training_of
from rollcast.control.inputs import new_input
from rollcast.control.search import rate
from rollcast.core.seeds import key_from
from rollcast.core.trees import cast
from rollcast.data.windows import Windows
from rollcast.simulation import scenarios
from rollcast.simulation.sampling import Sampling
from rollcast.simulation.starts import resting
from rollcast.tasks.scoring import episode_rewards
from rollcast.workflows.learning.knowledge import Knowledge, Practice

X = json.loads(os.environ.get("X", "{}"))

ROLLOUT = X.get("h", 32)  # steps
STARTS = 4096
CHUNK = 50  # updates
FIRST_UPDATES, FEWEST_UPDATES, MOST_UPDATES = 500, X.get("few", 150), 2000
UPDATES_A_STEP = X.get("ups", 1.5)
SPREAD = X.get("jit", 0.3)  # of the actor's noise, as a share of its actions' standard deviation
RECENT = 250  # steps


def uses_critic(known: Knowledge) -> bool:
    """A critic values a state, so that must be all that the future depends on."""
    task = known.task
    has_more = task.lags or task.tracks or task.signals or task.rate_limits or task.depends_on_time
    is_plain = not (has_more or task.is_loop or known.objective.errors)
    return known.settings.controller == "auto" and task.is_large and is_plain


def practised(
    known: Knowledge, last: Practice | None, new_steps: int, rng: np.random.Generator
) -> Practice:
    task, episodes = known.task, known.episodes
    rewards = np.concatenate([episode_rewards(task, known.objective, one, len(one))[0] for one in episodes])
    gains = rewards - float(known.objective.terminal_reward) * known.objective.can_end
    discount = X.get("g") or float(np.clip(1 - 2 / task.horizon, 0.9, 0.997))
    lost = np.mean([one.terminated * (1 - len(one) / task.horizon) for one in episodes[-6:]])
    bonus = X.get("k", 1) * lost * max(gains.mean(), 0)
    unit = 0.3 * (np.sqrt(np.mean(gains**2)) + bonus + 1e-9) / (1 - discount)
    inputs = new_input(task, episodes, False, known.resets, aims=False)
    if last is None:
        learner = new_actor_critic(inputs, task.bounds, unit, 0.1 * gains.std() + 1e-3 * unit * (1 - discount), rng)
    else:
        learner = last.learner.rescaled(inputs, unit)
    recent = np.vstack([one.actions for one in episodes])[-RECENT:]
    spread = SPREAD * recent.std(axis=0) / (np.ptp(task.bounds, axis=0) / 2 + 1e-30) + 1e-3
    entropy = np.log(spread * np.sqrt(2 * np.pi * np.e)).mean()
    whole = known.simulator(starts=known.starts())
    starts = scenarios.estimates(task, whole.model, _starts(known, whole, learner.actor, rng))
    parts = np.float64(discount), scenarios.typical_change(task, episodes), entropy, np.float64(bonus)
    improver = Improver(replace(whole, starts=starts, horizon=ROLLOUT), *cast(parts, np.float32))
    updates = np.clip(UPDATES_A_STEP * new_steps, FEWEST_UPDATES if last else FIRST_UPDATES, MOST_UPDATES)
    training = training_of(learner)
    for _ in range(int(updates) // CHUNK):
        training, _ = improver.advance(training, key_from(rng), CHUNK)
    key, actor = key_from(rng), training.average.actor
    rated = [rate(Sampling(1), whole, key, one) for one in (actor, *[last.best] * bool(last))] if last else [rate(Sampling(1), whole, key, actor)]
    best = max(rated, key=lambda one: one.value)
    if X.get("say"): print("   ", known.steps, [round(one.value, 1) for one in rated], flush=True)
    return Practice(training.average, best.policy, cast(np.float64(rated[0].value), np.float32))


def _starts(known: Knowledge, whole: Any, actor: Any, rng: np.random.Generator) -> Windows:
    """States that trials reached, the later the likelier; and those that episodes begin in."""
    visited = np.vstack([one.states[:-1] for one in known.episodes])
    states = visited[(len(visited) * rng.random(STARTS) ** 0.5).astype(int)]
    share = int(STARTS * X.get("im", 0.25))
    if share:
        paths = scenarios.rollouts_of(known.task, whole, actor, key=key_from(rng))
        early = paths.states[:, :ROLLOUT][paths.alive[:, :ROLLOUT]]
        states[:share] = early[rng.integers(len(early), size=share)]
    return resting(known.task, rng.permutation(states))
