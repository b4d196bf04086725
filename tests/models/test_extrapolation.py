import numpy as np
import pytest

import rollcast
from rollcast.models.extrapolation import beyond, edges_of, fit_extrapolation, outermost


@pytest.mark.usefixtures("float64")
def test_each_input_is_blamed_for_the_errors_beyond_its_own_edges():
    rng = np.random.default_rng(0)
    held = outermost(x := rng.normal(size=(6000, 3)))
    out = beyond(edges_of(x[~held]), x[held])
    errors = 0.01 * rng.normal(size=(len(out), 2))
    errors[:, 1] += 0.5 * out[:, 2] * rng.normal(size=len(out))
    found = fit_extrapolation(x, held, errors, np.full(errors.shape, 1e-4), np.zeros(2))
    deviation = np.array(found.deviation)
    assert deviation[2, 1] == pytest.approx(0.5, rel=0.2)
    deviation[2, 1] = 0
    assert deviation.max() < 0.02


def runs(seed, size, curve):
    rng, episodes = np.random.default_rng(seed), []
    for _ in range(12):
        actions, states = size * rng.normal(size=(30, 1)), [rng.normal(size=1)]
        for u in actions:
            states.append(0.5 * states[-1] + u + curve * u * abs(u) + 0.05 * rng.normal())
        episodes.append((np.array(states), actions))
    return episodes


@pytest.mark.parametrize(
    "model",
    ["linear", *(pytest.param(one, marks=pytest.mark.slow) for one in ("gp", "dgcn", "ensemble"))],
)
@pytest.mark.filterwarnings("ignore::rollcast.RollcastWarning")
def test_far_from_the_logs_a_curved_plant_is_held_and_a_straight_one_stays_sharp(tmp_path, model):
    def forecast(curve):
        fitted = rollcast.fit(runs(0, 1, curve), tmp_path / str(curve), model=model)
        return fitted.forecast([[0.0]], [[5.0]], samples=400)[:, 0, 0]

    low, high = np.quantile(forecast(0.2), [0.05, 0.95])
    assert low < 5 + 0.2 * 5**2 < high
    assert forecast(0.0).std() < 0.3
