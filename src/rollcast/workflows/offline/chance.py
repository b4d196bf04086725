"""The random numbers of a batch of episodes, each from a generator of its own."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

AHEAD = 64  # steps drawn at once: a call to every generator at every step would outlast the step

Generators = Sequence[np.random.Generator]


class Chance:
    """What an episode draws does not depend on the others, nor on how many there are."""

    def __init__(self, count: int, n_state: int, n_ranged: int) -> None:
        self._n_ranged = n_ranged
        self._white = np.zeros((count, AHEAD, n_state), np.float32)
        self._luck = np.zeros((count, AHEAD), np.float32)
        self._used = np.zeros(count, int)

    def begin(
        self, which: Bool[np.ndarray, " episode"], rngs: Generators
    ) -> tuple[Int[np.ndarray, " episode"], Float[np.ndarray, "episode draw"]]:
        """For `which` episodes, a system's seed, and uniform draws for a start and set points."""
        seeds = np.zeros(len(which), np.int32)
        uniform = np.zeros((len(which), 1 + self._n_ranged), np.float32)
        for index in np.flatnonzero(which).tolist():
            seeds[index] = rngs[index].integers(2**31)
            rngs[index].random(dtype=np.float32, out=uniform[index])
        self._used[which] = AHEAD
        return seeds, uniform

    def step(
        self, which: Bool[np.ndarray, " episode"], rngs: Generators
    ) -> tuple[Float[np.ndarray, "episode state"], Float[np.ndarray, " episode"]]:
        """White noise and a uniform draw. The rows of episodes other than `which` mean nothing."""
        for index in np.flatnonzero(which & (self._used == AHEAD)).tolist():
            rngs[index].standard_normal(dtype=np.float32, out=self._white[index])
            rngs[index].random(dtype=np.float32, out=self._luck[index])
            self._used[index] = 0
        self._used += which
        latest = np.arange(len(which)), self._used - 1
        return self._white[latest], self._luck[latest]
