from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import compilations
from scipy import stats

from rollcast.data.folds import assign_folds
from rollcast.identification.ensemble import recipes
from rollcast.identification.ensemble.fitting import calibrating_factor, fit_ensemble, fit_points
from rollcast.identification.ensemble.refitting import refit_ensemble
from rollcast.identification.ensemble.residuals import fit_residual_kernel
from rollcast.identification.options import ModelOptions
from rollcast.identification.regression import Samples, fit_linear
from rollcast.systems.ensemble.residuals import ResidualKernel

KEY = jax.random.key(0)


def deviation(x):
    return 0.05 + 0.25 * (x > 0)


def noisy_sine(rows=1500):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1.7, 1.7, (rows, 1))
    return Samples(x, np.sin(2 * x) + deviation(x) * rng.normal(size=x.shape), np.zeros(rows, int))


@pytest.fixture(scope="module")
def ensemble():
    return fit_ensemble(noisy_sine(), ModelOptions(), np.random.default_rng(0))


def test_the_heads_find_the_mean_and_the_uneven_noise(ensemble):
    x = np.array([[-1.2], [-0.7], [0.7], [1.2]])
    marginal = ensemble.predict(jnp.array(x))
    np.testing.assert_allclose(marginal.mean, np.sin(2 * x), atol=0.15)  # half the larger noise
    quiet, loud = np.sqrt(marginal.aleatoric).reshape(2, 2)
    np.testing.assert_allclose(loud, 0.3, rtol=0.3)
    # The strong decay leaves a bias about as large as the quiet side's noise, which σ must cover.
    assert ((quiet > 0.05) & (quiet < 0.11)).all()


def test_only_members_that_are_not_pooled_have_their_noise_rescaled(ensemble):
    options = ModelOptions(model="ensemble", pooled=True)
    pooled = fit_ensemble(noisy_sine(), options, np.random.default_rng(0))
    assert np.all(np.asarray(pooled.members.factors) == 1)
    assert np.all(np.asarray(ensemble.members.factors) != 1)


def test_logs_of_other_lengths_compile_nothing_new(ensemble):
    with compilations() as programs:
        for rows in (150, 1490):
            fit_ensemble(noisy_sine(rows), ModelOptions(), np.random.default_rng(0))
    assert not programs


@pytest.fixture(scope="module")
def narrow_paper_ensemble():
    """The paper's preset with a small network, on a sine and an input that never varies."""
    sine = noisy_sine(200)
    samples = Samples(np.hstack([sine.x, 0 * sine.x]), sine.y, sine.episode)
    options = ModelOptions(model="ensemble", preset="paper", members=2, residual_kernel="pure")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recipes, "PAPER", replace(recipes.PAPER, hidden=(16,), variance_units=8))
        return fit_ensemble(samples, options, np.random.default_rng(0))


@jax.jit
def smooth_draw(ensemble, x, white):
    return ensemble.draw(KEY, len(x), "smooth")(x, white)


@jax.jit
def independent_draw(ensemble, x, white):
    return ensemble.draw(KEY, len(x), "independent")(x, white)


def test_an_input_that_never_varied_has_no_effect(narrow_paper_ensemble):
    seen, unseen, elsewhere = (
        smooth_draw(narrow_paper_ensemble, np.tile(row, (2, 1)), np.zeros((2, 1)))
        for row in ([0.5, 0.0], [0.5, 100.0], [-0.5, 0.0])
    )
    np.testing.assert_allclose(unseen, seen, atol=1e-4)
    assert not np.allclose(elsewhere, seen, atol=0.01)


def test_the_papers_preset_fits_a_kernel_for_each_member(narrow_paper_ensemble):
    first, second = np.asarray(narrow_paper_ensemble.kernel.lengths)[:, 0, 0]
    assert first != second


def test_the_papers_schedule_checks_after_each_pass_over_nine_tenths_of_the_rows():
    recipe, schedule = recipes.plan_training("paper", rows=6400)
    assert (recipe.hidden, recipe.variance_units, recipe.batch) == ((512, 512), 256, 64)
    assert (schedule.learning_rate, schedule.steps_per_check) == (3e-4, 90)


def test_a_refit_goes_on_from_the_last_and_compiles_nothing_new(monkeypatch):
    options, rng = ModelOptions(model="ensemble", members=1), np.random.default_rng(0)
    first = refit_ensemble(None, 400, False, noisy_sine(400), options, rng)
    # One chunk of steps is far too few to learn the sine from nothing.
    monkeypatch.setattr("rollcast.identification.ensemble.refitting.FEWEST_STEPS", 50)
    with compilations() as programs:
        second = refit_ensemble(first, 10, False, noisy_sine(410), options, rng)
    assert not programs
    x = np.linspace(-1.5, 1.5, 7)[:, None]
    mean = jax.jit(lambda ensemble, x: ensemble.predict(x).mean)
    np.testing.assert_allclose(mean(second, x), np.sin(2 * x), atol=0.15)  # half the larger noise
    assert not np.array_equal(mean(second, x), mean(first, x))


def test_the_variance_stays_bounded_far_from_the_data(ensemble):
    variance = ensemble.predict(jnp.array([[-1e4], [1e4]])).aleatoric
    assert (variance > 1e-9).all()
    assert (variance < 1e3).all()


