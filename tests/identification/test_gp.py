from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as reference
from toy_systems import pendulum_episodes

from rollcast import RollcastWarning
from rollcast.core.padding import pad
from rollcast.core.trees import cast, stack
from rollcast.data.layout import Layout
from rollcast.data.windows import cut_windows
from rollcast.identification.gp.conditioning import condition, halved
from rollcast.identification.gp.fitting import fit_dgcn, fit_gp
from rollcast.identification.gp.training import negative_log_likelihood
from rollcast.identification.options import ModelOptions
from rollcast.identification.regression import Samples
from rollcast.systems.features import regression_pairs
from rollcast.systems.fourier import cosine_of_turns, draw_bases
from rollcast.systems.gp.covariance import NOISE_FLOOR, Covariance
from rollcast.systems.gp.regressor import GaussianProcess
from rollcast.systems.kernels import KERNELS
from rollcast.systems.regressor import MarginalDraw, RecalibratedDraw

pytestmark = pytest.mark.usefixtures("float64")

LENGTHS, AMPLITUDE, NOISE, SHAPE = np.array([0.7, 1.9]), 1.3, 0.1, 0.8
NOISE_VARIANCE = NOISE**2 + (NOISE_FLOOR * AMPLITUDE) ** 2
REFERENCES = {
    "squared-exponential": reference.RBF(),
    "matern-1/2": reference.Matern(nu=0.5),
    "matern-3/2": reference.Matern(nu=1.5),
    "matern-5/2": reference.Matern(nu=2.5),
    "rational-quadratic": reference.RationalQuadratic(alpha=SHAPE),
}


def covariance_of(kernel):
    values = LENGTHS[None], [AMPLITUDE], NOISE, SHAPE
    return Covariance((kernel,), *(jnp.log(jnp.array(value)) for value in values), None)


def wave(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (rows, 2))
    return x, np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + NOISE * rng.normal(size=rows)


def process_of(kernel, x, y, max_points=256):
    rng = np.random.default_rng(0)
    return GaussianProcess(stack([condition(covariance_of(kernel), x, y, max_points, rng)]))


def scikit_learn(kernel, x, y):
    scaled = reference.ConstantKernel(AMPLITUDE**2) * REFERENCES[kernel]
    return GaussianProcessRegressor(scaled, alpha=NOISE_VARIANCE, optimizer=None).fit(
        x / LENGTHS, y
    )


def fitted(fitter, x, y, seed=0, **options):
    samples = Samples(x, y.reshape(len(x), -1), np.zeros(len(x), int))
    return fitter(samples, ModelOptions(model="gp", **options), np.random.default_rng(seed))


def predict(model, x):
    return jax.jit(lambda model, x: model.predict(x))(model, jnp.asarray(x))


def log_density(model, x, y):
    marginal = predict(model, x)
    return stats.norm.logpdf(y, marginal.mean[:, 0], np.sqrt(marginal.variance[:, 0])).mean()


@pytest.mark.parametrize("kernel", KERNELS)
def test_posterior_and_likelihood_agree_with_scikit_learn(kernel):
    (x, y), (new, _) = wave(40), wave(25, seed=1)
    theirs = scikit_learn(kernel, x, y)
    mean, deviation = theirs.predict(new / LENGTHS, return_std=True)
    ours = predict(process_of(kernel, x, y), new)
    np.testing.assert_allclose(ours.mean[:, 0], mean, atol=1e-8)
    np.testing.assert_allclose(ours.epistemic[:, 0], deviation**2, atol=1e-8)
    np.testing.assert_allclose(ours.aleatoric, NOISE_VARIANCE)

    padded = jax.device_put((pad(x, 64), pad(y, 64), np.arange(64) < 40))
    loss = jax.jit(negative_log_likelihood)(covariance_of(kernel), *padded)
    assert -loss == pytest.approx(theirs.log_marginal_likelihood_value_, abs=1e-7)


@pytest.mark.parametrize("kernel", KERNELS)
def test_fourier_features_estimate_the_kernel(kernel):
    x, count = wave(8)[0], 40_000
    (basis,) = draw_bases(jax.random.key(0), (kernel,), jnp.array(SHAPE), 2, count)
    features = basis(jnp.array(x))
    # Each of the averaged terms has a variance of at most 1.5.
    tolerance = 4.5 * np.sqrt(1.5 / count)
    np.testing.assert_allclose(features @ features.T, REFERENCES[kernel](x), atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-13)])
