"""MPC, learned rewards and ends, and every combination of `learn`."""

import itertools
import re

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parts import simulator_in
from toy_systems import QUICK, TANK, Tank, playing, run_tank

import rollcast
from rollcast import Learner, RollcastError, Task
from rollcast.data.episode import Episode
from rollcast.data.layout import Layout
from rollcast.experiments.systems.classic import PENDULUM
from rollcast.identification.rewards.recovery import with_recovery_cost
from rollcast.identification.trials import fit_afresh
from rollcast.runs.policy import Policy
from rollcast.simulation.mpc import Planner, _coloured_noise
from rollcast.tasks.environment import bound_task
from rollcast.tasks.termination import fit_termination

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")
LINE = {"state": ["x"], "actions": {"u": (-1, 2)}, "horizon": 10}
PLANNING = {"controller": "mpc", "model": "linear", "lookahead": 5, "population": 32}
AXES = {
    "model": ["dgcn", "gp", "ensemble", "pooled"],
    "noise": ["independent", "smooth"],
    "propagation": ["sampling", "particles", "moments", "ekf", "ukf"],
    "controller": ["rbf", "mlp", "mpc"],
}


def is_valid(model, noise, propagation, controller):
    if propagation == "moments" and (model, controller) != ("gp", "rbf"):
        return False
    return propagation == "sampling" or (noise == "independent" and controller != "mpc")


def settings_of(model, noise, propagation, controller):
    chosen = {"model": model, "noise": noise, "propagation": propagation, "controller": controller}
    return chosen | ({"model": "ensemble", "pooled": True} if model == "pooled" else {})


COMBINATIONS = list(itertools.product(*AXES.values()))
# Pooling changes only how an ensemble is drawn from, so it matters only to sampling.
VALID = [
    (model, noise, propagation, controller)
    for model, noise, propagation, controller in COMBINATIONS
    if is_valid(model, noise, propagation, controller)
    and (model != "pooled" or propagation == "sampling")
]
# Between them, every value of every axis.
SAMPLED = [
    ("ensemble", "smooth", "sampling", "mlp"),
    ("pooled", "independent", "sampling", "mpc"),
    ("gp", "smooth", "sampling", "mpc"),
    ("gp", "independent", "moments", "rbf"),
    ("gp", "independent", "particles", "mlp"),
    ("ensemble", "independent", "ekf", "rbf"),
    ("gp", "independent", "ukf", "rbf"),
]


@pytest.fixture(scope="module")
def fits():
    return {}


@pytest.fixture
def shared_fits(monkeypatch, fits):
    """The combinations have the same data, so each kind of model is fitted once."""

    def fit_once(layout, trials):
        kind = trials.options.model, trials.options.pooled, trials.options.max_points
        if kind not in fits:
            fits[kind] = fit_afresh(layout, trials)
        return fits[kind]

    monkeypatch.setattr("rollcast.identification.trials.fit_afresh", fit_once)


@pytest.mark.usefixtures("unoptimised", "shared_fits")
@pytest.mark.parametrize(
    "combination",
    [pytest.param(case, marks=() if case in SAMPLED else pytest.mark.slow) for case in VALID],
    ids="-".join,
)
def test_every_valid_combination_improves_on_random_actions(tmp_path, combination):
    sizes = {"updates": 25, "restarts": 1, "units": 4, "particles": 4, "learning_rate": 0.2}
    if combination == ("gp", "independent", "ukf", "rbf"):
        sizes["mixture"] = False  # one Gaussian for all the starts, as in PILCO
    if combination[-1] == "mpc":
        sizes = {"population": 16, "lookahead": 3, "particles": 2}
    rig = {"state": ["level"], "actions": {"inflow": (0, 100)}, "env": None, "horizon": 10}
    learner = Learner(Task(**TANK | rig), tmp_path, **settings_of(*combination), **sizes)
    learner.add_episode(
        *run_tank(playing(np.random.default_rng(0).uniform(0, 100, (60, 1))), steps=60)
    )
    states, _ = run_tank(learner.improve().act, steps=10)
    assert states[6:] == pytest.approx(40, abs=4)


