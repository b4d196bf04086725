import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from parts import lapack_batches, new_policy, relaxed, simulator_in
from scipy import stats

from rollcast import Task
from rollcast.controllers.policies import squash
from rollcast.core.devices import on_device
from rollcast.core.protocols import window_of
from rollcast.core.scaling import Frame
from rollcast.core.trees import cast
from rollcast.data.episode import Episode
from rollcast.data.windows import cut_windows
from rollcast.identification.lag_fitting import fit_dynamics
from rollcast.identification.options import ModelOptions
from rollcast.identification.registry import FITTERS
from rollcast.simulation.gaussian import moments
from rollcast.simulation.gaussian.belief import Gaussian
from rollcast.simulation.gaussian.expectations import target_expectation
from rollcast.simulation.gaussian.mixture import circles_in, components_of
from rollcast.simulation.gaussian.moments import Moments
from rollcast.simulation.registry import PROPAGATIONS
from rollcast.systems.gp.covariance import Covariance
from rollcast.systems.gp.posterior import Conditioned
from rollcast.systems.gp.regressor import GaussianProcess
from rollcast.tasks.environment import bound_task

pytestmark = pytest.mark.usefixtures("float64")
KEY = jax.random.key(0)
GAUSSIAN = ["particles", "moments", "ekf", "ukf"]
A, B, NOISE = np.array([[1.0, 0.2], [-0.1, 0.9]]), np.array([[0.02], [0.3]]), np.array([0.05, 0.1])
GAIN = np.array([[-0.6, -0.8]])


def linear_model(bound, A, B, noise, rng):
    """x′ = Ax + Bu + noise, as a GP with no signal beside a linear base."""
    n = len(A)
    runs = [
        Episode(np.array([x, A @ x + B @ u]), u[None])
        for x, u in zip(rng.normal(size=(20, n)), rng.normal(size=(20, 1)), strict=True)
    ]
    options = ModelOptions(linear_base=True)
    model = fit_dynamics(bound.layout, cut_windows(runs, 1), FITTERS["linear"], options, rng)

    def zeros(*shape):
        return jnp.zeros((n, *shape))

    kernels = ("squared-exponential",)
    prior = Covariance(kernels, zeros(1, n + 1), zeros(1) - 20, zeros(), zeros(), None)
    silent = Conditioned(prior, zeros(1, 1, n + 1), zeros(1), zeros(1, 1), zeros(1))
    return eqx.tree_at(
        lambda model: (model.regressor, model.outputs.scale),
        model,
        (GaussianProcess(silent), jnp.array(noise)),
    )


def linear_gaussian(starts):
    """The simulator of a linear model, and u = GAIN x as an RBF policy."""
    task = Task(
        state=["p", "v"], actions={"u": (-300, 300)}, horizon=8, target=[0.2, 0], weights=[2, 1]
    )
    bound, rng = bound_task(task), np.random.default_rng(0)
    model = linear_model(bound, A, B, NOISE, rng)
    # Opposed pairs of very wide bases make a plane, and the squashing is straight near zero.
    length, unit = 300.0, np.array([[-1.0, -1], [1, 1]])
    policy = cast(new_policy("rbf", 4, False, bound, unit, rng), np.float64)
    weights = np.vstack([GAIN.T, -GAIN.T]) * length * np.exp(0.5) / 2 / (1.5 * 300)
    centres = length * np.hstack([np.eye(2), -np.eye(2)])
    network = type(policy.network)(
        *map(jnp.array, (centres, np.log([length] * 2), weights, np.zeros(1)))
    )
    simulator = simulator_in(bound, starts, model)
    return simulator, eqx.tree_at(lambda policy: policy.network, policy, network)


def kalman(starts):
    mean, covariance, closed = starts.mean(axis=0), np.cov(starts.T, bias=True), A + B @ GAIN
    for _ in range(8):
        cross = closed @ covariance
        mean, covariance = closed @ mean, cross @ closed.T + np.diag(NOISE**2)
        yield mean, covariance, cross


def correlated_starts(count):
    return np.random.default_rng(1).multivariate_normal(
        [1, -0.5], [[0.09, 0.03], [0.03, 0.04]], count
    )