def test_polynomial_cosine_is_as_good_as_its_precision(dtype, tolerance):
    turns = np.linspace(-20, 20, 10_001, dtype=dtype)
    exact = np.cos(2 * np.pi * turns.astype(float))
    np.testing.assert_allclose(cosine_of_turns(jnp.array(turns)), exact, atol=tolerance, rtol=0)


def function_values(model, x, bases=100, count=40):
    """[draw, point] of one output, without white noise."""

    def of_one_basis(key):
        function = model.draw(key, count, "smooth")
        white = jnp.zeros((count, 1))
        return jax.vmap(lambda point: function(jnp.tile(point, (count, 1)), white)[:, 0])(x).T

    keys = jax.random.split(jax.random.key(0), bases)
    return np.asarray(jax.lax.map(of_one_basis, keys)).reshape(bases * count, -1)


@pytest.mark.parametrize(
    "kernel",
    [
        "matern-3/2",
        pytest.param("squared-exponential", marks=pytest.mark.slow),
        pytest.param("rational-quadratic", marks=pytest.mark.slow),
    ],
)
def test_function_draws_have_the_joint_posterior(kernel):
    x, y = wave(15)
    new = np.vstack([wave(5, seed=1)[0], [[2.5, 2.5], [2.6, 2.5]]])
    mean, covariance = scikit_learn(kernel, x, y).predict(new / LENGTHS, return_cov=True)
    values = function_values(process_of(kernel, x, y), jnp.array(new))
    deviation, error = np.sqrt(np.diag(covariance)), 1 / np.sqrt(len(values))
    assert np.abs((values.mean(axis=0) - mean) / deviation).max() < 4.5 * error
    # √2 × error from the draws, and as much again from sharing 100 Fourier bases.
    relative = (np.cov(values.T) - covariance) / np.outer(deviation, deviation)
    assert np.abs(relative).max() < 4.5 * 2 * error


@pytest.fixture(scope="module")
def chirp():
    """Flat and clean on the left; quick and noisy on the right."""

    def sample(rows, seed):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-1.7, 1.7, rows)
        noise = 0.02 + 0.3 / (1 + np.exp(-5 * (x - 0.6)))
        return x[:, None], 1.3 * np.sin(np.exp(1.5 * x + 0.3)) + noise * rng.normal(size=rows)

    with jax.enable_x64(True):
        return fitted(fit_dgcn, *sample(200, 0)), sample


@pytest.mark.slow
def test_dgcn_beats_the_gp_on_a_nonstationary_heteroscedastic_function(chirp):
    dgcn, sample = chirp
    held_out = sample(2000, 1)
    for kernel in ("squared-exponential", "matern-3/2"):
        plain = fitted(fit_gp, *sample(200, 0), kernel=kernel)
        assert log_density(dgcn, *held_out) > log_density(plain, *held_out) + 0.3


def test_dgcn_draws_have_its_marginals(chirp):
    x = jnp.array([[-2.5], [-0.5], [1.0], [2.0]])
    marginal, values = predict(chirp[0], x), function_values(chirp[0], x, bases=400, count=10)
    deviation = np.sqrt(marginal.epistemic[:, 0])
    assert np.abs((values.mean(axis=0) - marginal.mean[:, 0]) / deviation).max() < 4.5 / 4000**0.5
    ratios = values.std(axis=0) / deviation
    np.testing.assert_allclose(ratios[[0, 2, 3]], 1, rtol=0.1)
    # Among clean data the spread rests on rare high frequencies, which 400 bases sample roughly.
    assert 0.75 < ratios[1] < 2


@pytest.mark.parametrize("noise", ["independent", "smooth"])
def test_a_draw_adds_the_white_noise(noise):
    x, model = jnp.array([[2.5, 0.0]]), process_of("matern-3/2", *wave(15))

    @jax.jit
    def drawn(white):
        return model.draw(jax.random.key(0), 1, noise)(x, white)

    marginal = predict(model, x)
    step = np.subtract(drawn(np.ones((1, 1))), drawn(np.zeros((1, 1))))
    expected = marginal.variance if noise == "independent" else marginal.aleatoric
    np.testing.assert_allclose(step**2, expected, rtol=1e-8)


