"""Recurrent SAC, on systems whose equations are known."""

import re
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parts import simulator_in, visiting
from scipy import stats
from toy_systems import Integrator

from rollcast import Task
from rollcast.controllers.gru import new_gru
from rollcast.controllers.inputs import new_input
from rollcast.core.devices import on_device
from rollcast.core.protocols import Model, System
from rollcast.core.seeds import key_from, stream
from rollcast.experiments.collecting.datasets import Part, at_random
from rollcast.simulation.scenarios import rollouts_of, true_simulator
from rollcast.synthesis.sac.losses import losses, squashed_gaussian
from rollcast.synthesis.sac.replay import Replay, Steps, empty_replay
from rollcast.synthesis.sac.trainer import Sac
from rollcast.tasks.environment import bound_task
from rollcast.tasks.loading import load_task
from rollcast.tasks.objectives import stated_objective
from rollcast.tasks.registry import built_in
from rollcast.workflows.defaults import train_settings

KEY = key_from(stream(0, "test"))
add, sample = jax.jit(Replay.add), jax.jit(Replay.sample, static_argnums=2)


def sac_in(simulator, bound, episodes, **settings):
    chosen, rng = train_settings(bound, "smooth", {"algorithm": "sac", **settings}), stream(0, "")
    sac = Sac(simulator, chosen)
    return sac, sac.start(sac.new_actor(new_input(bound, episodes), rng), rng)


def simulator_and_task(model, start, seen, **task):
    bound = bound_task(Task(actions={"u": (-1, 1)}, **task))
    return simulator_in(bound, [start] * 256, model, stated_objective(bound, visiting(seen))), bound