@pytest.mark.parametrize("name", GAUSSIAN)
def test_gaussian_propagations_give_the_kalman_result(name):
    starts = correlated_starts(50)
    first = Gaussian(jnp.array(starts.mean(axis=0)), jnp.array(np.cov(starts.T, bias=True)))
    joints = eqx.filter_jit(PROPAGATIONS[name](16).joints)(*linear_gaussian(starts), first, KEY)
    means, covariances, crosses = map(np.array, zip(*kalman(starts), strict=True))
    np.testing.assert_allclose(joints.mean[:, 3:], means, atol=1e-4)
    np.testing.assert_allclose(joints.covariance[:, 3:, 3:], covariances, atol=1e-5)
    np.testing.assert_allclose(joints.covariance[:, 3:, :2], crosses, atol=1e-5)


@pytest.mark.parametrize("name", ["particles", "moments"])
def test_gaussian_propagations_factorise_no_batch_that_could_deadlock(name):
    simulator, policy = linear_gaussian(correlated_starts(16))
    propagation = PROPAGATIONS[name](16, 2)
    with on_device("cpu"):
        batches = lapack_batches(
            lambda key: propagation.gradient(simulator, policy, key, relaxed()), KEY
        )
    assert batches == {1}


def test_sampling_gives_the_kalman_result_and_the_same_expected_rewards():
    starts = correlated_starts(40_000)
    simulator, policy = linear_gaussian(starts)
    sampled, exact = (
        PROPAGATIONS[name](16).simulate(simulator, policy, KEY) for name in ("sampling", "ekf")
    )
    for step, (mean, covariance, _) in enumerate(kalman(starts), 1):
        states = np.asarray(sampled.states[:, step])
        np.testing.assert_allclose(states.mean(axis=0), mean, atol=0.004)
        np.testing.assert_allclose(np.cov(states.T), covariance, atol=0.002)
        spread = exact.states[:, step].var(axis=0)
        np.testing.assert_allclose(spread, np.diag(covariance), rtol=0.01)
    np.testing.assert_allclose(sampled.terms.reward.mean(axis=0), exact.terms.reward[0], atol=0.003)


def test_a_mixture_rates_starts_that_one_gaussian_cannot_hold():
    starts = np.repeat([[-3.0, 0], [0.2, 0], [3, 1], [5, -1]], 2000, axis=0)
    simulator, policy = linear_gaussian(starts)
    sampled, single, mixed = (
        PROPAGATIONS[name](16, halvings).simulate(simulator, policy, KEY).terms.reward.mean(axis=0)
        for name, halvings in (("sampling", 0), ("ekf", 0), ("ekf", 3))
    )
    np.testing.assert_allclose(mixed, sampled, atol=0.005)
    assert np.abs(single - sampled).max() > 0.05


@pytest.mark.parametrize("count", [1, 5, 128])
def test_the_components_together_have_the_moments_of_the_starts(count):
    starts = correlated_starts(count)
    parts = jax.jit(components_of, static_argnums=1)(starts, 3)
    np.testing.assert_allclose(parts.mean.mean(axis=0), starts.mean(axis=0))
    total = parts.covariance.mean(axis=0) + np.cov(parts.mean.T, bias=True)
    np.testing.assert_allclose(total, np.cov(starts.T, bias=True), atol=1e-12)


def test_a_cosine_and_sine_go_back_to_their_circle():
    angle, speed = (
        np.random.default_rng(0).multivariate_normal([2.8, 1], [[0.2, 0.1], [0.1, 1]], 100_000).T
    )
    states = np.column_stack([np.sin(angle), speed, np.cos(angle)])
    frame = Frame((0.3, 1.0, -0.5), (0.4, 2.0, 0.1))
    circles = circles_in(states, frame)
    assert circles.pairs == ((0, 2),)
    assert circles_in(states * [1, 1, 1.1], frame).pairs == ()
    wanted, astray = frame.scaled(states), frame.scaled(states * [0.7, 1, 0.7])
    found = circles.projected(Gaussian(jnp.array(astray.mean(0)), jnp.array(np.cov(astray.T))))
    np.testing.assert_allclose(found.mean, wanted.mean(axis=0), atol=0.01)
    np.testing.assert_allclose(found.covariance, np.cov(wanted.T), rtol=0.04)