@pytest.mark.parametrize("rows", [5, 64])  # from 64 on, each output has operations of its own
def test_an_independent_draw_has_the_marginals_value_and_gradient(chirp, rows):
    one = jax.tree.map(lambda leaf: leaf[0], chirp[0].outputs)
    model = GaussianProcess(stack([one, replace(one, weights=-2 * one.weights)]))
    rng = np.random.default_rng(0)
    x, white = jnp.array(rng.uniform(-2.5, 2.5, (rows, 1))), jnp.array(rng.normal(size=(rows, 2)))

    def measured(draw):
        def loss(x):
            return jnp.sin(draw(x, white)).sum()

        return jax.jit(loss)(x), *jax.jit(jax.value_and_grad(loss))(x)

    ours = measured(model.draw(jax.random.key(0), rows, "independent"))
    for found, expected in zip(ours, measured(MarginalDraw(model)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8)
    step = 1e-6
    draw = jax.jit(lambda x: jnp.sin(MarginalDraw(model)(x, white)).sum(axis=1))
    slopes = (draw(x + step) - draw(x - step)) / (2 * step)
    np.testing.assert_allclose(ours[-1][:, 0], slopes, rtol=1e-3, atol=1e-4)


def test_a_recalibrated_draw_is_a_blend_with_the_mean_even_on_noise_free_data():
    x = wave(200)[0]
    clean = replace(covariance_of("squared-exponential"), log_noise=jnp.array(-20.0))
    y, rng = np.sin(2 * x[:, 0]) + x[:, 1], np.random.default_rng(0)
    model = GaussianProcess(stack([condition(clean, x, y, 256, rng)]))
    given = jnp.array(wave(50, seed=1)[0]), jnp.array(rng.normal(size=(50, 1)))

    @jax.jit
    def both(trust, spread):
        function = model.draw(jax.random.key(0), 50, "smooth")
        slow = RecalibratedDraw(model, function, trust, spread)
        return function.recalibrated(trust, spread)(*given), slow(*given)

    # With no spread, the slow form is the mean in float64.
    for trust, spread in ((0.7, 2.0), (1.0, 0.0)):
        quick, slow = both(jnp.array(trust), jnp.array([spread]))
        np.testing.assert_allclose(quick, slow, atol=0.5 * NOISE_FLOOR * AMPLITUDE)


def test_likelihood_gradient_agrees_with_finite_differences(chirp):
    covariance = jax.tree.map(lambda leaf: leaf[0], chirp[0].outputs.covariance)
    data = jax.device_put((*chirp[1](30, 2), np.ones(30, bool)))
    loss = jax.jit(jax.value_and_grad(lambda prior: negative_log_likelihood(prior, *data)))
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda leaf: jnp.asarray(rng.normal(size=leaf.shape)), covariance)
    ahead, behind = (
        loss(jax.tree.map(lambda a, b, step=step: a + step * b, covariance, direction))[0]
        for step in (1e-6, -1e-6)
    )
    slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, loss(covariance)[1], direction)))
    assert float(slope) == pytest.approx(float(ahead - behind) / 2e-6, rel=1e-5)


def test_points_a_rounding_error_apart_give_the_roughest_kernel_no_slope():
    slope = jax.grad(lambda gap: KERNELS["matern-1/2"].profile(gap**2, jnp.ones(()))[0])
    assert slope(1e-16) == 0
    assert slope(1e-9) == pytest.approx(-1)


def pendulum_coverage(fitter, episodes):
    layout, covered = Layout(("cos", "sin", "speed"), ("torque",)), []
    new_x, new_y = regression_pairs(layout, cut_windows(pendulum_episodes(20, 99), 1))
    for seed in range(3):
        x, y = regression_pairs(layout, cut_windows(pendulum_episodes(episodes, seed), 1))
        model = fitted(fitter, (x - x.mean(0)) / x.std(0), (y - y.mean(0)) / y.std(0), seed)
        marginal = predict(model, (new_x - x.mean(0)) / x.std(0))
        errors = (new_y - y.mean(0)) / y.std(0) - marginal.mean
        covered.append(np.mean(np.abs(errors) < 1.96 * np.sqrt(marginal.variance)))
    return np.mean(covered)


@pytest.mark.slow
def test_dgcn_intervals_cover_held_out_pendulum_transitions():
    assert pendulum_coverage(fit_dgcn, episodes=4) >= 0.9


