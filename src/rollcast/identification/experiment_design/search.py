"""The search for the run that leaves the least uncertainty, and keeps the task's limits.

Random steps of many lengths are rated by the criterion. The best are refined by gradient, and each
candidate is then scaled towards rest until few enough drawn systems cross a limit.
"""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rollcast.core.seeds import key_from
from rollcast.core.trees import cast
from rollcast.identification.experiment_design.criterion import Criterion, criterion_for
from rollcast.identification.experiment_design.descent import minimise_in_unit_box
from rollcast.identification.experiment_design.plants import ACTUATOR_ERRORS, Actions, DrawnPlants
from rollcast.identification.experiment_design.rivals import Rivals
from rollcast.simulation.simulator import Simulator
from rollcast.systems.extrapolation import edges_of

logger = logging.getLogger(__name__)

HostActions = Float[np.ndarray, "steps action"]


@dataclass(frozen=True)
class Search:
    """The sizes of the search. The values are rollcast's own."""

    random_runs: int = 24
    refined_runs: int = 2  # the best of the random ones
    updates: int = 80  # of each refinement
    rough_checks: int = 64  # noisy systems that must keep the limits during the search
    final_checks: int = 1000  # and those that check each finalist
    crossing_price: float = 100.0  # of a unit of margin, beside the logarithm of the criterion
    shrink_factor: float = 0.85
    shrinkings: int = 12  # before a run that still crosses the limits is given up for rest


SEARCH = Search()


class DesignedRun(NamedTuple):
    """The actions to log, and what the model expects of them."""

    actions: HostActions
    variance_left: float  # the share of the task's variance that the run should leave
    variance_left_by_chance: float  # the median of that, over random steps that keep the limits
    crossing_share: float  # of the drawn systems, in which the run crosses a limit


class _Candidate(NamedTuple):
    actions: HostActions  # within the rate limits
    variance_left: float
    crossing_share: float
    is_safe: bool

    @property
    def rank(self) -> tuple[bool, float]:
        """The least is the best: safe runs come first, and then the most informative."""
        return not self.is_safe, self.variance_left


def design_run(
    simulator: Simulator,
    logged_actions: Float[np.ndarray, "rows action"],
    *,
    rest: Float[np.ndarray, " action"],
    largest_move: Float[np.ndarray, " action"],
    trusts_actuators: bool,
    watched: tuple[int, ...],
    choices: tuple[int, ...],
    steps: int,
    risk: float,
    rng: np.random.Generator,
    rivals: Rivals | None = None,
) -> DesignedRun:
    """Return the `steps` actions that most reduce the model's uncertainty in the simulator's task.

    Args:
        simulator: The model, with smooth noise, and the task.
        logged_actions: The actions that the model was fitted to.
        rest: The action that comes nearest to holding the plant still. The run starts from it.
        largest_move: The most that each action may move in a step.
        trusts_actuators: Whether the model is taken to know what any action does. If it is not,
            the drawn systems get the errors of `ActuatorErrors`.
        watched: The states that the task reads.
        choices: The values of a discrete action, or none.
        steps: The length of the run.
        risk: The share of the drawn systems in which the run may cross a limit. It is exceeded
            only if resting exceeds it, or if the action is discrete and every random run does.
        rng: The source of all randomness.
        rivals: The mixture, if the simulator's model leads one. What a run leaves of the members'
            disagreement then counts as much as what it leaves of the lead's uncertainty.
    """
    bounds = np.asarray(simulator.bounds)
    known_range = bounds if trusts_actuators else edges_of(logged_actions)
    gain_error = np.array(0.0 if trusts_actuators else ACTUATOR_ERRORS.gain)
    plants = DrawnPlants(
        replace(simulator, freezes=False),
        key_from(rng),
        *cast((rest, largest_move, known_range, gain_error), np.float32),
    )
    criterion = criterion_for(plants, logged_actions, watched, steps, rng)
    check_key, refining_key = key_from(rng), key_from(rng)

    # A discrete action has nothing between its values, so it is neither shrunk nor refined.
    shrinking = np.append(SEARCH.shrink_factor ** np.arange(SEARCH.shrinkings + 1), 0.0)
    scales = np.ones(1) if choices else shrinking

    def made_safe(actions: HostActions, checks: int) -> _Candidate:
        return _shrunk_until_safe(criterion, actions, scales, risk, check_key, checks)

    of_rivals = None if rivals is None else rivals.criterion(criterion, watched)

    def among_rivals(runs: list[_Candidate]) -> list[_Candidate]:
        if rivals is None or of_rivals is None:
            return runs
        left = rivals.variances_left(of_rivals, np.array([run.actions for run in runs], float))
        pairs = zip(runs, left, strict=True)
        return [run._replace(variance_left=(run.variance_left + own) / 2) for run, own in pairs]

    holds = np.geomspace(1, max(steps / 4, 1), SEARCH.random_runs).round().astype(int).tolist()
    random_runs = [
        made_safe(_random_steps(steps, hold, bounds, choices, rng), SEARCH.rough_checks)
        for hold in holds
    ]
    random_runs = among_rivals(random_runs)
    ranking = sorted(range(len(holds)), key=lambda index: random_runs[index].rank)
    finalists = [random_runs[ranking[0]].actions]
    if not choices:
        finalists += [
            _refined(criterion, random_runs[index].actions, holds[index], refining_key)
            for index in ranking[: SEARCH.refined_runs]
        ]
    checked = among_rivals([made_safe(actions, SEARCH.final_checks) for actions in finalists])
    best = min(checked, key=lambda candidate: candidate.rank)
    by_chance = float(np.median([run.variance_left for run in random_runs]))
    logger.info(
        "The designed run should leave %.3g of the task's variance, and random steps %.3g.",
        best.variance_left,
        by_chance,
    )
    return DesignedRun(best.actions, best.variance_left, by_chance, best.crossing_share)


