"""What a user should hear before a policy meets the hardware, in sentences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np
from jaxtyping import Float

from rollcast.controllers.guards.flags import Flag
from rollcast.core.errors import RollcastError
from rollcast.core.scaling import Frame, fit_scaler, is_constant, radians_per_unit, wrap
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import some_windows
from rollcast.simulation.results import Outlook, Tests
from rollcast.simulation.scenarios import Rollouts
from rollcast.systems.features import regression_pairs
from rollcast.systems.linearisation import linearise
from rollcast.systems.posterior import Posterior
from rollcast.systems.verdict import CONSTANT, NO_EFFECT, Verdict, unshown_effect
from rollcast.tasks.binding import BoundTask
from rollcast.tasks.goal import Goal


@dataclass(frozen=True)
class Tolerated:
    """The limits beyond which a user is cautioned. They decide nothing else."""

    target_outside: float = 0.02  # how far a target lies outside its logged range, as a share of it
    target_angle: float = 0.2  # how far a target angle lies from the nearest logged one, in radians
    least_covered: float = 0.5  # the share of an action's allowed range that the logs cover
    least_excitation: float = 0.01  # the share of an action's variance that no state explains
    crossing_chance: float = 0.05  # the chance that an episode ends on a limit
    settled_move: float = 0.02  # an action's move in a settled step, as a share of its range
    outside_share: float = 0.2  # the share of the policy's steps that are unlike any in the logs
    excess: float = 1.0  # how far it takes a column beyond the logs, in standard deviations
    staying_quantile: float = 0.8  # of the episodes, at which a lasting excess is measured
    final_loss: float = 0.1  # ½ weight × error² at the end, which costs about as much a step
    slowest_pole: float = 0.999  # of a plant that is taken to come to rest by itself


TOLERATED = Tolerated()


def on_logs(task: BoundTask, logs: Sequence[Episode], unchecked: bool) -> list[str]:
    """Return where the logs cannot support the task. This is known before any training."""
    states = np.vstack([log.states for log in logs])
    notes = _on_targets(task, states) + _on_actions(task, logs)
    if unchecked:
        notes.append("the model was not validated, so the predicted intervals are unchecked")
    return notes


def refuse_unshown(task: BoundTask, model: Posterior, verdict: Verdict | None) -> None:
    """Raise an error if the logs do not show what one of the actions does.

    An action that never varied is held instead, as long as there is another to control by.
    """
    names = model.layout.chosen_names
    reasons = {name: verdict.unshown.get(name) for name in names} if verdict else {}
    if np.all(np.ptp(task.bounds, axis=0) == 0):
        reasons = {names[0]: f"{CONSTANT}; log steps of it, over the range that it may take"}
    # A nonlinear model may show an effect elsewhere than at the mean of its logs.
    is_certain = all(reasons.values()) or model.is_linear
    for name, reason in reasons.items():
        if reason is None or reason == CONSTANT or (reason == NO_EFFECT and not is_certain):
            continue
        raise RollcastError(unshown_effect(name, reason))


def on_holding(model: Posterior, frame: Frame, goal: Goal | None) -> tuple[str, ...]:
    """Return a caution if holding the action, as the guards do, does not keep the plant safe.

    The plant is linearised at its target. `goal` is scaled by the `frame`.
    """
    (state, _), (inputs, _) = model.usual
    if goal is not None:
        target = np.asarray(goal.path, float)[-1].copy()  # with no target it is 0, the logs' mean
        target[list(goal.ranged)] = np.asarray(goal.ranges).mean(axis=0)
        state = frame.physical(target)
    with jax.enable_x64(True):
        (A,) = linearise(cast(model, np.float64), state, inputs).A
    if np.isfinite(A).all() and np.abs(np.linalg.eigvals(A)).max() < TOLERATED.slowest_pole:
        return ()
    return (
        "In the model, this plant is unstable or does not settle by itself, so no held action "
        f"keeps it safe. Flag {Flag.HOLDING.value}, which says that the action is held, must trip "
        "an interlock.",
    )


def on_outlook(
    task: BoundTask, outlook: Outlook, rollouts: Rollouts, logs: Sequence[Episode]
) -> list[str]:
    """Return what is worrying in the model's own expectations of a policy."""
    notes = [
        f"in the model, {crossing.chance:.0%} of episodes end with {crossing.limit}"
        for crossing in outlook.crossings
        if crossing.chance > TOLERATED.crossing_chance
    ]
    for name, error in outlook.final_error.items():
        weight = task.weights[task.layout.state_names.index(name)]
        if 0.5 * weight * error**2 > TOLERATED.final_loss:
            notes.append(f"in the model, '{name}' ends {error:.3g} away from its target")
    notes += _on_set_points(task, outlook, rollouts)
    if outlook.logged is not None and outlook.predicted.mean <= outlook.logged.mean:
        notes.append("the policy is predicted to do no better than the logged runs")
    if outlook.tests is None:
        return notes + _on_going_outside(task, outlook)
    # Feedback that bears errors of gain and delay also bears a short stay outside the logs.
    return notes + _on_tests(task, outlook.tests) + _on_staying_outside(task, rollouts, logs)


