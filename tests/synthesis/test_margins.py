"""Margins and stability from frequency responses, beside values that are worked out by hand."""

import numpy as np
import pytest

from rollcast.synthesis.margins import is_as_stable, margins_of

FREQUENCIES = np.geomspace(0.005, np.pi, 400)
Z = np.exp(1j * FREQUENCIES)


def sensitivity(loop):
    return 1 / (1 + loop[:, None, None])


@pytest.mark.parametrize("delay", [0, 3, 12])
def test_an_integrator_with_a_delay(delay):
    gain = 0.4 / (delay + 1)
    found = margins_of(sensitivity(gain * Z**-delay / (Z - 1)), FREQUENCIES)
    # Its magnitude is gain / (2 sin(ω / 2)), and its phase −90° − (delay + ½) ω.
    critical, crossover = np.pi / (2 * delay + 1), 2 * np.arcsin(gain / 2)
    phase = np.pi / 2 - (delay + 0.5) * crossover
    assert found.gain_up == pytest.approx(2 * np.sin(critical / 2) / gain, rel=2e-3)
    assert found.gain_down == 0
    assert found.phase == pytest.approx(np.degrees(phase), abs=0.1)
    assert found.delay == pytest.approx(phase / crossover, rel=2e-3)


def test_an_unstable_plant_has_a_margin_downwards():
    loop = (0.6 + 0.05 / (Z - 1)) / (Z - 1.2)
    found = margins_of(sensitivity(loop), FREQUENCIES)

    def radius(factor):
        return max(abs(np.roots(np.polyadd(np.poly([1, 1.2]), factor * np.array([0.6, -0.55])))))

    assert 0 < found.gain_down[0] < 1 < found.gain_up[0]
    assert [radius(found.gain_down[0]), radius(found.gain_up[0])] == pytest.approx([1, 1], abs=1e-3)


def test_each_action_is_broken_with_the_other_loop_closed():
    gains = np.array([[0.3, 0.2], [-0.25, 0.1]])
    S = np.linalg.inv(np.eye(2) + gains / (Z * (Z - 1))[:, None, None])
    for action, factor in enumerate(margins_of(S, FREQUENCIES).gain_up):
        wrong = gains * np.where(np.arange(2) == action, factor, 1)
        A = np.block([[np.eye(2), -wrong], [np.eye(2), np.zeros((2, 2))]])
        assert max(abs(np.linalg.eigvals(A))) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("factor", "delay"), [(1, 0), (3.9, 0), (4.1, 0), (1, 6), (1, 12), (0.1, 30)]
)
def test_stability_agrees_with_the_poles(factor, delay):
    nominal, loop = 0.154 * Z**-2 / (Z - 1), 0.154 * factor * Z ** -(2 + delay) / (Z - 1)
    poles = np.roots([1, -1, *[0] * (1 + delay), 0.154 * factor])
    assert is_as_stable(sensitivity(loop), sensitivity(nominal)) == (abs(poles).max() < 1)
