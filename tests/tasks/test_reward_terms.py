import numpy as np
import pytest

from rollcast.core.scaling import Frame
from rollcast.tasks.reward_terms import Steps, fit_terms

FRAME = Frame((300.0, 0.0, 310.0, 5.0), (20.0, 1.0, 3.0, 2.0))


def steps_of(reward, targets, seed=0):
    """The states are a temperature, something else, its target and another signal."""
    rng = np.random.default_rng(seed)
    after = FRAME.physical(rng.normal(size=(300, 4)))
    after[:, 2] = np.resize(targets, 300)
    actions, before = rng.uniform(-1, 1, (300, 2)), rng.normal(size=(300, 4))
    return Steps(before, actions, FRAME.scaled(after), reward(after.T, actions))


@pytest.mark.parametrize(
    "cost",
    [np.abs, np.square, lambda error: np.log1p(np.abs(error) / 0.05)],
    ids=["abs", "square", "log"],
)
def test_one_target_shows_the_reward_for_any_other(cost):
    def reward(state, actions):
        return -cost(state[0] - state[2]) - 0.1 * cost(20.0) * np.sum(actions**2, axis=1)

    terms = fit_terms(steps_of(reward, [305.0]), FRAME, [2, 3], [])
    assert terms.errors.pairs == ((0, 2),)
    unseen = steps_of(reward, [290.0, 320.0], seed=1)
    assert np.std(terms(*unseen[:3]) - unseen.rewards) < 0.05 * unseen.rewards.std()


def test_a_speed_less_an_effort_holds_far_outside_the_data():
    def reward(state, actions):
        return state[1] - 0.5 * np.sum(actions**2, axis=1)

    steps = steps_of(reward, [305.0])
    terms = fit_terms(steps, FRAME, [2, 3], [])
    assert terms.errors is None
    faster = terms(steps.states, steps.actions, steps.after + np.array([0, 50, 0, 0]))
    assert faster == pytest.approx(steps.rewards + 50, abs=0.01)


def test_a_pair_that_fits_a_small_part_of_the_reward_roughly_is_not_believed():
    def reward(state, actions):
        return -np.hypot(state[0] - 305, 4 * state[1]) / 100 - 3 * np.sum(actions**2, axis=1)

    assert fit_terms(steps_of(reward, [305.0]), FRAME, [2, 3], []).errors is None


def test_no_term_pays_for_winding_up_an_angle():
    steps = steps_of(lambda state, actions: np.sin(state[1]), [305.0])
    terms = fit_terms(steps, FRAME, [2, 3], [1])
    wound = steps.after + np.array([0, 2 * np.pi, 0, 0])
    assert terms(steps.states, steps.actions, wound) == pytest.approx(terms(*steps[:3]))
