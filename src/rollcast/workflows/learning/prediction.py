"""A trial beside what was predicted for it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.report.figures import QUANTILES
from rollcast.simulation import review, scenarios
from rollcast.simulation.results import Trial
from rollcast.simulation.starts import just_begun
from rollcast.tasks.objectives import stated_objective
from rollcast.tasks.scoring import episode_rewards, set_point_of
from rollcast.workflows.learning.knowledge import Knowledge, horizon_of

FADE = 0.7  # of an error, with each later trial
WIDTH = 2.0  # times the largest faded error: that holds 88% of Gaussian errors
CLAIMED = 0.5  # the share of its claimed gain that a first model is taken to be wrong by


def reviewed(
    known: Knowledge, trials: Sequence[Trial], policy: Any, episode: Episode
) -> tuple[Trial, Float[np.ndarray, "5 rows state"]]:
    """The last of `trials`, by what was `known` before its `episode`; and its states' quantiles."""
    task, settings, entry = known.task, known.settings, trials[-1]
    horizon = horizon_of(task, settings, entry.trial)
    key = key_from(stream(settings.seed, "review", entry.trial))
    simulator = known.simulator(starts=just_begun(task, episode.states[:1]), horizon=horizon)
    simulator = scenarios.with_set_point(task, simulator, set_point_of(task, episode))
    if episode.signals is not None:
        given = episode.signals.take(np.arange(horizon + task.preview + 1), 0, mode="clip")
        simulator = replace(simulator, signals=cast(given, np.float32))
    if settings.controller == "mpc":
        paths, rewards = review.replayed(task, simulator, episode, policy.lookahead, key)
    else:
        foreseen = scenarios.rollouts_of(task, simulator, policy, key=key)
        paths, rewards = foreseen.states, foreseen.rewards
    objective = stated_objective(task, [*known.episodes, episode])
    real, _ = episode_rewards(task, objective, episode, horizon)
    returns = rewards[:, : len(real)].sum(axis=1) + real[rewards.shape[1] :].sum()
    seen = [episode_rewards(task, objective, one, horizon)[0] for one in known.episodes]
    findings = {
        "predicted_return": float(returns.mean()),
        "predicted_interval": _interval(
            returns, rewards[:, : len(real)], np.concatenate(seen), trials[:-1]
        ),
        "real_return": float(real.sum()),
        "real_steps": (known.steps + len(episode)) * task.written.action_repeat,
    }
    return entry.model_copy(update=findings), np.quantile(paths, QUANTILES, axis=0)


def _interval(
    returns: Float[np.ndarray, " sample"],
    rewards: Float[np.ndarray, "sample step"],
    seen: Float[np.ndarray, " _"],
    earlier: Sequence[Trial],
) -> tuple[float, float]:
    """A search favours the policies that its model is wrong about, which no draw from that model
    shows. So the interval also holds errors like those of the earlier predictions."""
    mean, steps, (low, high) = returns.mean(), rewards.shape[1], np.quantile(returns, [0.05, 0.95])
    errors = [
        abs(one.real_return - one.predicted_return)
        for one in earlier
        if one.real_return is not None and one.predicted_return is not None
    ]
    errors = errors or [CLAIMED * abs(mean - steps * seen.mean())]
    half = WIDTH * np.max(errors[::-1] * FADE ** np.arange(len(errors)))
    each = np.append(rewards, seen)
    wide = np.clip([mean - half, mean + half], steps * each.min(), steps * each.max())
    return float(min(low, wide[0])), float(max(high, wide[1]))