def test_every_invalid_combination_is_refused_before_any_step(tmp_path):
    invalid = [combination for combination in COMBINATIONS if not is_valid(*combination)]
    assert len(invalid) == 71
    for combination in invalid:
        with pytest.raises(RollcastError, match=f"the propagation {combination[2]} needs"):
            rollcast.learn(Task(**TANK), tmp_path / "run", **settings_of(*combination))
    assert Tank.steps == 0
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("CartPole-v1", {"controller": "rbf"}, "a discrete action has no gradient"),
        ("Pendulum-v1", {"propagation": "moments"}, "needs a target with weights"),
        ("pendulum", {"propagation": "moments", "kernel": "matern-3/2"}, "squared-exponential"),
        (
            "pendulum",
            {"controller": "mpc", "restarts": 9},
            "restarts is a setting of a trained controller",
        ),
        ("pendulum", {"population": 9}, "population is a setting of mpc"),
        ("pendulum", {"controller": "mpc", "particles": 2000}, "limited to"),
        ("Pendulum-v7", {}, "cannot make the environment"),
    ],
)
def test_other_misfits_are_refused(tmp_path, task, settings, message):
    with pytest.raises(RollcastError, match=message):
        rollcast.learn(task, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def planned_path(task, start, steps):
    bound = bound_task(task)
    planner = Planner(6, 256, 10, 1, "independent", 0)
    mpc = planner.deployed(lambda: simulator_in(bound, [[start]]))
    policy, path = Policy(mpc, bound), [start]
    for _ in range(steps):
        path.append(path[-1] + policy.act([path[-1]])[0])
    return path[1:]


def test_mpc_finds_the_known_optimum_within_uneven_bounds():
    task = Task(**LINE, reward=lambda state, action, after, step: -jnp.abs(after[0]))
    assert planned_path(task, 2.5, 4) == pytest.approx([1.5, 0.5, 0, 0], abs=0.2)
    assert planned_path(task, -5.0, 4) == pytest.approx([-3, -1, 0, 0], abs=0.3)


def test_mpc_knows_the_time_and_keeps_within_limits():
    def reward(state, action, after, step):
        return -jnp.abs(after[0] - jnp.where(step < 4, 0.0, 2.0))

    path = planned_path(Task(**LINE, reward=reward, limits=[(-1, 1)], terminal_reward=-5), 0.0, 9)
    assert path[:3] == pytest.approx([0] * 3, abs=0.25)
    assert 0.6 < min(path[5:]) <= max(path) < 1


def test_planning_noise_has_unit_variance_and_runs_from_white_to_smooth():
    noise = np.asarray(_coloured_noise(jax.random.key(0), 4000, 2, 20, 1))[..., 0]
    np.testing.assert_allclose(noise.var(axis=0), 1, atol=0.1)
    white, smooth = np.mean(noise[..., 1:] * noise[..., :-1], axis=(0, 2))
    assert abs(white) < 0.1 < 0.9 < smooth


def test_a_saved_planner_acts_as_the_live_one_and_resumes(tmp_path):
    task = Task(**TANK, limits=[(0, 90)])
    rollcast.learn(task, tmp_path / "a", trials=1, **PLANNING)
    resumed, whole = (rollcast.learn(task, tmp_path / n, trials=2, **PLANNING) for n in "ab")
    assert resumed.trials == whole.trials
    assert whole.trials[-1].predicted_return == pytest.approx(
        whole.trials[-1].real_return, abs=0.01
    )
    saved = rollcast.load_policy(tmp_path / "a")
    states, actions = run_tank(saved.act)
    assert states[-5:] == pytest.approx(40, abs=1)
    saved.reset()
    assert (run_tank(saved.act)[1] == actions).all()
    assert (run_tank(whole.policy.act)[1] == actions).all()


def test_a_planner_on_a_python_reward_needs_that_task_to_load(tmp_path):
    def task(level):
        return Task(env=Tank, horizon=20, reward=lambda s, a, after, t: -abs(after[0] - level))

    rollcast.learn(task(30), tmp_path, trials=1, **PLANNING)
    with pytest.raises(RollcastError, match=r"task=\.\.\."):
        rollcast.load_policy(tmp_path)
    with pytest.raises(RollcastError, match="another reward"):
        rollcast.load_policy(tmp_path, task=task(50))
    assert run_tank(rollcast.load_policy(tmp_path, task(30)).act)[0][-1] == pytest.approx(30, abs=1)


class Ledge(gym.Env):
    """Unstable at 0, and over at ±1. The only reward is for going on."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.3, 0.3, 1)
        return self.x, {}

    def step(self, action):
        self.x = 1.25 * self.x + 0.25 * action
        return self.x, 1.0, bool(abs(self.x[0]) > 1), False, {}


class Corridor(Ledge):
    """Choices numbered from 5 and out of order; each step costs, and the far end pays."""

    action_space = gym.spaces.Discrete(3, start=5)

    def step(self, action):
        assert self.action_space.contains(action)
        self.x = self.x + {5: 0.0, 6: 0.25, 7: -0.25}[action]
        arrived = bool(self.x[0] > 1)
        return self.x, -1.0 + 10 * arrived, arrived, False, {}


gym.register("Ledge-v0", Ledge, max_episode_steps=40)
gym.register("Corridor-v0", Corridor, max_episode_steps=40)


def test_gradient_search_learns_from_survival_alone(tmp_path):
    settings = QUICK | {"model": "linear", "evaluation_episodes": 10}
    learner = rollcast.learn("Ledge-v0", tmp_path, trials=1, **settings)
    assert np.load(tmp_path / "episodes/0000.npz")["rewards"].sum() < 20
    assert learner.trials[-1].evaluation.mean_return == 40
    assert learner.trials[-1].predicted_return == pytest.approx(40, abs=0.5)


def test_discrete_choices_have_no_order_and_an_end_that_pays_is_sought(tmp_path):
    task = Task(env="Corridor-v0", reward="learned", initial_steps=200)
    learner = rollcast.learn(
        task, tmp_path, trials=1, evaluation_episodes=5, **PLANNING | {"lookahead": 8}
    )
    assert learner.trials[-1].evaluation.mean_return >= 4
    assert learner._run.objective().terminal_bonus == pytest.approx(10)
    action = rollcast.load_policy(tmp_path).act([0.0])
    assert action == 6
    assert Corridor.action_space.contains(action)
    assert learner.model.forecast([[0.0]], [7]).mean() == pytest.approx(-0.25, abs=1e-3)
    with pytest.raises(RollcastError, match=r"one of \[5, 6, 7\], not 5.5"):
        learner.model.forecast([[0.0]], [5.5])


def test_an_environments_own_reward_is_learned_and_summed_over_repeats(tmp_path):
    class Paid(Tank):
        def step(self, action):
            level, *_ = super().step(action)
            return level, -abs(level[0] - 40), False, False, {}

    task = Task(env=Paid, reward="learned", horizon=20, action_repeat=2)
    last = rollcast.learn(task, tmp_path, trials=2, **PLANNING).trials[-1]
    episode = np.load(tmp_path / "episodes/0002.npz")
    first = episode["states"][0, 0] * 0.9 + 0.08 * episode["actions"][0, 0]
    assert episode["rewards"][0] == pytest.approx(
        -abs(first - 40) - abs(episode["states"][1, 0] - 40)
    )
    assert episode["states"][-5:] == pytest.approx(40, abs=1.5)
    assert last.predicted_return == pytest.approx(last.real_return, abs=15)


def test_ends_are_learned_as_walls_where_they_are_and_as_a_hole_where_they_are_not():
    points = np.random.default_rng(0).uniform(-1, 1, (1500, 2))

    def ends(states):
        return (states[:, 0] > 0.8) | (np.linalg.norm(states + 0.3, axis=1) < 0.3)

    ending = fit_termination(points[:500][~ends(points[:500])], points[:500][ends(points[:500])])
    chance = 1 - np.exp(ending.log_survival(jnp.array(points[500:]), False))
    assert np.mean((chance > 0.5) == ends(points[500:])) > 0.97
    assert jax.grad(lambda x: ending.log_survival(x, True))(jnp.array([0.5, 0.9]))[0] < -0.1


def test_a_stop_is_neither_fitted_nor_the_end_of_a_trial(tmp_path):
    class Overflowing(Tank):
        def step(self, action):
            self.level = np.minimum(super().step(action)[0], 32)
            return self.level, 0.0, False, False, {}

    task = Task(**TANK | {"env": Overflowing}, stops=[(0, 31)], initial_steps=60)
    learner = rollcast.learn(task, tmp_path, trials=1, **PLANNING)
    first = np.load(tmp_path / "episodes/0000.npz")
    assert (first["states"].max(), len(first["actions"]), first["terminated"]) == (32, 20, False)
    assert learner.model.forecast([[28.0]], [[90.0]]).mean() == pytest.approx(32.4, abs=0.15)
    assert 28 < run_tank(learner.policy.act)[0].max() < 31


def test_the_report_shows_each_propagation_that_applies(tank_run):
    page = (tank_run[0] / "report.html").read_text()
    assert "distribution under each propagation" in page
    assert "Left out" not in page
    assert page.count("<img") == 1 + 4 + 2


def test_the_report_lists_only_the_settings_that_apply(tank_run):
    page = (tank_run[0] / "report.html").read_text()
    listed = set(re.findall(r"<tr><td>(\w+)</td>", page))
    assert listed >= {"model", "restarts", "horizon"}
    assert not listed & {"members", "population"}


def test_the_horizon_grows_after_the_first_trials(tmp_path):
    rollcast.learn(Task(**TANK), tmp_path, trials=2, first_horizon=10, first_trials=1, **PLANNING)
    lengths = [len(np.load(path)["actions"]) for path in sorted(tmp_path.glob("episodes/*"))]
    assert lengths == [10, 10, 20]


def test_the_recovery_cost_grows_with_the_push_that_a_state_needs():
    rng, episodes = np.random.default_rng(0), []
    for _ in range(6):
        states, actions = [np.zeros(2)], []
        while abs(states[-1][0]) <= 1:
            (x, speed), push = states[-1], rng.uniform(-1, 1)
            states.append(np.array([x + 0.1 * speed, speed + 0.1 * push]))
            actions.append([push])
        episodes.append(Episode(np.array(states), np.array(actions), terminated=True))
    survived = np.vstack([episode.states[:-1] for episode in episodes])
    plain = fit_termination(survived, np.array([episode.states[-1] for episode in episodes]))
    guided = with_recovery_cost(plain, Layout(("x", "speed"), ("push",)), episodes)
    home, returning, leaving = states = jnp.array([[0, 0], [0.3, -0.2], [0.3, 0.2]])
    assert guided.log_survival(home, True) > guided.log_survival(returning, True)
    assert guided.log_survival(returning, True) > guided.log_survival(leaving, True) + 0.02
    assert abs(plain.log_survival(returning, True) - plain.log_survival(leaving, True)) < 1e-3
    assert (guided.log_survival(states, False) == plain.log_survival(states, False)).all()


class NarrowStarts(gym.Wrapper):
    """The built-in pendulum's starts, a fifth as wide."""

    def reset(self, **arguments):
        self.env.reset(**arguments)
        angle, speed = self.np_random.uniform([-0.8 * np.pi, 0.4], [-0.7 * np.pi, 0.6])
        self.unwrapped.state = np.array([angle, speed])
        return np.float32([np.cos(angle), np.sin(angle), speed]), {}


@pytest.mark.slow
def test_pilcos_single_gaussian_solves_the_pendulum_from_narrow_starts(tmp_path):
    task = PENDULUM.model_copy(update={"env": lambda: NarrowStarts(gym.make("Pendulum-v1"))})
    pilco = {"propagation": "moments", "mixture": False, "evaluation_episodes": 20}
    runs = (rollcast.learn(task, tmp_path, trials=count, **pilco) for count in range(1, 7))
    assert any(run.trials[-1].evaluation.solved >= 18 for run in runs)