@pytest.mark.slow
def test_on_one_episode_dgcn_extrapolates_as_cautiously_as_the_gp():
    assert pendulum_coverage(fit_dgcn, episodes=1) >= pendulum_coverage(fit_gp, episodes=1) - 0.02


@pytest.mark.parametrize("fitter", [fit_gp, fit_dgcn])
def test_repeated_noise_free_states_give_valid_variances_in_float32(fitter):
    rng = np.random.default_rng(0)
    x = np.repeat(np.linspace(-1.5, 1.5, 6), 20)[:, None]
    x[::2] += 1e-9 * rng.normal(size=(60, 1))
    model = fitted(fitter, x, np.sin(x))
    exact, rough = predict(model, x), predict(cast(model, np.float32), x.astype(np.float32))
    assert rough.mean.dtype == np.float32
    assert (rough.epistemic >= 0).all()
    np.testing.assert_allclose(rough.mean, np.sin(x), atol=5e-3)
    np.testing.assert_allclose(np.sqrt(rough.variance), np.sqrt(exact.variance), rtol=0.1)


def test_half_a_root_is_dropped_only_where_the_variance_hardly_grows():
    (x, y), (new, _) = wave(250), wave(50, seed=1)
    rough = process_of("matern-1/2", x, y).outputs
    assert halved(rough) is rough
    whole = process_of("squared-exponential", x, y)
    half = GaussianProcess(halved(whole.outputs))
    assert half.outputs.root.shape == (1, 128, 256)
    exact, ours = predict(whole, new), predict(half, new)
    np.testing.assert_array_equal(ours.mean, exact.mean)
    np.testing.assert_allclose(ours.epistemic / exact.epistemic, 1.005, atol=0.00501)
    drawn = function_values(half, jnp.array(new[:5])).std(axis=0)
    np.testing.assert_allclose(drawn, np.sqrt(exact.epistemic[:5, 0]), rtol=0.1)


def test_inducing_points_reproduce_the_exact_posterior():
    (x, y), (new, _) = wave(600), wave(50, seed=1)
    theirs = scikit_learn("squared-exponential", x, y)
    mean, deviation = theirs.predict(new / LENGTHS, return_std=True)
    sparse = process_of("squared-exponential", x, y, max_points=80)
    ours = predict(sparse, new)
    assert sparse.outputs.weights.shape == (1, 80)
    np.testing.assert_allclose(ours.mean[:, 0], mean, atol=2e-3)
    np.testing.assert_allclose(np.sqrt(ours.epistemic[:, 0]), deviation, rtol=0.02)
    drawn = function_values(sparse, jnp.array(new[:5])).std(axis=0)
    np.testing.assert_allclose(drawn, deviation[:5], rtol=0.1)


@pytest.mark.parametrize("fitter", [fit_gp, pytest.param(fit_dgcn, marks=pytest.mark.slow)])
def test_twenty_thousand_transitions_are_summarised_and_all_count(fitter):
    (x, y), (new, _) = wave(20_000), wave(200, seed=1)
    with pytest.warns(RollcastWarning, match="256 inducing points"):
        model = fitted(fitter, x, y)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model)) < 1e6
    errors = predict(model, new).mean[:, 0] - np.sin(2 * new[:, 0]) - 0.5 * new[:, 1]
    # A fit to only 256 of the rows is off by about NOISE / 3.
    assert np.sqrt(np.mean(errors**2)) < NOISE / 8


@pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")
def test_logs_of_other_lengths_compile_nothing_new():
    with compilations() as programs:
        jax.jit(lambda: 0)()
    assert len(programs) == 1  # so they are seen
    fitted(fit_gp, *wave(100))
    with compilations() as programs:
        for rows in (101, 150, 300):  # less than a batch, more, and more than the support holds
            fitted(fit_gp, *wave(rows))
    assert not programs


@pytest.mark.parametrize("shape", [0.2, 1.0, 30.0])
def test_the_rational_quadratics_spectrum_is_a_gamma_mixture(shape):
    normals = jnp.array(np.random.default_rng(0).normal(size=(5, 50_000)))
    scales = np.asarray(KERNELS["rational-quadratic"].spectral_scale(normals, jnp.array(shape)))
    assert stats.kstest(shape * scales.astype(float) ** 2, stats.gamma(shape).cdf).statistic < 0.007
