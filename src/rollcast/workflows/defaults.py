"""Defaults that follow the task and the choices made, and what cannot go together."""

from collections.abc import Iterable, Iterator, Mapping

from rollcast.core.errors import RollcastError
from rollcast.core.settings import Noise, noted
from rollcast.identification.options import ENSEMBLES, PHYSICS
from rollcast.synthesis.designers import is_network, is_planner, network_named
from rollcast.synthesis.mpc import lookahead_of
from rollcast.systems.physics.equations import read_physics
from rollcast.tasks.binding import BoundTask
from rollcast.workflows.settings import TRAINED, ControlSettings, LearnSettings, TrainSettings

Given = Mapping[str, object]  # settings by name, before they are checked

TRIALS = 8
PAPER_TRIALS = 15
SEARCH_LOOKAHEAD = 80  # for an environment's own reward, whose episodes may be very long
MPC_LOOKAHEAD = 30
# Table I's usual column, and the authors' optimiser. A task's own `paper` table goes over it.
PAPER_SEARCH = {"units": 35, "particles": 100, "restarts": 4, "updates": 250, "learning_rate": 0.2}
# Equations hold far from the data, so there the search, not the model, limits a first trial.
PHYSICS_SEARCH = {"restarts": 4, "updates": 800, "particles": 32}
SAC = {"epochs": 40, "updates": 500, "learning_rate": 1e-3, "memory": 32, "units": 64}
# Table 3. It leaves the networks and the replay's size to the code that the paper follows.
PAPER_SAC = {
    "algorithm": "sac",
    "epochs": 250,
    "updates": 1000,
    "learning_rate": 3e-4,
    "memory": 128,
    "units": 128,
    "batch": 256,
    "lookback": 64,
    "gather": 1000,
    "replay": 1_000_000,
    "target_rate": 5e-3,
    "drift": 0.0,
}
MAX_PLANNED_STEPS = 2_000_000  # population × particles × lookahead
MAX_UNROLLED = 20_000_000  # steps in one update × units
MAX_REPLAY_VALUES = 100_000_000
MAX_PREDICTED_VALUES = 50_000_000


def learn_settings(task: BoundTask, given: Given, so_far: Given | None = None) -> LearnSettings:
    """Return the checked settings of `learn`. `so_far` has those of a run that is resumed."""
    given, so_far = {**task.written.settings, **given}, so_far or {}
    has_a_choice = task.is_loop or task.learns_reward or task.is_large
    controller = _controller(task, LearnSettings, given, so_far, has_a_choice)
    settings = LearnSettings.of(given, _implied_for_learn(task, controller, given, so_far))
    if settings.physics is not None:
        read_physics(settings.physics, task.layout)  # before a real step is spent
    _refuse(_against_learning(task.with_history(settings.history), settings))
    return settings


def train_settings(
    task: BoundTask, noise: Noise, given: Given, so_far: Given | None = None
) -> TrainSettings:
    """Return the checked settings of `train`.

    `noise` is the model's own, and `so_far` has the settings of a run that is resumed.
    """
    controller = _controller(task, TrainSettings, given, so_far or {}, task.written.reward is None)
    implied: dict[str, object] = {
        "controller": controller,
        "noise": noise,
        "time_input": task.depends_on_time,
        "episodes": min(_most_episodes(task), 1000),
    }
    if is_planner(controller):
        lookahead = lookahead_of(task, float(max(task.layout.delays, default=0)))
        implied |= {"episodes": 40, "particles": 5, "lookahead": lookahead}
    elif given.get("preset") == "paper":
        implied |= PAPER_SAC
        implied["epochs"] = task.written.paper.get("epochs", PAPER_SAC["epochs"])
    elif given.get("algorithm") == "sac":
        implied |= SAC
    settings = TrainSettings.of(given, implied)
    if settings.episodes != implied["episodes"] and settings.episodes > _most_episodes(task):
        _refuse([f"{settings.episodes:,} episodes are past {MAX_PREDICTED_VALUES:,} values"])
    _refuse(_against_training(task, settings))
    return settings


def default_trials(task: BoundTask, settings: LearnSettings) -> int:
    """Return the number of trials of a run that is given no budget."""
    if settings.preset != "paper":
        return TRIALS
    trials = task.written.paper.get("trials", PAPER_TRIALS)
    if not isinstance(trials, int):
        raise RollcastError(f"the task's paper table needs a whole number of trials, not {trials}")
    return trials


def obstacle(
    settings: LearnSettings, task: BoundTask, propagation: str, has_estimator: bool = False
) -> str | None:
    """Return why `propagation` cannot go with the other settings and the policy, or None."""
    needs, written, name = {}, task.written, settings.controller
    if propagation != "sampling":  # one Gaussian holds the present state, and nothing else
        has_memory = has_estimator or not is_network(name) or network_named(name).has_memory
        needs["a controller without memory"] = not has_memory
        needs["no history"] = not task.layout.history
        needs["a model with no state of its own"] = not (task.layout.order or settings.physics)
        needs["no action or rate costs"] = not (written.action_costs or written.rate_costs)
        needs["no signals, cost, bands or rate limits"] = not (
            task.signals or written.is_economic or written.rate_limits
        )
        needs["no levels or minimum holds"] = task.switching is None
        needs["a fixed target and fixed limits"] = not task.tracks
        needs["independent noise"] = settings.noise == "independent"
    if propagation == "moments":  # whose closed forms are for these alone
        needs["the model gp"] = settings.model == "gp"
        needs["the squared-exponential kernel"] = settings.kernel == "squared-exponential"
        needs["the controller rbf"] = name == "rbf"
        needs["a target with weights as the reward"] = task.goal is not None
    unmet = [need for need, is_met in needs.items() if not is_met]
    return f"the propagation {propagation} needs {' and '.join(unmet)}" if unmet else None


