import logging
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kills import Killed, killed_at_every_write
from toy_systems import QUICK, TANK, Tank, playing, run_tank
from trials import trials_until_solved

import rollcast
from rollcast import Learner, RollcastError, Task

RIG = {"state": ["level"], "actions": {"inflow": (0, 100)}, "horizon": 20}
RIG_TASK = Task(**RIG, target={"level": 40}, weights={"level": 0.02})


def contents(folder):
    """Every file of a run but those that record interruptions."""
    files = [path for path in folder.rglob("*.*") if path.parent.name != "unfinished"]
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in files
        if path.suffix not in (".partial", ".html") and path.name != ".lock"
    }


def test_the_policy_works_in_physical_units_and_its_return_is_foreseen(tank_run):
    folder, learner = tank_run
    states, actions = run_tank(rollcast.load_policy(folder).act)
    assert states[-5:] == pytest.approx(40, abs=1)
    assert actions[0] > 90
    assert ((actions >= 0) & (actions <= 100)).all()
    last = learner.trials[-1]
    assert last.predicted_return == pytest.approx(last.real_return, abs=0.1)


def test_a_users_task_spends_no_step_on_evaluation_unless_asked(tmp_path):
    quiet = rollcast.learn(Task(**TANK), tmp_path / "quiet", trials=1, **QUICK)
    assert Tank.steps == quiet.trials[0].real_steps == 40
    assert quiet.trials[0].evaluation is None
    asked = rollcast.learn(
        Task(**TANK), tmp_path / "asked", trials=1, evaluation_episodes=3, **QUICK
    )
    assert Tank.steps == 40 + 40 + 60
    assert asked.trials[0].evaluation.episodes == 3
    assert asked.policy.act([30.0]) == quiet.policy.act([30.0])


def test_the_start_distribution_is_the_observed_resets(tank_run):
    starts = np.load(tank_run[0] / "starts.npz")["states"]
    assert starts.shape == (64, 1)
    assert 15 <= starts.min() < 17 < 23 < starts.max() <= 25


def raising():
    raise OSError("the pump tripped")


