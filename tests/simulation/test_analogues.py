import jax.numpy as jnp
import numpy as np
import pytest

from rollcast.data.episode import Episode
from rollcast.simulation.analogues import analogues_of


@pytest.mark.usefixtures("unoptimised")
def test_a_schedule_goes_on_from_the_moment_most_alike_and_past_the_records_end():
    turn = 2 * np.pi * np.arange(21) / 8
    states = np.column_stack([turn, np.cos(turn), np.sin(turn), np.sin(turn + 0.1) > 0])
    analogues = analogues_of([Episode(states, np.zeros((20, 1)))], [1, 2, 3])
    state, played = jnp.asarray(states[3:4], jnp.float32), []
    rows = analogues.nearest(state)
    for _ in range(40):
        rows, state = analogues.played(rows, state, jnp.full_like(state, 7.0))
        played.append(state[0])
    expected = states[np.arange(4, 44) % 8]
    expected[:, 0] = 7
    assert np.array(played) == pytest.approx(expected, abs=1e-5)