def _random_steps(
    steps: int,
    hold: int,
    bounds: Float[np.ndarray, "2 action"],
    choices: tuple[int, ...],
    rng: np.random.Generator,
) -> HostActions:
    """Return random levels, each held for between a half and one and a half times `hold` steps."""
    shape = steps, bounds.shape[1]
    levels = rng.choice(choices, shape) if choices else rng.uniform(bounds[0], bounds[1], shape)
    lengths = rng.integers(max(hold // 2, 1), 3 * hold // 2, shape, endpoint=True)
    columns = [np.repeat(levels[:, i], lengths[:, i])[:steps] for i in range(shape[1])]
    return np.column_stack(columns).astype(float)


def _shrunk_until_safe(
    criterion: Criterion,
    actions: HostActions,
    scales: Float[np.ndarray, " scale"],
    risk: float,
    key: PRNGKeyArray,
    checks: int,
) -> _Candidate:
    """Return the run at the first of the `scales` about rest that is safe, or else at the last."""
    rest = np.asarray(criterion.plants.rest)
    for scale in scales:
        wanted = cast(rest + scale * (actions - rest), np.float32)
        applied, variance_left, crossings = jax.device_get(_rate(criterion, wanted, key, checks))
        is_safe = bool(crossings <= risk * checks)
        if is_safe:
            break
    variance_left = np.nan_to_num(variance_left, nan=1)
    return _Candidate(applied, float(variance_left), int(crossings) / checks, is_safe)


@eqx.filter_jit
def _rate(
    criterion: Criterion, wanted: Actions, key: PRNGKeyArray, checks: int
) -> tuple[Actions, Float[Array, ""], Int[Array, ""]]:
    """Return the rate-limited run, its criterion, and how many noisy systems cross a limit."""
    actions = criterion.plants.rate_limited(wanted)
    crossings = jnp.sum(criterion.plants.least_margins(actions, key, checks).min(axis=0) < 0)
    return actions, criterion.variance_left(actions), crossings


def _refined(
    criterion: Criterion, actions: HostActions, hold: int, key: PRNGKeyArray
) -> HostActions:
    """Return random steps of about `hold`, improved by gradient.

    Each action stays held for half of `hold`, which tells as much and is kinder to an actuator.
    """
    low, high = np.asarray(criterion.plants.simulator.bounds)
    knot_length = max(hold // 2, 1)
    shares = (actions - low) / (high - low + 1e-30)
    # The knots are padded to the length of the run, so that every `hold` shares one program.
    knots = cast(np.resize(shares[::knot_length], shares.shape), np.float32)
    knot_of_step = jax.device_put(np.arange(len(actions)) // knot_length)
    return np.asarray(_optimise_knots(criterion, knots, knot_of_step, key))


@eqx.filter_jit
def _optimise_knots(
    criterion: Criterion, knots: Actions, knot_of_step: Int[Array, " steps"], key: PRNGKeyArray
) -> Actions:
    """Minimise the criterion's logarithm plus the price of crossings. Knots are shares of range."""
    plants = criterion.plants
    low, high = plants.simulator.bounds

    def actions_of(shares: Array) -> Array:
        return plants.rate_limited((low + shares * (high - low))[knot_of_step])

    def loss(shares: Array) -> Array:
        actions = actions_of(shares)
        log_variance = jnp.log(criterion.variance_left(actions))
        if not plants.simulator.objective.can_end:
            return log_variance
        # The worst of a few systems, less a standard deviation, stands for the worst of many.
        margins = plants.least_margins(actions, key, SEARCH.rough_checks)
        worst = margins.min(axis=1) - jax.lax.stop_gradient(margins.std(axis=1))
        return log_variance + SEARCH.crossing_price * jnp.mean(jax.nn.relu(-worst))

    return actions_of(minimise_in_unit_box(loss, knots, SEARCH.updates))