@pytest.mark.parametrize("length", [4, 64])
@given(st.lists(st.lists(st.integers(0, 10), min_size=3, max_size=3), min_size=1, max_size=12))
def test_a_sequence_is_successive_steps_of_one_episode(length, rounds):
    """A step's reward is 100 × its episode + its time. The ring wraps in the longer cases."""
    replay, rounds = empty_replay(length + 30, 1, 1), np.array([[1, 1, 1], *rounds], np.int32)
    for index, lengths in enumerate(rounds):
        label = jnp.float32(100 * (3 * index + np.arange(3))[:, None] + np.arange(10))
        wide = label[..., None]
        replay = add(replay, Steps(wide, wide, wide, label, wide, label), jnp.array(lengths))
    uniform = jnp.float32(np.random.default_rng(0).uniform(size=(2, 400)))
    steps, real = jax.tree.map(np.asarray, sample(replay, uniform, length))
    for labels, mask in zip(steps.reward.T, real.T, strict=True):
        size = rounds.ravel()[int(labels[0] // 100)]
        assert mask.tolist() == (np.arange(length) < size).tolist()
        assert np.all(np.diff(labels[mask]) == 1)
        assert labels[mask][-1] % 100 < size
    newest = [100 * i + t for i, size in enumerate(rounds.ravel()) for t in range(size)][-30:]
    assert set(newest) <= set(steps.reward[real].tolist())


@pytest.mark.usefixtures("unoptimised")
def test_a_grus_own_backward_pass_equals_autodiff_through_its_steps():
    rng = np.random.default_rng(0)
    gru, x = new_gru(rng, 3, 5), rng.normal(size=(7, 2, 3)).astype(np.float32)

    def stepwise(gru, x):
        return jax.lax.scan(lambda hidden, row: (gru(hidden, row),) * 2, jnp.zeros((2, 5)), x)[1]

    def slopes(run):
        both = jax.value_and_grad(lambda *given: jnp.sin(3 * run(*given)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(both)(gru, x))

    for ours, theirs in zip(slopes(type(gru).along), slopes(stepwise), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_the_density_is_that_of_a_squashed_gaussian():
    normal = np.array([[-1.5], [0.2], [2.0]], np.float32)
    action, log_density = jax.jit(squashed_gaussian)(jnp.array([[0.3, -0.5]] * 3), normal)
    raw = 0.3 + np.exp(-0.5) * normal[:, 0]
    assert action[:, 0] == pytest.approx(np.tanh(raw))
    expected = stats.norm.logpdf(raw, 0.3, np.exp(-0.5)) - np.log(1 - np.tanh(raw) ** 2)
    assert log_density == pytest.approx(expected, abs=1e-5)


@pytest.mark.usefixtures("unoptimised")
def test_an_end_pays_for_its_lost_steps_and_only_truncation_bootstraps():
    task = {"state": ["x"], "target": [0.0], "limits": {"x": (-1.5, 1.5)}, "horizon": 6}
    simulator, bound = simulator_and_task(Integrator(), [0], [[-1], [1], [0]], **task)
    sac, state = sac_in(simulator, bound, visiting([[-1], [1]]), gather=200, memory=4, units=4)
    steps, lengths = jax.tree.map(np.asarray, eqx.filter_jit(sac.gather)(state.agent.actor, KEY))
    assert 200 <= lengths.sum() < 206
    rows = np.flatnonzero(lengths)
    last = jax.tree.map(lambda part: part[rows, lengths[rows] - 1], steps)
    outside = np.abs(last.next_observed[:, 0]) > 1.5
    assert 0 < outside.mean() < 1
    assert np.array_equal(last.going_on, ~outside)
    assert np.all(lengths[rows][~outside] == 6)
    own = np.expm1(-0.5 * last.next_observed[:, 0] ** 2)
    assert last.reward == pytest.approx(own - 99 * outside, abs=1e-4)

    def critic_loss(target, real):
        batch, normal = jax.tree.map(lambda part: part[None], last), jnp.zeros((2, len(rows), 1))
        return jitted(state.agent, target, batch, real[None], normal, 0.99)[1]["critic loss"]

    jitted = eqx.filter_jit(losses)
    other = eqx.tree_at(lambda c: c.heads[0].layers[-1].bias, state.target, jnp.float32([-1]))
    assert critic_loss(other, outside) == critic_loss(state.target, outside)
    assert critic_loss(other, ~outside) > critic_loss(state.target, ~outside) + 50


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_half_of_the_episodes_act_on_the_mean_except_as_published(preset):
    task = {"state": ["x"], "target": [0.0], "horizon": 2}
    simulator, bound = simulator_and_task(Integrator(), [0], [[-1], [1], [0]], **task)
    sizes = {"gather": 400, "memory": 4, "units": 4, "replay": 10_000, "preset": preset}
    sac, state = sac_in(simulator, bound, visiting([[-1], [1]]), **sizes)
    steps, _ = eqx.filter_jit(sac.gather)(state.agent.actor, KEY)
    first = np.asarray(steps.action)[:, 0, 0]
    share_on_mean = np.unique(first, return_counts=True)[1].max() / len(first)
    assert share_on_mean == pytest.approx(0.5 if preset == "default" else 0, abs=0.1)


def test_only_the_updates_may_use_a_gpus_fast_products():
    task = {"state": ["x"], "target": [0.0], "horizon": 2}
    simulator, bound = simulator_and_task(Integrator(), [0], [[-1], [1], [0]], **task)
    sac, state = sac_in(simulator, bound, visiting([[-1], [1]]), memory=4, units=4)

    def precisions(function, *arguments):
        with on_device("cpu"):
            text = eqx.filter_jit(function).lower(*arguments).as_text()
        return set(re.findall(r"precision = \[(\w+)", text))

    assert precisions(sac.update, state, KEY) == {"HIGH"}
    assert precisions(sac.gather, state.agent.actor, KEY) == {"HIGHEST"}


class Cue(System, Model):
    """Shows a sign at step 1 alone, and pays for an action of that sign at step 3.

    Every episode's state at step 3 is (3, 0, 0), and half of the signs are each way. So a policy
    without memory returns 0 on average, whatever it does; the best with memory returns 1.
    """

    signs: jax.Array | None = None

    def predict(self, window, action):
        raise NotImplementedError

    def rescaled(self, frame):
        raise NotImplementedError

    def draw(self, key, count, noise):
        return replace(self, signs=jnp.resize(jnp.float32([-1, 1]), count))

    def step(self, window, action, white):
        time = window.state[:, 0]
        cue, paid = self.signs * (time == 0), self.signs * action[:, 0] * (time == 3)
        return jnp.stack([time + 1, cue, paid], axis=1), None


def test_sac_solves_a_task_that_no_policy_without_memory_can():
    seen = [[0, -1, -1], [5, 1, 1], [2, 0, 0]]
    task = {"state": ["time", "cue", "paid"], "limits": {"time": (-1, 4.5)}, "horizon": 5}
    simulator, bound = simulator_and_task(
        Cue(), [0, 0, 0], seen, reward=lambda state, action, after, step: after[2], **task
    )
    sizes = {"memory": 8, "units": 16, "updates": 300, "gather": 500, "learning_rate": 3e-3}
    sac, state = sac_in(simulator, bound, visiting(seen), **sizes)
    for index in range(4):
        state, _ = sac.epoch(state, index, stream(0, "epoch", index))
    actor = sac.policy(state)
    assert rollouts_of(bound, simulator, actor).rewards.sum(axis=1).min() > 0.8
    # With the loop cut and its gates shut, the same actor forgets.
    forgetful = eqx.tree_at(lambda actor: actor.gru, actor, jax.tree.map(jnp.zeros_like, actor.gru))
    assert rollouts_of(bound, simulator, forgetful).returns().mean == pytest.approx(0, abs=0.2)


@pytest.mark.slow
def test_sac_reaches_the_experts_return_on_the_true_cart_pole():
    bound = bound_task(load_task("cart-pole"))
    simulator = true_simulator(bound, built_in()["cart-pole"].equations, stream(0, ""), 256)
    sac, state = sac_in(simulator, bound, Part("", at_random).run("cart-pole", 0))
    for index in range(16):
        state, _ = sac.epoch(state, index, stream(0, "epoch", index))
        if (mean := rollouts_of(bound, simulator, sac.policy(state)).returns().mean) == 200:
            break
    assert mean == 200
