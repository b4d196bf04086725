"""From logs to a controller: what is predicted, what is warned of, and what then happens."""

import re
from dataclasses import replace
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import plants
import pytest
from parts import OpenLoop, simulator_in
from scipy import special, stats
from toy_systems import RIG, TANK, Integrator, fit_tank, playing, run_tank

import rollcast
from rollcast import RollcastWarning, Task
from rollcast.data.episode import Episode
from rollcast.runs.store import RunStore
from rollcast.simulation import cautions
from rollcast.simulation.results import Outlook
from rollcast.simulation.scenarios import Rollouts, rollouts_of, simulator_of
from rollcast.simulation.starts import resting
from rollcast.synthesis.outlook import outlook_of
from rollcast.systems.ensemble.residuals import ResidualKernel
from rollcast.tasks.binding import SystemSpec, bind
from rollcast.tasks.environment import bound_task
from rollcast.tasks.objective import SOFTNESS
from rollcast.tasks.objectives import stated_objective
from rollcast.workflows.offline.source import opened

SMALL = {"memory": 4, "units": 8, "epochs": 4, "particles": 5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fit_tank(tmp_path_factory.mktemp("model"), history=1)


def earned(state, action, after, step):
    return after[0]


def fit_linear(folder, logs, **options):
    rollcast.fit(logs, folder, model="linear", validation=False, **options)
    return RunStore.saved(folder)


def on(run, **fields):
    with opened(run.path, Task(**fields)) as source:
        return source


@pytest.mark.usefixtures("unoptimised")
def test_chances_returns_and_distances_are_those_of_a_known_system(model):
    limits = {"limits": {"x": (-1, 2)}, "relative_limits": {"x": (-5, 1.5)}}
    bound = bound_task(Task(state=["x"], actions={"u": (0, 1)}, horizon=1, target=[0], **limits))
    logs = [Episode(np.array([[0.0], [1.0], [0.0]]), np.ones((2, 1)))]
    simulator, run = simulator_in(bound, [[0]], Integrator(1.0)), RunStore.saved(model)
    rollouts = rollouts_of(bound, simulator, OpenLoop(jnp.zeros((4000, 1, 1))), 4000)
    found = outlook_of(bound, simulator, run.model(), logs, rollouts, None)
    chances = {one.limit: one.chance for one in found.crossings}
    distances = {"x below -1": 1, "x above 2": 2}
    distances |= {"x over 5 below its target": 5, "x over 1.5 above its target": 1.5}
    assert chances == pytest.approx({k: stats.norm.sf(d) for k, d in distances.items()}, abs=0.015)
    assert found.crossings[2].at_most == pytest.approx(3 / 4000, rel=0.01)
    assert found.predicted.mean == pytest.approx(0.5**0.5 - 1, abs=0.015)
    assert found.predicted.interval[0] == pytest.approx(np.expm1(-0.5 * 1.96**2), abs=0.02)
    assert found.logged.mean == pytest.approx(np.expm1(-0.5) / 2)
    assert found.final_error == pytest.approx({"x": 0.674}, abs=0.04)
    assert [note.split("% ")[-1] for note in cautions.on_outlook(bound, found, rollouts, logs)] == [
        "of episodes end with x below -1",
        "of episodes end with x over 1.5 above its target",
        f"in the model, 'x' ends {found.final_error['x']:.3g} away from its target",
        "the policy is predicted to do no better than the logged runs",
    ]
    assert found.excess == {}  # one step is too short for this model's history
    rollouts = rollouts_of(
        bound, replace(simulator, horizon=3), OpenLoop(jnp.zeros((99, 3, 1))), 99
    )
    found = outlook_of(bound, simulator, run.model(), logs, rollouts, None)
    levels = np.vstack([one.states[1:-1] for one in run.episodes()])
    assert found.outside_share == 1
    assert found.excess["level"] == pytest.approx((levels.min() + 1) / levels.std(), abs=0.1)


@pytest.mark.filterwarnings("ignore:.*never varies")
@pytest.mark.parametrize(
    ("control", "target", "message"),
    [
        (lambda rng, level: rng.uniform(0, 100), {"target": [40]}, None),
        (lambda rng, level: rng.uniform(0, 100), {"target": [75]}, "s0 = 75 is outside the logs"),
        (lambda rng, level: rng.uniform(0, 100), {"target": [(5, 40)]}, "s0 = 5 is outside"),
        (lambda rng, level: rng.uniform(0, 100), {"reference": [[30, 70]]}, "s0 = 70 is outside"),
        (lambda rng, level: 50, {"target": [30]}, "never varied.* holds it at 50"),
        (lambda rng, level: rng.uniform(40, 60), {"reward": earned}, "log the whole range"),
        (lambda rng, level: 170 - 3.5 * level[0], {"target": [30]}, "follows from the states"),
    ],
)
def test_logs_that_cannot_support_the_task_are_named(tmp_path, control, target, message):
    rng = np.random.default_rng(0)
    run = fit_linear(tmp_path, [run_tank(lambda level: [control(rng, level)], steps=60)])
    source = on(run, horizon=9, actions=[(0, 100)], **target)
    *notes, last = cautions.on_logs(source.task, source.episodes, unchecked=True)
    assert "not validated" in last
    assert [bool(re.search(message, note)) for note in notes] == [True] * bool(message)


@pytest.mark.parametrize(("warm", "row"), [(0.0, 0), (1.0, 2)])
def test_a_log_that_began_at_rest_starts_episodes_at_its_first_row(tmp_path, warm, row):
    rng, hidden, states = np.random.default_rng(0), warm, [0.0]
    for action in (actions := rng.uniform(0, 1, 300)):
        states.append(0.9 * states[-1] + hidden)
        hidden = 0.5 * hidden + action
    states = np.array(states) + rng.normal(0, 0.01, 301)
    run = fit_linear(tmp_path, [(states, actions)], history=2)
    starts = on(run, horizon=9, actions=[(0, 1)], target=[5]).starts(0)
    assert starts.states[:, -1] == pytest.approx(states[row])
    starts = on(run, horizon=9, actions=[(0, 1)], target=[5], start=[(9, 10)]).starts(0)
    assert len(starts) == np.sum((states >= 9) & (states <= 10))


@pytest.mark.parametrize("first", [50.0, 80.0])
def test_a_log_that_began_at_rest_under_some_action_starts_episodes_so(tmp_path, first):
    u = np.r_[50, first, plants.levels(np.random.default_rng(0), 400, 0, 100)]
    y = 20 + plants.lagging(u, (0.9, 0.5), 0.3) + np.random.default_rng(1).normal(0, 0.005, 402)
    run = fit_linear(tmp_path, [(y[1:], u[1:-1])], history=3)
    starts = on(run, horizon=9, actions=[(0, 100)], target=[30]).starts(0)
    assert starts.states.ravel() == pytest.approx(y[1])
    assert starts.actions.ravel() == pytest.approx(50, abs=1)


def test_episodes_start_where_runs_begin_and_not_where_a_fault_splits_one(tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(60.0)
    log = pd.DataFrame({"t": rows, "x": rows + rng.uniform(0, 0.1, 60), "u": rng.uniform(size=60)})
    log["run"] = ["a"] * 40 + [None] + ["b"] * 19
    log.loc[5:11, "u"] = log.loc[48:54, "u"] = np.nan
    log.loc[20:29, "t"] += 100  # a gap, and then the clock starts again
    columns = {"time": "t", "state": ["x"], "action": ["u"], "episode": "run"}
    with pytest.warns(RollcastWarning, match="split there"):
        run = fit_linear(tmp_path, log, **columns)
    starts = on(run, horizon=9, actions=[(0, 1)], target=[5]).starts(0)
    assert len(run.episodes()) == 6
    assert starts.states.ravel().astype(int).tolist() == [0, 30, 41]


@pytest.mark.parametrize(("zero", "unit"), [(0, 1), (273.15, 1), (1e7, 1), (0, 1e-6)])
def test_soft_survival_under_a_one_sided_limit_depends_on_no_unit(tmp_path, zero, unit):
    states, actions = run_tank(playing(np.random.default_rng(0).uniform(0, 100, (20, 1))))
    run, limit = fit_linear(tmp_path, [(zero + unit * states, actions)]), zero + unit * 50
    source = on(run, horizon=9, actions=[(0, 100)], target=[zero], limits=[(-np.inf, limit)])
    under = jnp.float32(source.task.frame.scaled(np.array([limit - unit], float)))
    objective = stated_objective(source.task, source.episodes)
    tally = objective.init(under, jnp.zeros(1), None, jnp.int32(0), SOFTNESS)
    assert tally.alive == pytest.approx(special.expit(100 / (50 - states.min())), abs=1e-4)


def test_mpc_holds_a_set_point_under_a_relative_limit_and_comes_back_from_past_one(model, tmp_path):
    tables = {"target": {"level": (30, 45)}, "relative_limits": {"level": (-np.inf, 1)}}
    task = Task(**RIG | tables, rate_costs=[1e-5], limits=[(0, 50)])
    options = {"controller": "mpc", "lookahead": 5, "population": 32, "episodes": 20}
    result = rollcast.train(model, task, tmp_path, **options)
    policy = rollcast.load_policy(tmp_path)
    for start, target in ((20.0, 44), (65.0, 32)):
        policy.reset()
        states, _ = run_tank(partial(policy.act, target=target), start)
        assert states[10:] == pytest.approx(target, abs=0.7)
    assert result.epochs == []
    assert result.outlook.logged.mean < -5 < result.outlook.predicted.mean
    assert [one.chance for one in result.outlook.crossings] == [0, 0, 0]
    assert rollcast.train(model, task, tmp_path, **options).outlook == result.outlook
    assert "over 1 above its target" in (tmp_path / "report.html").read_text()


@pytest.mark.usefixtures("unoptimised")
def test_a_reference_is_followed_while_an_unexplored_action_is_held(tmp_path):
    states, actions = run_tank(playing(np.random.default_rng(0).uniform(0, 100, (80, 1))), steps=80)
    with pytest.warns(RollcastWarning, match="never varies"):
        fit_linear(tmp_path / "model", [(states, np.hstack([actions, 0 * actions + 3]))])
    wanted = np.interp(np.arange(21), [0, 10, 20], [20, 42, 30])
    task = Task(horizon=20, actions=[(0, 100), (0, 10)], reference=[wanted], weights=[0.1])
    with pytest.warns(RollcastWarning) as said:
        result = rollcast.train(tmp_path / "model", task, tmp_path / "run", **SMALL)
    assert [str(one.message) for one in said] == result.outlook.warnings
    assert "holds it at 3" in (tmp_path / "run/report.html").read_text()
    given = []
    states, _ = run_tank(lambda level: given.append(result.policy.act(level)) or given[-1][:1])
    assert states[:, 0] == pytest.approx(wanted, abs=1.5)
    assert {action[1] for action in given} == {3}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["gradient", "sac"])
def test_real_returns_at_drawn_set_points_match_the_predicted(model, tmp_path, algorithm):
    task = Task(**TANK | {"target": [(30, 45)]})
    options = {"algorithm": algorithm, "epochs": 6, "evaluation_episodes": 20}
    outlook = rollcast.train(model, task, tmp_path, **options).outlook
    assert outlook.real.mean == pytest.approx(outlook.predicted.mean, abs=0.3)
    assert outlook.real.mean > -2


@pytest.mark.slow
def test_a_wheel_is_turned_across_the_seam_from_logs_of_its_angle_alone(tmp_path):
    def run(act, steps, angle=2.6):
        speed, angles, actions = 0.0, [angle], []
        for _ in range(steps):
            actions.append(act(angles[-1:]))
            speed = 0.8 * speed + 0.05 * actions[-1][0]
            angles.append(np.angle(np.exp(1j * (angles[-1] + speed))))
        return np.array(angles), np.array(actions)

    rng = np.random.default_rng(0)
    logs = [run(playing(rng.uniform(-1, 1, (50, 1)).repeat(4, 0)), 200, a) for a in (-2, 0, 2.6)]
    fit_linear(tmp_path / "model", logs, state="angle", angle="angle", history=1)
    task = Task(horizon=40, actions=[(-1, 1)], target=[-2.6])
    policy = rollcast.train(tmp_path / "model", task, tmp_path / "run", controller="mlp").policy
    angles, _ = run(policy.act, 40)
    assert angles[20:] == pytest.approx(-2.6, abs=0.05)
    assert np.abs(angles).min() > 2.3


@pytest.mark.slow
def test_a_rough_residual_does_not_blow_up_the_gradient(tmp_path):
    source = on(RunStore.saved(fit_tank(tmp_path, model="ensemble")), **RIG)
    kernel = ResidualKernel(jnp.full((1, 2), 1e-3), jnp.zeros(1))
    dynamics, task = (
        eqx.tree_at(lambda one: one.regressor.kernel, source.model, kernel),
        source.task,
    )
    starts = resting(task, np.array([[20.0]]))
    simulator = simulator_of(task, dynamics, stated_objective(task), starts, "smooth")

    def last_level(actions):
        paths = simulator.run(OpenLoop(actions), jax.random.key(0), 5)
        return task.frame.scale[0] * paths.states[:, -1].mean()

    slopes = jax.jit(jax.grad(last_level))(jnp.full((5, 20, 1), 50.0)).sum(axis=0)[:, 0]
    np.testing.assert_allclose(slopes, 0.08 * 0.9 ** np.arange(19, -1, -1), atol=0.005)


@pytest.mark.parametrize(("ceiling", "is_told"), [(8.0, True), (10.0, False)])
def test_an_end_of_the_set_points_that_is_missed_is_named(ceiling, is_told):
    written = rollcast.Task(horizon=10, target={"y": (0, 10)}, actions={"u": (0, 1)})
    task = bind(written, SystemSpec(("y",), ("u",), np.array([[0.0], [1]]), 10))
    targets = np.linspace(0, 10, 64)[:, None, None] * np.ones((11, 1))
    steps = np.zeros((64, 10))
    rollouts = Rollouts(
        np.minimum(targets, ceiling),
        steps[..., None],
        steps,
        steps,
        steps[..., None][..., :0],
        targets,
        np.ones((64, 11), bool),
    )
    outlook = Outlook.model_construct(
        final_error={"y": 0.0}, crossings=[], logged=None, outside_share=0.0, excess={}
    )
    notes = cautions.on_outlook(task, outlook, rollouts, [])
    assert any("1.44 away from set points near 9.44" in note for note in notes) == is_told
    assert len(notes) == is_told
