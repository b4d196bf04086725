"""Levels and minimum holds: in the agent, behind the guards, and in the simulator."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parts import OpenLoop, simulator_in

import rollcast
from rollcast.controllers.actuator import actuate
from rollcast.controllers.controller import Controller
from rollcast.controllers.levels import DEAD_BAND
from rollcast.controllers.pid import Pid
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.estimation.estimator import Rest
from rollcast.simulation.mpc import Planner
from rollcast.simulation.simulator import run
from rollcast.tasks.environment import bound_task

pytestmark = pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")

NAN = np.nan


def task_with(**tables):
    return bound_task(rollcast.Task(**{"state": ["x"], "horizon": 12, "target": [0.3]} | tables))


ON_OFF = task_with(levels={"u": [0, 1]}, min_hold={"u": 3})


class Echo(Controller):
    """It demands its first readings."""

    def act(self, memory, window, set_point, step):
        return actuate(window.state[..., : self.bounds.shape[1]], self.bounds), None


class Velocity(Controller):
    """It goes on from the last action, as the regulator does."""

    @property
    def lags(self):
        return 1

    def act(self, memory, window, set_point, step):
        move = 0.03 * (0.3 - window.state)
        return actuate(window.actions[..., -1, :] + move, self.bounds), None


def policy_of(kind, task, episodes=()):
    controller = cast(kind(bounds=task.bounds), np.float32)
    return rollcast.Policy(controller, task, task.rate_limits, episodes)


def echoed(task, demands, applied=None):
    policy, applied = policy_of(Echo, task), applied or [NAN] * len(demands)
    pairs = zip(demands, applied, strict=True)
    return [policy.act([demand], applied=[position]).item() for demand, position in pairs]


def shortest_run(values):
    """The last run may yet go on, so it does not count."""
    changes = np.flatnonzero(np.diff(values)) + 1
    return np.diff([0, *changes]).min(initial=len(values))


@pytest.mark.parametrize(
    ("demands", "applied", "actions"),
    [
        # A level is obeyed as soon as the hold allows, and the first action begins a hold.
        ([1, 0, 0, 0, 1, 1, 1, 0, 0, 0], None, [1, 1, 1, 0, 0, 0, 1, 1, 1, 0]),
        # What is owed from a demand between the levels does not override one.
        ([0.45, 0.45, 0.45, 0, 0, 0], None, [0] * 6),
        # A start is at the level that is nearest to the actuator, and nothing fades.
        ([0, 0, 0, 0], [0.7, NAN, NAN, NAN], [1, 1, 1, 0]),
        # An operator switches on during step 3, and that lasts for three steps.
        ([0] * 8, [0, 0, 0, 0, 1, 1, 1, 0], [0, 0, 0, 0, 1, 1, 0, 0]),
        # A noisy report of the position is no switch.
        ([0, 0, 0, 1], [0.02, 0.05, 0.01, 0.04], [0, 0, 0, 1]),
        # A command stands while the actuator is late, and the hold counts from when it moved.
        ([0, 0, 0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1, 0]),
        # A hold outlasts a wait for the first reading, and is no longer for it.
        ([NAN, 1, 1, 1], None, [0, 0, 0, 1]),
    ],
)
def test_an_on_off_action_switches_when_it_may(demands, applied, actions):
    assert echoed(ON_OFF, demands, applied) == actions


def test_a_rate_limit_takes_an_action_through_its_levels_as_they_were_written():
    task = task_with(levels={"u": [0.3, 0.1, 0.2, 0.25]}, rate_limits={"u": 0.1})
    assert echoed(task, [0.1, 0.3, 0.3, 0.1, 0.1]) == [0.1, 0.2, 0.3, 0.2, 0.1]


def test_a_continuous_action_is_held_and_only_an_operator_renews_its_hold():
    task = task_with(actions={"u": (0, 1)}, min_hold={"u": 2})
    demands = [0.125, 0.25, 0.375, 0.5, 0.625, 0.75]
    assert echoed(task, demands) == [0.125, 0.125, 0.375, 0.375, 0.625, 0.625]
    noisy = [NAN, 0.127, 0.123, 0.377, 0.373, 0.627]
    assert echoed(task, demands, noisy) == [0.125, 0.125, 0.375, 0.375, 0.625, 0.625]
    moved = [NAN, 0.125, 0.875, 0.875, 0.5, 0.5]
    assert echoed(task, demands, moved) == [0.125, 0.125, 0.875, 0.5, 0.5, 0.75]


@pytest.mark.parametrize("hold", [1, 4])
def test_a_demand_between_two_levels_is_met_on_average_by_those_two(hold):
    task = task_with(levels={"u": [0, 0.1, 0.7, 1]}, min_hold={"u": hold})
    actions = echoed(task, [0.3] * 200)
    assert actions[0] == 0.1
    assert set(actions) == {0.1, 0.7}
    assert shortest_run(actions) == hold
    assert abs(np.sum(np.array(actions) - 0.3)) <= hold * 0.6


def pid(bounds):
    gains, rest = np.array([[0.3], [10], [0]]), Rest(np.zeros((2, 1)))
    return Pid(ON_OFF.goal, None, None, (0,), gains, rest, bounds=bounds)


@pytest.mark.parametrize("kind", [pid, Velocity])
def test_integral_action_reaches_a_target_between_the_levels(kind):
    policy, path = policy_of(kind, ON_OFF), [0.0]
    for _ in range(400):
        path.append(0.9 * path[-1] + 0.1 * policy.act(path[-1:]).item())
    assert np.mean(path[200:]) == pytest.approx(0.3, abs=0.01)
    assert np.abs(np.array(path[200:]) - 0.3).max() < 0.3  # which one hold can move it by


MIXED = task_with(
    state=["x", "y", "z"],
    actions={"stage": (0, 1), "damper": (0, 1), "valve": (0, 1)},
    levels={"stage": [0.1, 0.3, 0.4, 0.7]},
    min_hold={"stage": 4, "damper": 3},
    rate_limits={"stage": 0.3, "valve": 0.2},
)


def test_no_fault_and_no_operator_breaks_a_level_or_a_hold():
    rng = np.random.default_rng(0)
    logs = [Episode(rng.uniform(0, 1, (201, 3)), rng.uniform(0, 1, (200, 3)))]
    policy, flags, switches = policy_of(Echo, MIXED, logs), set(), 0
    dead_band = [0, DEAD_BAND, 0]
    for _ in range(30):
        policy.reset()
        readings = rng.uniform(0, 1, (150, 3))
        readings[rng.random(readings.shape) < rng.choice([0, 0.1, 0.6])] = NAN
        for fault in (NAN, -9999, 0.5):
            first = rng.integers(150)
            readings[first : first + rng.integers(40), rng.integers(3)] = fault
        position, age = rng.uniform(0, 1, 3), np.zeros(3)
        position[0] = rng.choice([*MIXED.levels[0], 0.17])
        for step, reading in enumerate(readings):
            action = policy.act(reading, applied=position)
            flags.add(policy.flags)
            assert action[0] in MIXED.levels[0]
            if step:
                assert abs(action[0] - position[0]) <= 0.3 + 1e-12
                changes = np.abs(action - position) > dead_band
                assert (age >= MIXED.min_hold)[changes].all()
                switches += changes[0]
            if rng.random() < 0.05:  # an operator takes over for this step, with a clear move
                action = np.array([rng.choice(MIXED.levels[0]), *position[1:]])
                action[1:] = np.where(rng.random(2) < 0.5, (action[1:] + 0.4) % 1, action[1:])
            age = np.where(np.abs(action - position) > dead_band, 0, age) + 1
            position = action
    assert switches > 200
    assert all(any(flag & bit for flag in flags) for bit in (1, 2, 4))


def test_the_simulator_holds_an_action_that_no_agent_has():
    simulator, key = simulator_in(ON_OFF, np.zeros((1, 1))), jax.random.key(0)
    draws, state = simulator.reset(key, 1)
    step, taken = jax.jit(lambda *given: simulator.step(*given)), []
    for asked in [0.9, 0.1, 0.1, 0.4, 0.6, 0.6, 0.6]:
        white = draws.system.white(key, state.window.state)
        state, _ = step(draws, state, jnp.array([[asked]]), white)
        taken.append(state.tally.action.item())
    assert taken == [1, 1, 1, 0, 0, 0, 1]


def test_the_simulator_takes_the_policy_s_actions_and_passes_the_gradient_straight_through():
    simulator = simulator_in(ON_OFF, np.zeros((1, 1)))
    demands = np.random.default_rng(0).uniform(0, 1, 12).astype(np.float32)

    def total(demands):
        actions = simulator.run(OpenLoop(demands[None, :, None]), jax.random.key(0), 1).actions
        return actions.sum(), actions.ravel()

    gradient, actions = jax.jit(jax.grad(total, has_aux=True))(demands)
    assert actions.tolist() == echoed(ON_OFF, demands.tolist())
    assert gradient.tolist() == [1] * 12


def test_sampled_mpc_plans_with_the_hold():
    """x′ = x + u. From 0, only a planner that ignores the hold would switch on to reach 1."""

    def planned(hold):
        task = task_with(target=[1.0], weights=[0.1], levels=[[0, 1]], min_hold=[hold])
        simulator = simulator_in(task, np.zeros((1, 1)))
        planner = Planner(6, 64, 3, 1, "independent", seed=0)
        mpc = planner.deployed(lambda: simulator)
        return run(replace(simulator, horizon=5), mpc, jax.random.key(0), 1).actions.ravel()

    assert planned(1).tolist() == [1, 0, 0, 0, 0]
    assert planned(4).tolist() == [0] * 5
