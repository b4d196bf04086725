import logging

import jax
import numpy as np
import pytest

from rollcast.core import loops


def decayed(rows):
    return jax.lax.scan(lambda x, row: (0.5 * x + row.sum(axis=0),) * 2, rows[0, 0], rows)[1]


@pytest.mark.parametrize("is_known", [True, False])
def test_a_whole_loop_gives_what_a_plain_one_does_even_if_xla_refuses(
    is_known, monkeypatch, caplog
):
    if not is_known:
        monkeypatch.setattr(loops, "NO_LIBRARY", {"xla_cpu_renamed_switch": ""})
    rows = np.random.default_rng(0).normal(size=(20, 3, 40)).astype(np.float32)
    with caplog.at_level(logging.INFO, "rollcast"), jax.default_device(jax.devices("cpu")[0]):
        found = loops.WholeLoop(decayed)(rows)
    np.testing.assert_allclose(found, decayed(rows), atol=1e-5)
    assert ("slower" in caplog.text) != is_known