def reading_nan():
    return [np.nan], 0.0, False, False, {}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run of two trials. It is made here, so that its programs are those of the broken runs."""
    folder = tmp_path_factory.mktemp("unbroken")
    Tank.fail_at = None
    rollcast.learn(Task(**TANK), folder, trials=2, **QUICK)
    return folder


@pytest.mark.parametrize(
    ("failure", "message"), [(raising, "the pump tripped"), (reading_nan, "NaN")]
)
def test_a_failure_in_a_trial_loses_nothing_and_resumes(unbroken, tmp_path, failure, message):
    Tank.steps, Tank.fail_at, Tank.failure = 0, 2 * 20 + 7, failure
    with pytest.raises(RollcastError, match=f"in trial 2.*{message}"):
        rollcast.learn(Task(**TANK), tmp_path, trials=2, **QUICK)
    assert len(list(tmp_path.glob("episodes/*.npz"))) == 2
    assert len(np.load(next(tmp_path.glob("unfinished/*")))["actions"]) == 6
    rollcast.load_policy(tmp_path)

    Tank.steps, Tank.fail_at = 0, None
    rollcast.learn(Task(**TANK), tmp_path, trials=2, **QUICK)
    assert Tank.steps == 20
    assert contents(tmp_path) == contents(unbroken)


@pytest.mark.parametrize("after_write", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_run_killed_at_every_write_ends_as_an_unbroken_one(tmp_path, after_write):
    def learn(name):
        rollcast.learn(Task(**TANK), tmp_path / name, trials=2, evaluation_episodes=1, **QUICK)

    learn("whole")
    files = killed_at_every_write(lambda: learn("broken"), after_write)
    assert len(files) > 15
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")
    assert sum(path.parent.name == "episodes" for path in files) == 3


def test_only_trials_may_change_on_resuming_and_only_upward(tank_run, tmp_path):
    folder = shutil.copytree(tank_run[0], tmp_path / "run")
    for task, settings, message in [
        (TANK, {"seed": 1, "trials": 4}, "seed was 0, now 1"),
        (TANK | {"target": [30.0]}, {"trials": 4}, "target was"),
        (TANK, {"trials": 3}, "already holds 4 trials"),
    ]:
        with pytest.raises(RollcastError, match=message):
            rollcast.learn(Task(**task), folder, **QUICK, **settings)
    assert contents(folder) == contents(tank_run[0])
    longer = rollcast.learn(Task(**TANK), folder, trials=5, **QUICK)
    assert Tank.steps == 20
    assert longer.trials[:4] == tank_run[1].trials


def test_an_edited_reward_function_is_noticed(tmp_path):
    Learner(Task(**RIG, reward=lambda state, action, after, step: after[0]), tmp_path)
    with pytest.raises(RollcastError, match="another reward function"):
        Learner(Task(**RIG, reward=lambda state, action, after, step: -after[0]), tmp_path)


def test_a_person_can_drive_the_loop_across_restarts(tmp_path):
    learner = Learner(RIG_TASK, tmp_path, **QUICK)
    with pytest.raises(RollcastError, match="no data yet"):
        learner.improve()
    learner.add_episode(*run_tank(playing(learner.random_actions())))
    for _ in range(2):
        policy = Learner(RIG_TASK, tmp_path, **QUICK).improve()
        Learner(RIG_TASK, tmp_path, **QUICK).add_episode(*run_tank(policy.act))
    with pytest.raises(RollcastError, match="changed from elsewhere"):
        learner.improve()

    learner = Learner(RIG_TASK, tmp_path, **QUICK)
    assert run_tank(learner.policy.act)[0][-1] == pytest.approx(40, abs=1)
    assert [trial.real_steps for trial in learner.trials] == [40, 60]
    assert learner.model.forecast([[30.0]], [[50.0]]).mean() == pytest.approx(31, abs=0.1)
    with pytest.raises(RollcastError, match="states has 2 columns, but needs 1: level"):
        learner.add_episode(np.zeros((5, 2)), np.zeros((4, 1)))
    with pytest.raises(RollcastError, match="5 states and 2 actions"):
        learner.add_episode(np.zeros(5), np.zeros(2))


@pytest.mark.usefixtures("unoptimised")
def test_a_reward_that_depends_on_time_is_followed(tmp_path):
    def reward(state, action, after, step):
        return -(((after[0] - jnp.where(step < 10, 25.0, 45.0)) / 10) ** 2)

    task = Task(env=Tank, horizon=20, reward=reward)
    learner = rollcast.learn(task, tmp_path, trials=2, **QUICK | {"updates": 150, "units": 16})
    policy = learner.policy
    states, _ = run_tank(policy.act)
    assert states[4:7] == pytest.approx(25, abs=3)
    assert states[-3:] == pytest.approx(45, abs=3)
    policy.reset()
    assert (run_tank(policy.act)[0] == states).all()


@pytest.mark.usefixtures("unoptimised")
def test_a_real_trial_stops_at_a_limit_and_the_policy_learns_to_stay_inside(tmp_path):
    task = Task(**TANK | {"target": [29.0]}, limits=[(0, 31)])
    learner = rollcast.learn(task, tmp_path, trials=2, **QUICK)
    episodes = [np.load(path) for path in sorted(tmp_path.glob("episodes/*.npz"))]
    assert any(episode["terminated"] for episode in episodes)
    assert all(episode["states"][:-1].max() <= 31 for episode in episodes)
    states, _ = run_tank(learner.policy.act)
    assert 27 < states[-1] <= states.max() < 31


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "forest"}, "'forest' is not one of .*dgcn, gp"),
        ({"noise": "pink"}, "noise = 'pink'"),
        ({"trials": 0}, "trials = 0"),
        ({"particle": 3}, "unknown key 'particle'"),
        ({"kernel": "matern-3/2"}, "kernel is a setting of gp"),
    ],
)
def test_bad_settings_are_refused_before_any_step(tmp_path, settings, message):
    with pytest.raises(RollcastError, match=message):
        rollcast.learn(Task(**TANK), tmp_path / "run", **settings)
    assert Tank.steps == 0
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_more_trials_compile_only_when_the_data_outgrows_its_padding(tmp_path, caplog, request):
    counts = []

    def count(trial):
        counts.append(sum(line.startswith("Compiling") for line in caplog.messages))
        if trial.trial == 8:
            raise Killed  # which spares the last report's programs

    jax.clear_caches()
    # Not scoped, or the search's threads would go unlogged.
    jax.config.update("jax_log_compiles", True)
    request.addfinalizer(lambda: jax.config.update("jax_log_compiles", False))
    with caplog.at_level(logging.WARNING), pytest.raises(Killed):
        rollcast.learn(Task(**TANK), tmp_path, trials=8, on_trial=count, **QUICK)
    # The data passes 128 transitions once, which compiles the search and the rating again.
    assert 4 <= counts[0] <= 10
    assert counts[4] == counts[0]
    assert counts[-1] == counts[0] + 2


@pytest.mark.slow
def test_defaults_swing_the_pendulum_up(tmp_path):
    # One seed's count turns on the processor's rounding, so this is a median of the manual's seeds.
    counts = [trials_until_solved("pendulum", seed, 4, tmp_path) for seed in (100, 101, 102)]
    assert np.median(counts) <= 4