def _on_set_points(task: BoundTask, outlook: Outlook, rollouts: Rollouts) -> list[str]:
    """Name the end of a range of set points that is missed, if the range as a whole is not."""
    late = slice(-max(task.horizon // 10, 1), None)
    errors, notes = np.abs(rollouts.errors(task)[:, late].mean(axis=1)), []
    for column in set(task.ranged) & set(task.weights):
        name, set_points = task.layout.state_names[column], rollouts.targets[:, -1, column]
        tolerated = np.sqrt(2 * TOLERATED.final_loss / task.weights[column])
        order, count = np.argsort(set_points), max(len(set_points) // 8, 1)
        for end in order[:count], order[-count:]:
            error = np.median(errors[end, column])
            if outlook.final_error[name] <= tolerated < error:
                notes.append(
                    f"in the model, '{name}' ends {error:.3g} away from set points near "
                    f"{np.median(set_points[end]):.3g}; a limit or a bound may keep it off"
                )
    return notes


def _on_tests(task: BoundTask, tests: Tests) -> list[str]:
    rate_costs = task.of_actions("rate_costs")
    notes = [
        f"once settled, the policy moves '{name}' by {move:.0%} of its range a step; give it "
        "[rate_costs]"
        for (name, move), rate_cost, levels in zip(
            tests.moves.items(), rate_costs, task.levels, strict=True
        )
        if move > TOLERATED.settled_move and not (rate_cost or levels)
    ]
    notes += [f"in the model, the loop {test}" for test in tests.failed]
    for cycle in tests.cycles:
        swings = " and ".join(f"'{name}' by {size:.2g}" for name, size in cycle.swing.items())
        notes.append(
            f"'{cycle.action}' sticks, so in the model the loop keeps cycling, and swings {swings} "
            f"with a period of {cycle.period:.3g}; service the valve"
        )
    return notes


def _on_going_outside(task: BoundTask, outlook: Outlook) -> list[str]:
    notes = []
    if outlook.outside_share > TOLERATED.outside_share:
        notes.append(
            f"{outlook.outside_share:.0%} of the policy's steps are unlike any in the logs; "
            "run it under supervision, log that, and refit"
        )
    # Changes of state are left out: under sensor noise, drift alone takes them past their record.
    columns = task.layout.state_names + task.layout.action_names
    return notes + [
        f"the policy takes '{name}' {excess:.1f} standard deviations beyond the logs, "
        "where the model is guessing"
        for name, excess in outlook.excess.items()
        if name in columns and excess > TOLERATED.excess
    ]


def _on_staying_outside(task: BoundTask, rollouts: Rollouts, logs: Sequence[Episode]) -> list[str]:
    """Judge each column by its median over the second half of an episode."""
    logged = np.vstack([np.hstack([log.states[:-1], log.actions]) for log in logs])
    late = np.dstack([rollouts.states[:, 1:], rollouts.actions])[:, task.horizon // 2 :]
    settled = np.median(late, axis=1)
    beyond = np.maximum(logged.min(axis=0) - settled, settled - logged.max(axis=0))
    beyond /= logged.std(axis=0) + 1e-300
    beyond[:, list(task.layout.angles)] = 0
    excesses = np.quantile(beyond, TOLERATED.staying_quantile, axis=0)
    return [
        f"the policy keeps '{name}' {excess:.1f} standard deviations beyond the logs, where the "
        "model is guessing; run it under supervision, log that, and refit"
        for name, excess in zip(task.columns, excesses, strict=False)
        if excess > TOLERATED.excess
    ]


def _on_targets(task: BoundTask, states: Float[np.ndarray, "rows state"]) -> list[str]:
    layout = task.layout
    notes = []
    for column, wanted in task.wanted.items():
        seen = states[:, column]
        turn = layout.turns[column]
        for target in sorted(set(wanted)):
            if turn:
                gap = np.abs(wrap((seen - target)[:, None], (turn,))).min()
                is_outside = gap * radians_per_unit(layout.turns)[column] > TOLERATED.target_angle
                unit = "degrees" if column in layout.degrees else "radians"
                extent = f"come no nearer than {gap:.2f} {unit}"
            else:
                gap = max(seen.min() - target, target - seen.max())
                is_outside = gap > TOLERATED.target_outside * np.ptp(seen)
                extent = f"run from {seen.min():.4g} to {seen.max():.4g}"
            if is_outside:
                notes.append(
                    f"the target {layout.state_names[column]} = {target:g} is outside the logs, "
                    f"which {extent}; the model cannot vouch for it, so log there first"
                )
    return notes


def _on_actions(task: BoundTask, logs: Sequence[Episode]) -> list[str]:
    actions = np.vstack([log.actions for log in logs])
    excitation = _unexplained_shares(task, logs)
    notes = []
    for column, name in enumerate(task.layout.action_names):
        seen = actions[:, column]
        low, high = task.bounds[:, column]
        covered = min(seen.max(), high) - max(seen.min(), low)
        if is_constant(actions)[column]:
            notes.append(
                f"'{name}' never varied in the logs, so its effect is unknown; "
                f"the policy holds it at {low:g}"
            )
        elif task.written.reward and covered < TOLERATED.least_covered * (high - low):
            notes.append(
                f"the logs hold '{name}' only from {seen.min():.4g} to {seen.max():.4g}, and the "
                f"task allows {low:g} to {high:g}; log the whole range, or narrow [actions]"
            )
        elif excitation[column] < TOLERATED.least_excitation:
            notes.append(
                f"in the logs '{name}' follows from the states, as under a fixed controller, so "
                "the model cannot tell their effects apart; log runs with noise added to it"
            )
    return notes


def _unexplained_shares(task: BoundTask, logs: Sequence[Episode]) -> Float[np.ndarray, " action"]:
    """Return the share of each action's variance that no linear feedback of the states explains."""
    layout = replace(task.layout, choices=(), history=task.layout.lags, delays=())
    features, _ = regression_pairs(layout, some_windows(logs, layout.history + 1))
    features = fit_scaler(features).on_host(features)
    # The features are those of the states, and then every step's actions, the newest last.
    states = features[:, : -(layout.history + 1) * layout.n_action]
    newest_actions = features[:, -layout.n_action :]
    gains = np.linalg.lstsq(states, newest_actions)[0]
    return np.var(newest_actions - states @ gains, axis=0)