@pytest.fixture(scope="module")
def nonlinear():
    """An angle, two actions with uneven bounds, time as an input, and a linear base."""
    actions = {"u": (-1, 2), "w": (0, 1)}
    task = Task(state=["a", "v"], angles=["a"], actions=actions, horizon=3, target=[3, 0])
    bound, rng = bound_task(task), np.random.default_rng(0)
    x, u = rng.uniform(-3, 3, (30, 2)), rng.uniform(*bound.bounds, (30, 2))
    after = x + np.column_stack([0.3 * np.sin(x[:, 1]), np.sin(x[:, 0]) * u[:, 0] + u[:, 1] ** 2])
    runs = [Episode(np.array([a, b]), c[None]) for a, b, c in zip(x, after, u, strict=True)]
    options = ModelOptions(linear_base=True)
    model = fit_dynamics(bound.layout, cut_windows(runs, 1), FITTERS["gp"], options, rng)
    with jax.enable_x64(True):
        policy = cast(new_policy("rbf", 6, True, bound, 0.3 * x, rng), np.float64)
        return simulator_in(bound, x[:8] / 4, model), policy


@pytest.mark.slow
def test_moment_matching_agrees_with_monte_carlo_cross_covariances_included(nonlinear):
    """PILCO takes each stage's output as Gaussian, so each stage is sampled from its own input."""
    (simulator, policy), rng, count = nonlinear, np.random.default_rng(0), 100_000
    model, step = simulator.model, jnp.array(1)
    state = Gaussian(jnp.array([0.8, -0.4]), jnp.array([[0.5, 0.2], [0.2, 0.3]]))

    def compiled(stage, *rows):
        return eqx.filter_jit(lambda joint, *more: stage(joint, *rows, *more))

    def draw(belief):
        return jnp.array(rng.multivariate_normal(belief.mean, belief.covariance, count))

    def check(belief, samples):
        scale = np.asarray(samples.std(axis=0))
        error = (belief.covariance - np.cov(samples.T)) / np.outer(scale, scale)
        assert np.abs((belief.mean - samples.mean(axis=0)) / scale).max() < 0.015
        assert np.abs(error).max() < 0.025

    unrolled, features = compiled(moments._unrolled)(state, model.layout.turns)
    features, states = np.asarray(features), draw(state)
    check(unrolled, jnp.column_stack([states, jnp.cos(states[:, 0]), jnp.sin(states[:, 0])]))

    acted, action = compiled(moments._with_action, features)(unrolled, policy, jnp.zeros(()), step)
    action, inputs = np.asarray(action), draw(unrolled)
    z = policy.inputs.scaler.standardise(inputs[:, features])
    raw = policy.network(jnp.column_stack([z, jnp.full(count, policy.inputs.clock(step, z.dtype))]))
    check(acted.part(np.arange(6)), jnp.hstack([inputs, raw]))
    inputs = draw(acted.part(np.arange(6)))
    squashed = jnp.hstack([inputs, squash(inputs[:, 4:], policy.bounds)])
    check(acted.part(np.r_[0:6, action]), squashed)

    read = np.append(features, action)
    moved, after = compiled(moments._with_next_state, read)(acted, model)
    after, inputs = np.asarray(after), draw(acted)
    x = model.inputs.standardise(inputs[:, read])
    marginal = jax.lax.map(model.regressor.predict, x.reshape(100, -1, 5))
    y = (marginal.mean + jnp.sqrt(marginal.variance) * rng.normal(size=(100, 1000, 2))).reshape(
        -1, 2
    )
    check(
        moved.part(np.r_[read, after]),
        jnp.hstack([inputs[:, read], inputs[:, :2] + model.change(x, y)]),
    )

    whole = eqx.filter_jit(Moments().joint)(simulator, policy, state, step, jnp.zeros(()))
    np.testing.assert_allclose(whole.covariance, moved.part(np.r_[0:2, action, after]).covariance)


