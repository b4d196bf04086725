"""What a learning run knows after some episodes, and what follows from that. Nothing is saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from rollcast.control.inputs import Network, new_input
from rollcast.control.mpc import planner_of
from rollcast.control.optimiser import SEARCH, SHAPED_SEARCH, Optimiser
from rollcast.control.registry import CONTROLLERS
from rollcast.control.search import rate, search
from rollcast.control.tuning import tuner_of
from rollcast.core.errors import RollcastError
from rollcast.core.protocols import Controller
from rollcast.core.seeds import key_from, stream
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import Windows, cut_windows, evenly
from rollcast.models.dynamics import Dynamics, fit_dynamics
from rollcast.models.registry import FITTERS
from rollcast.report.figures import QUANTILES
from rollcast.simulation import review, scenarios
from rollcast.simulation.gradients import Propagation
from rollcast.simulation.registry import NEED_FLOAT64, PROPAGATIONS
from rollcast.simulation.results import Trial
from rollcast.simulation.simulator import Simulator
from rollcast.simulation.starts import resting, with_any_moment, with_best_visited, within_start
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.objective import Objective
from rollcast.tasks.objectives import stated_objective
from rollcast.tasks.scoring import episode_rewards, set_point_of
from rollcast.workflows.defaults import obstacle
from rollcast.workflows.settings import DESIGNED, LearnSettings

STARTS = 128  # a fixed number, so that more data compiles nothing
LONGEST_HOLD = 10  # steps, of a random action


def random_actions(
    task: BoundTask, rng: np.random.Generator
) -> Float[np.ndarray, "horizon action"]:
    horizon, (low, high) = task.horizon, task.bounds
    # White noise averages out, and barely moves a system with inertia.
    holds = rng.integers(1, np.clip(horizon // 10, 1, LONGEST_HOLD), horizon, endpoint=True)
    if choices := task.layout.choices:
        return np.repeat(rng.choice(choices, (horizon, 1)), holds, axis=0)[:horizon]
    return np.repeat(rng.uniform(low, high, (horizon, len(low))), holds, axis=0)[:horizon]


def fit_to_trials(
    task: BoundTask, episodes: Sequence[Episode], settings: LearnSettings, rng: np.random.Generator
) -> Dynamics:
    transitions = cut_windows(episodes, task.layout.history + 1)
    # Past a limit lie stops and collisions, which a smooth model fits at the cost of the rest.
    before, after = (task.within_limits(transitions.states[:, row], stops=True) for row in (-2, -1))
    # Here "paper" means the policy-search paper, whose networks are those of PETS.
    options = settings.model_copy(update={"preset": "pets"} if settings.preset == "paper" else {})
    return fit_dynamics(
        task.layout, transitions[before & after], FITTERS[settings.model], options, rng
    )


def horizon_of(task: BoundTask, settings: LearnSettings, trial: int) -> int:
    early = settings.first_horizon if trial <= settings.first_trials else None
    return min(early or task.horizon, task.horizon)


@dataclass(frozen=True, eq=False)
class Knowledge:
    task: BoundTask
    settings: LearnSettings
    episodes: Sequence[Episode]
    resets: Float[np.ndarray, "rows state"]
    model: Dynamics
    objective: Objective

    def simulator(
        self, exploring: bool = False, starts: Windows | None = None, horizon: int = 0
    ) -> Simulator:
        task, starts = self.task, starts and evenly(starts, STARTS)
        plain = scenarios.simulator_of(
            task, self.model, self.objective, starts, self.settings.noise
        )
        bonus = exploring * self.settings.exploration
        return replace(scenarios.exploring(task, plain, self.episodes, bonus), horizon=horizon)

    def improved(
        self, best: Controller | None, trial: int, advance: Callable[[int], None]
    ) -> tuple[Any, float | None]:
        """The policy for `trial`, and its expected return."""
        task, settings, rng = self.task, self.settings, stream(self.settings.seed, "search", trial)
        if self._plans:
            return planner_of(task, settings), None
        if settings.controller in DESIGNED:
            moments = with_any_moment(task, self._starts(), self.episodes)
            tuner = tuner_of(task, self.model, self.simulator(), moments, settings)
            if (found := tuner.chosen(settings.controller)) is not None:
                parts = self._for_search(trial), key_from(rng), found[1].controller
                return rate(self._propagation(), *parts)[::-1]
        inputs = new_input(task, self.episodes, settings.time_input, self.resets, aims=task.tracks)
        best = best if isinstance(best, Network) else None
        starts: list[Controller] = [best] if best else []
        make = CONTROLLERS[settings.network].make
        starts += [
            make(inputs, task.bounds, settings, rng) for _ in range(settings.restarts - bool(best))
        ]
        # A target that moves is held closely, so its reward is flat nearly everywhere.
        recipe = SHAPED_SEARCH if task.tracks else SEARCH
        optimiser = Optimiser(self._propagation(), recipe, settings.updates, settings.learning_rate)
        simulator = self._for_search(trial, exploring=True)
        with jax.enable_x64(self._precise):
            value, policy = search(
                optimiser, self._cast(simulator), self._cast(starts), rng, advance
            )
        if not np.isfinite(value):
            raise RollcastError(
                f"the return is NaN or infinite in the model, under {settings.propagation}; "
                "check the task's reward"
            )
        return cast(policy, np.float32), value

    def best_of(self, policies: Sequence[Controller]) -> int | None:
        """The trial of the one that this model rates highest."""
        if not (policies and isinstance(policies[-1], Network)):  # a design is as good as its model
            return len(policies) or None
        key = key_from(stream(self.settings.seed, "rating", len(self.episodes)))
        simulator = self._for_search(len(policies) + 1)
        with jax.enable_x64(self._precise):
            simulator, policies = self._cast((simulator, policies))
            rated = [rate(self._propagation(), simulator, key, one).value for one in policies]
        return int(np.argmax(rated)) + 1

    def reviewed(
        self, entry: Trial, policy: Any
    ) -> tuple[Trial, Float[np.ndarray, "5 rows state"]]:
        """A trial beside what this model, which has not seen it, predicts; and those quantiles."""
        task, episode = self.task, self.episodes[entry.episodes_used]
        horizon = self._horizon(entry.trial)
        key = key_from(stream(self.settings.seed, "review", entry.trial))
        simulator = self.simulator(starts=resting(task, episode.states[:1]), horizon=horizon)
        simulator = scenarios.with_set_point(task, simulator, set_point_of(task, episode))
        if episode.signals is not None:
            known = episode.signals.take(np.arange(horizon + task.preview + 1), 0, mode="clip")
            simulator = replace(simulator, signals=cast(known, np.float32))
        if self._plans:
            paths, rewards = review.replayed(task, simulator, episode, policy.lookahead, key)
        else:
            foreseen = scenarios.rollouts_of(task, simulator, policy, key=key)
            paths, rewards = foreseen.states, foreseen.rewards
        real, _ = episode_rewards(task, stated_objective(task, self.episodes), episode, horizon)
        returns = rewards[:, : len(real)].sum(axis=1) + real[rewards.shape[1] :].sum()
        steps = sum(map(len, self.episodes[: entry.episodes_used + 1]))
        findings = {
            "predicted_return": float(returns.mean()),
            "predicted_interval": tuple(np.quantile(returns, [0.05, 0.95]).tolist()),
            "real_return": float(real.sum()),
            "real_steps": steps * task.written.action_repeat,
        }
        return entry.model_copy(update=findings), np.quantile(paths, QUANTILES, axis=0)

    def distributions(self, policy: Controller, trial: int) -> dict[str, np.ndarray | str]:
        """The states under each propagation or, for one that does not apply, why not."""
        if not isinstance(policy, Network):
            return {}
        plain = self.settings.model_copy(update={"noise": "independent", "exploration": 0.0})
        reasons = {name: obstacle(plain, self.task, name) for name in PROPAGATIONS}
        usable = {name: self._propagation(name) for name in PROPAGATIONS if not reasons[name]}
        simulator = self.simulator(starts=self._starts(), horizon=self._lookahead(trial))
        key = key_from(stream(self.settings.seed, "report"))
        paths = review.under_each(self.task, simulator, policy, usable, key)
        return {name: reason or paths[name] for name, reason in reasons.items()}

    @property
    def _plans(self) -> bool:
        return self.settings.controller == "mpc"

    @property
    def _precise(self) -> bool:
        return self.settings.propagation in NEED_FLOAT64

    def _cast(self, tree: Any) -> Any:
        return cast(tree, np.float64 if self._precise else np.float32)

    def _propagation(self, name: str = "") -> Propagation:
        return PROPAGATIONS[name or self.settings.propagation](self.settings.particles)

    def _horizon(self, trial: int) -> int:
        return horizon_of(self.task, self.settings, trial)

    def _lookahead(self, trial: int) -> int:
        return self.settings.lookahead or self._horizon(trial)

    def _starts(self) -> Windows:
        firsts = np.vstack([self.resets, *(one.states[0] for one in self.episodes)])
        if self.task.written.start:
            return within_start(self.task, self.episodes, otherwise=firsts)
        return resting(self.task, firsts)

    def _for_search(self, trial: int, exploring: bool = False) -> Simulator:
        task, starts, horizon = self.task, self._starts(), self._lookahead(trial)
        timed = (
            task.depends_on_time if self.settings.time_input is None else self.settings.time_input
        )
        needed = max(self._horizon(trial), task.written.evaluation_horizon or 0)
        if horizon < needed and not (timed or task.written.reference):
            starts = with_best_visited(task, self.objective, starts, self.episodes, STARTS)
        return self.simulator(exploring, starts, horizon)