def _controller(
    task: BoundTask, group: type[ControlSettings], given: Given, so_far: Given, has_a_choice: bool
) -> str:
    """Return the controller's name. It is auto if there is a choice that nothing has settled."""
    if "controller" in given:
        return str(given["controller"])
    if task.layout.choices:
        return "mpc"
    # To give any of these is to ask for a network.
    of_a_network = {"particles", "propagation", "lookahead", "preset", "algorithm"}
    for name, field in group.model_fields.items():
        if noted(field, "of") == TRAINED or is_network(noted(field, "of")):
            of_a_network.add(name)
    is_settled = given.keys() & of_a_network or so_far.get("controller") == group.NETWORK
    return "auto" if has_a_choice and not is_settled else group.NETWORK


def _implied_for_learn(
    task: BoundTask, controller: str, given: Given, so_far: Given
) -> dict[str, object]:
    implied: dict[str, object] = {"controller": controller}
    plans, is_paper = is_planner(controller), given.get("preset") == "paper"
    is_as_published = is_paper or given.get("propagation", "sampling") != "sampling"
    if is_as_published:  # those methods have no test of robustness
        implied["robustness"] = so_far.get("robustness", 0.0)
    if is_as_published or "max_points" in given or so_far.get("model") == "dgcn":
        implied["model"] = "dgcn"
    if plans:
        # Planning asks the model a thousand times as often as a trial does, and networks are quick.
        implied["model"] = given.get("model", "ensemble")
        implied["particles"] = 1 if implied["model"] in ("gp", "dgcn") else 5
        implied["lookahead"] = min(MPC_LOOKAHEAD, task.horizon)
    elif task.learns_reward and task.horizon > SEARCH_LOOKAHEAD:
        implied["lookahead"] = SEARCH_LOOKAHEAD
    if is_network(controller) and network_named(controller).search_rate:
        implied["learning_rate"] = network_named(controller).search_rate
    if given.get("physics"):
        implied |= {"model": PHYSICS, "step_time": task.step_time or 1.0}
        implied |= {} if plans else PHYSICS_SEARCH
    if given.get("propagation") == "moments":
        implied |= {"model": "gp", "max_points": 128, "restarts": 2}
    has_networks = given.get("model", implied.get("model")) in ENSEMBLES
    has_base = has_networks and not (is_paper or given.get("pooled"))  # the paper's have none
    implied["linear_base"] = so_far.get("linear_base", has_base)
    if is_paper:
        table = {**PAPER_SEARCH, "max_points": 800, **task.written.paper}
        unused = {"trials", "epochs", *(PAPER_SEARCH if plans else ())}
        implied |= {name: value for name, value in table.items() if name not in unused}
        implied["mixture"] = False
        implied["pooled"] = given.get("model") == "ensemble" and not plans
    return implied


def _most_episodes(task: BoundTask, fewest: int = 20) -> int:
    """Return how many of the model's episodes fit in memory, but no less than `fewest`."""
    layout = task.layout
    values = task.horizon * (layout.span + 1) * (layout.n_state + layout.n_action)
    values += (task.horizon + task.preview) * len(task.signal_names)
    return max(MAX_PREDICTED_VALUES // values, fewest)


def _against_learning(task: BoundTask, settings: LearnSettings) -> Iterator[str]:
    lookahead = settings.lookahead or task.horizon
    if (reason := obstacle(settings, task, settings.propagation)) is not None:
        yield reason
    yield from _against_controller(task, settings, lookahead)
    reads_time = settings.time_input or task.depends_on_time or task.written.reference
    if reads_time and lookahead < task.horizon and not is_planner(settings.controller):
        yield "a policy that reads the time must look ahead over the whole horizon"


def _against_training(task: BoundTask, settings: TrainSettings) -> Iterator[str]:
    layout, is_sac = task.layout, settings.algorithm == "sac"
    if settings.preset == "paper" and not is_sac:
        yield "the preset paper is SAC's; the gradient learner is in neither paper"
    if is_sac and settings.controller != settings.NETWORK:
        yield f"sac trains a {settings.NETWORK} policy, not {settings.controller}"
    yield from _against_controller(task, settings, settings.lookahead)
    if is_sac:
        rows, product = settings.batch * settings.lookback, "batch × lookback"
    else:
        rows, product = settings.particles * task.horizon, "particles × horizon"
    if settings.trains and rows * (settings.memory + settings.units) > MAX_UNROLLED:
        yield f"{product} × (memory + units) is past the limit of {MAX_UNROLLED:,}"
    if is_sac and settings.updates * rows * layout.n_action > MAX_REPLAY_VALUES:
        yield (
            f"updates × batch × lookback × actions is past {MAX_REPLAY_VALUES:,}; "
            "spread the updates over more epochs"
        )
    if is_sac and settings.replay * 2 * (layout.n_state + layout.n_action + 2) > MAX_REPLAY_VALUES:
        yield f"a replay of {settings.replay:,} steps is past {MAX_REPLAY_VALUES:,} values"


def _against_controller(
    task: BoundTask, settings: ControlSettings, lookahead: int
) -> Iterator[str]:
    if is_planner(settings.controller):
        if settings.population * settings.particles * lookahead > MAX_PLANNED_STEPS:
            yield f"population × particles × lookahead is limited to {MAX_PLANNED_STEPS:,}"
    elif task.layout.choices:
        yield "a discrete action has no gradient, so it needs the controller mpc"


def _refuse(reasons: Iterable[str]) -> None:
    """Raise the first of the reasons, if there is any."""
    for reason in reasons:
        raise RollcastError(f"settings: {reason}")