@pytest.mark.slow
def test_a_whole_matched_step_is_close_to_the_sampled_one(nonlinear):
    (simulator, policy), rng = nonlinear, np.random.default_rng(0)
    state = Gaussian(jnp.array([0.8, -0.4]), 0.02 * jnp.array([[1, 0.4], [0.4, 1]]))
    window = window_of(jnp.array(rng.multivariate_normal(state.mean, state.covariance, 20_000)), 2)
    actions, _ = policy.act(None, window, None, jnp.array(1))
    system = simulator.model.draw(KEY, 20_000, "independent")
    after, _ = system.step(window, actions, jnp.array(rng.normal(size=(20_000, 2))))
    samples = np.hstack([window.state, actions, after])
    joint = eqx.filter_jit(Moments().joint)(simulator, policy, state, jnp.array(1), jnp.zeros(()))
    scale = samples.std(axis=0)
    assert np.abs((joint.mean - samples.mean(axis=0)) / scale).max() < 0.05
    assert np.abs((joint.covariance - np.cov(samples.T)) / np.outer(scale, scale)).max() < 0.08


def test_the_rewards_closed_form_agrees_with_monte_carlo(nonlinear):
    objective, rng = nonlinear[0].objective, np.random.default_rng(0)
    state = Gaussian(jnp.array([2.5 - 2 * np.pi, 0.4]), jnp.array([[0.3, 0.2], [0.2, 0.6]]))
    states = jnp.array(rng.multivariate_normal(state.mean, state.covariance, 100_000))
    tally = objective.init(states, states, None, jnp.int32(0))
    sampled = objective.step(tally, states, states, states, None)[1].reward.mean()
    assert float(target_expectation(objective, state)) == pytest.approx(float(sampled), abs=0.004)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "ukf" else pytest.mark.slow) for name in GAUSSIAN],
)
@pytest.mark.usefixtures("unoptimised")
def test_gradients_agree_with_finite_differences(nonlinear, name):
    (simulator, policy), rng = nonlinear, np.random.default_rng(0)
    propagation = PROPAGATIONS[name](16)
    direction = jax.tree.map(lambda leaf: jnp.asarray(rng.normal(size=leaf.shape)), policy.network)

    def value(size):
        network = jax.tree.map(lambda a, b: a + size * b, policy.network, direction)
        moved = eqx.tree_at(lambda policy: policy.network, policy, network)
        return float(propagation.simulate(simulator, moved, KEY).terms.reward[0].sum())

    exact = relaxed()
    ascent = eqx.filter_jit(propagation.gradient)(simulator, policy, KEY, exact).network
    slope = float(sum(jax.tree.leaves(jax.tree.map(jnp.vdot, ascent, direction))))
    assert abs(slope) > 1e-3
    assert slope == pytest.approx((value(1e-5) - value(-1e-5)) / 2e-5, rel=1e-3)
    jittered = relaxed(0.4)
    other = eqx.filter_jit(propagation.gradient)(simulator, policy, KEY, jittered).network
    assert not np.allclose(other.weights, ascent.weights, rtol=0.01)


@pytest.mark.parametrize("name", ["particles", "ekf", "ukf"])
def test_any_reward_and_a_limit_are_expected_correctly(name):
    def reward(state, action, after, step):
        return 1 + after[0] ** 2

    task = Task(
        state=["x"], actions={"u": (0.499, 0.501)}, horizon=2, reward=reward, limits=[(-9, 1)]
    )
    bound, starts = bound_task(task), np.array([[-0.3], [0.3]])
    policy = cast(new_policy("mlp", 2, False, bound, starts, np.random.default_rng(0)), np.float64)
    integrator = linear_model(bound, np.eye(1), np.eye(1), [0.4], np.random.default_rng(0))
    simulator = simulator_in(bound, starts, integrator)
    rewards = PROPAGATIONS[name](16).simulate(simulator, policy, KEY).terms.reward[0]
    alive = stats.norm.cdf(1, 0.5, 0.5)
    assert rewards.tolist() == pytest.approx([1.5, alive * 2.41], abs=0.01)