@pytest.mark.parametrize("white_share", [0.0, 0.4])
def test_smooth_draws_keep_the_marginals_of_the_pnn(ensemble, white_share):
    smooth = type(ensemble)(
        ensemble.members, ResidualKernel(jnp.array([[0.5]]), jnp.array([white_share]))
    )
    count = 20_000
    x, white = jnp.full((count, 1), 0.8), jax.random.normal(jax.random.key(1), (2, count, 1))
    drawn = smooth_draw(smooth, x, white[0])[:, 0]
    fresh = independent_draw(ensemble, x, white[1])[:, 0]
    marginal = ensemble.predict(x[:1])
    assert stats.ks_2samp(drawn, fresh).pvalue > 0.01
    assert float(drawn.mean()) == pytest.approx(marginal.mean.item(), abs=0.01)
    assert float(drawn.var()) == pytest.approx(marginal.variance.item(), rel=0.04)


def test_residual_functions_have_their_kernels_covariance():
    kernel, count = ResidualKernel(jnp.array([[0.5, 2.0]]), jnp.array([0.25])), 500
    points = np.array([[0.0, 0.0], [0.0, 0.0], [0.3, 0.0], [0.0, 1.2], [3.0, 0.0]])

    def values(key):
        draw_key, white_key = jax.random.split(key)
        x, white = points[:, None].repeat(count, 1), jax.random.normal(white_key, (5, count, 1))
        return jax.vmap(kernel.draw(draw_key, count))(jnp.array(x), white)[..., 0]

    drawn = np.hstack(np.asarray(jax.jit(jax.vmap(values))(jax.random.split(KEY, 60))))
    squared = np.sum(((points[:, None] - points) / [0.5, 2.0]) ** 2, axis=-1)
    expected = 0.75 * np.exp(-0.5 * squared) + 0.25 * np.eye(5)
    np.testing.assert_allclose(np.cov(drawn), expected, atol=0.03)


@pytest.mark.parametrize("count", [1, 7, 101])
def test_any_count_of_particles_takes_the_members_in_turn(ensemble, count):
    x = np.full((count, 1), 1.5)
    drawn = np.asarray(independent_draw(ensemble, x, np.zeros((count, 1))))[:, 0]
    means = np.ravel(ensemble.members.on_all(jnp.full((1, 1), 1.5))[0])
    member = np.abs(drawn[:, None] - means).argmin(axis=1)
    np.testing.assert_allclose(drawn, means[member], atol=1e-5)
    assert np.ptp(np.bincount(member, minlength=5)) <= 1


@pytest.mark.parametrize(("share", "pure"), [(0.0, True), (0.0, False), (0.3, False), (1.0, False)])
def test_the_fit_recovers_a_known_kernel(share, pure):
    rng, lengths = np.random.default_rng(0), np.array([0.4, 1.5])
    x = np.cumsum(0.4 * rng.normal(size=(128, 16, 2)), axis=1)
    squared = np.sum(((x[:, :, None] - x[:, None]) / lengths) ** 2, axis=-1)
    matrix = (1 - share) * np.exp(-0.5 * squared) + (share + 1e-4) * np.eye(16)
    residuals = np.linalg.cholesky(matrix) @ rng.normal(size=(128, 16, 1))
    kernel = fit_residual_kernel(x, residuals, pure)
    assert kernel.white_share.item() == pytest.approx(share, abs=0.05)
    if share < 1:
        np.testing.assert_allclose(kernel.lengths[0], lengths, rtol=0.15)


def test_members_with_kernels_of_their_own_draw_from_them(ensemble):
    """Only the first member's residual is a function, and so the same at a second visit."""
    kernels = ResidualKernel(jnp.full((5, 1, 1), 0.5), jnp.array([[0.0], [1], [1], [1], [1]]))
    stacked, x = replace(ensemble, kernel=kernels), np.ones((50, 1))
    first, second = (smooth_draw(stacked, x, np.full((50, 1), white)) for white in (0.0, 1.0))
    assert np.sum(first == second) == 10


def test_each_output_gets_its_own_calibrating_factor():
    residuals = np.random.default_rng(0).normal(size=(4000, 2)) * [0.3, 5.0]
    np.testing.assert_allclose(calibrating_factor(residuals), [0.3, 5.0], rtol=0.06)


def test_point_networks_have_no_noise_and_differ_most_away_from_the_data():
    points = fit_points(noisy_sine(), ModelOptions(), np.random.default_rng(0))
    marginal = points.predict(jnp.array([[-0.7], [6.0]]))
    assert marginal.mean[0, 0] == pytest.approx(np.sin(-1.4), abs=0.08)
    assert (marginal.aleatoric == 0).all()
    assert marginal.epistemic[1, 0] > 10 * marginal.epistemic[0, 0]


@pytest.mark.usefixtures("float64")
def test_the_linear_model_is_least_squares_and_its_draws_match_its_marginal():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 3))
    y = x @ [[1.0], [0.0], [-2.0]] + 0.5 * rng.normal(size=(30, 1))
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    linear = fit_linear(Samples(x, y, np.zeros(30, int)), ModelOptions(), rng)
    np.testing.assert_allclose(linear.weights, np.linalg.lstsq(x, y)[0])
    far = jnp.full((20_000, 3), 5.0)
    drawn = linear.draw(KEY, len(far), "smooth")(far, jnp.zeros((len(far), 1)))
    assert float(drawn.var()) == pytest.approx(linear.predict(far[:1]).epistemic.item(), rel=0.04)


def test_folds_hold_out_whole_episodes_or_else_blocks():
    rng, many, few = np.random.default_rng(0), np.arange(1200) // 50, np.arange(1200) // 600
    by_episode = assign_folds(many, 3, rng)
    assert (np.ptp(by_episode.reshape(-1, 50), axis=1) == 0).all()
    by_block = assign_folds(few, 3, rng)
    assert np.bincount(by_episode).tolist() == np.bincount(by_block).tolist() == [400] * 3
    assert np.count_nonzero(np.diff(by_block)) < 15
    assert set(by_block[:600]) == set(by_block[600:]) == {0, 1, 2}
