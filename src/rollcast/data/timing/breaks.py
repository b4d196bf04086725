"""Where a log's rows stop following from one another."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from rollcast.data.logs.table import Table
from rollcast.data.timing.clock import MAX_GAP, Clock, read_clock


@dataclass(frozen=True, eq=False)
class Breaks:
    table: Table
    clock: Clock
    joined: Bool[np.ndarray, " steps"]  # this row and the next have one episode id
    observed: Bool[np.ndarray, " rows"]  # the state, time and id are all there
    acted: Bool[np.ndarray, " rows"]

    @property
    def in_time(self) -> Bool[np.ndarray, " steps"]:
        return self.joined & ~self.clock.gaps & ~self.clock.backwards

    @property
    def transitions(self) -> Bool[np.ndarray, " steps"]:
        return self.in_time & self.observed[:-1] & self.observed[1:] & self.acted[:-1]

    def stretches(self) -> tuple[Int[np.ndarray, " stretches"], Int[np.ndarray, " stretches"]]:
        """The first and last row of each unbroken run of transitions."""
        edges = np.diff(self.transitions.astype(np.int8), prepend=0, append=0)
        return np.flatnonzero(edges > 0), np.flatnonzero(edges < 0)

    def continuing(self, first: Int[np.ndarray, " stretches"]) -> Bool[np.ndarray, " stretches"]:
        """Whether each stretch is of the same run as the one before. A new id or clock is not."""
        run = np.cumsum(np.append(False, ~self.joined | self.clock.backwards))[first]
        same = np.diff(run, prepend=-1) == 0
        if (ids := self.table.episodes) is not None:
            same[1:] &= ids[first[1:]] == ids[first[:-1]]
        return same

    def faults(self) -> Int[np.ndarray, " faults"]:
        """The first row of each break that is not simply an episode's end."""
        faulty = ~self.observed
        faulty[:-1] |= ~self.acted[:-1] & self.in_time
        faulty[1:] &= ~faulty[:-1].copy()
        faulty[1:] |= self.clock.gaps | self.clock.backwards
        return np.flatnonzero(faulty)

    def explain(self, row: int) -> str:
        table, times = self.table, self.table.times
        if times is not None and row and (self.clock.gaps | self.clock.backwards)[row - 1]:
            step = times[row] - times[row - 1]
            if step < 0:
                return f"{table.place(row)}: time runs backwards by {-step:.6g}"
            return f"{table.place(row)}: a gap of {step:.6g}, over {MAX_GAP} sample times"
        names = table.layout.state_names + table.layout.action_names
        empty = np.isnan(table.signals[row])
        if empty.any():
            return f"{table.place(row)}: '{names[empty.argmax()]}' is empty"
        column = "time" if times is not None and np.isnan(times[row]) else "episode"
        return f"{table.place(row)}: the {column} is empty"


def find_breaks(table: Table, resample: float | None) -> Breaks:
    observed = ~np.isnan(table.states).any(axis=1)
    if table.episodes is not None:
        observed &= table.episodes != ""
    if table.times is not None:
        observed &= ~np.isnan(table.times)
    acted = ~np.isnan(table.actions).any(axis=1)
    return Breaks(table, read_clock(table, resample), table.same_episode(), observed, acted)
