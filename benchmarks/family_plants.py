"""The random plants of family.py, and their logs. Valves and readings are in %, and rest at 50."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from family_rivals import hysteresis, simc
from scipy import signal

ROWS, SET_POINTS = 1500, (40.0, 60.0)
# In each thirty of a hundred, the first 18 numbers take the usual kinds in turn.
USUAL = ("integrating", "oscillatory", "inverse response", "long delay", "curved valve", "2 x 2")
HARD = (  # the kind, and what is wrong with its log
    ("curved output", None),
    ("conical tank", None),
    ("resonant", None),
    ("two masses", None),
    ("unstable", None),
    ("3 x 3", None),
    ("on/off", None),
    ("sticking valve", None),
    ("3 x 3", "150 rows"),
    ("unstable", "little excitation"),
    ("resonant", "heavy noise"),
    ("oscillatory", "fixed set point"),
)


@dataclass
class Channel:
    """From one valve to one reading, in steps; with the half rule's slope, lag and delay."""

    top: list
    bottom: list
    delay: int
    slope: float
    lag: float
    apparent: float


def lagging(gain, slow, fast, delay, zero=0.0):
    lag = slow + fast / 2
    bottom, apparent = np.polymul([slow, 1], [fast, 1]), delay + fast / 2 + zero + 0.5
    return Channel([-gain * zero, gain], bottom, delay, gain / lag, lag, apparent)


def second_order(frequency, damping):
    return [frequency**-2, 2 * damping / frequency, 1]


class Plant:
    """Any whole number from 0 gives a plant, and always the same one."""

    curve = 0.0  # of an equal-percentage valve
    stiction = 0.0  # the valve stays until the demand is this far away, and then jumps to it
    width = None  # of the steep part of a titration curve on the output
    depth = None  # of a conical tank, from its tip to a level of 50
    mode = None  # a lightly damped mode's polynomial in s
    min_hold = None  # of a valve that is either shut or open
    ripple = 0.0  # the error that such a valve, or one that sticks, cannot avoid
    dither = 0.0  # the log has this added to the valve, and no steps of the set point
    span = 18.0  # the log's steps stay this near to 50

    def __init__(self, number):
        rng, place = np.random.default_rng(number), number % 100 % 30 - 18
        self.kind, self.flaw = HARD[place] if place >= 0 else (USUAL[number % len(USUAL)], None)
        gain, slow = rng.choice([-1, 1]) * rng.uniform(1, 2.5), rng.uniform(12, 40)
        fast, delay = slow * rng.uniform(0.05, 0.3), int(rng.integers(1, 9))
        self.noise = rng.uniform(0.1, 0.8)
        self.closed_loop = self.kind == "integrating" or rng.random() < 0.4
        draw = self._usual if self.kind in USUAL else self._hard
        self.paths = draw(rng, gain, slow, fast, delay)
        self.size = len(self.paths)
        self.part = int(max(150, 20 * max(row[i].apparent for i, row in enumerate(self.paths))))
        self.states, self.actions = ([f"{role}{i}" for i in range(self.size)] for role in "yu")
        if self.flaw == "little excitation":
            self.dither = 2 * self.noise
        elif self.flaw == "heavy noise":
            self.noise = rng.uniform(3, 5)
        elif self.flaw == "fixed set point":
            self.span, self.closed_loop = 0.0, True

    def _usual(self, rng, gain, slow, fast, delay):
        path = lagging(gain, slow, fast, delay)
        if self.kind == "integrating":
            rate = gain / (3 * slow)
            path = Channel([rate], [fast, 1, 0], delay, rate, np.inf, delay + fast + 0.5)
        elif self.kind == "oscillatory":
            period, damping = slow / 3, rng.uniform(0.3, 0.7)
            path = lagging(gain, period, period, delay)
            path.bottom = [period**2, 2 * damping * period, 1]
        elif self.kind == "inverse response":
            path = lagging(gain, slow, 1.5 * fast, delay // 2, slow * rng.uniform(0.2, 0.6))
        elif self.kind == "long delay":
            path = lagging(gain, slow / 3, fast / 3, int(rng.integers(20, 45)))
        elif self.kind == "curved valve":
            self.curve = rng.uniform(0.02, 0.04)
        elif self.kind == "2 x 2":
            shares = rng.choice([-1, 1], 2) * rng.uniform(0.2, 0.6, 2)
            others = [
                lagging(gain * share, slow * rng.uniform(0.7, 1.5), fast, delay + rng.integers(4))
                for share in (*shares, rng.uniform(0.8, 1.2))
            ]
            return [[path, others[0]], others[1:]]
        return [[path]]

    def _hard(self, rng, gain, slow, fast, delay):
        ratio = rng.uniform(5, 10)  # of the largest gain to the smallest, over the set points
        frequency, damping = 2 * np.pi / rng.uniform(12, 30), rng.uniform(0.03, 0.1)
        short, path = 1 + delay // 3, lagging(gain, slow, fast, delay)
        if self.kind == "curved output":
            self.width, self.noise = 10 / np.arccosh(ratio), self.noise / 3
            gain = np.sign(gain) * self.straightened(60) / rng.uniform(10, 15)
            path, self.span = lagging(gain, slow, fast, delay), 12.0 if self.closed_loop else 18.0
        elif self.kind == "conical tank":
            self.depth = 10 * (ratio**0.5 + 1) / (ratio**0.5 - 1)
            # The path is the inflow's. The slope and the lag are the tank's, at a level of 50.
            path = Channel([gain], [1, 1], short, gain / slow, slow, short + 1.5)
            self.closed_loop, self.span, self.noise = True, 12.0, self.noise / 2
        elif self.kind == "resonant":
            self.mode, lag = second_order(frequency, damping), rng.uniform(1, 3) / frequency
            bottom = np.polymul([lag, 1], self.mode)
            path = Channel([gain], bottom, short, gain / lag, lag, short + 2 / frequency + 0.5)
        elif self.kind == "two masses":  # from the motor's torque to its speed
            self.mode, rate = second_order(frequency, damping), gain / slow
            top = rate * np.array(second_order(frequency / rng.uniform(1.4, 2), damping))
            path = Channel(top, [*self.mode, 0], short, rate, np.inf, short + 2 / frequency + 0.5)
            self.closed_loop = True
        elif self.kind == "unstable":
            growth = (short + 1.5) * rng.uniform(7, 14)  # the steps in which it grows e times
            bottom = np.polymul([growth, -1], [1, 1])
            path = Channel([gain], bottom, short, gain / growth, np.inf, short + 1.5)
            self.closed_loop, self.span, self.noise = True, 12.0, self.noise / 2
            self.dither = rng.uniform(5, 10) if delay > 4 else 0.0
        elif self.kind == "on/off":
            self.min_hold, self.closed_loop, self.span = int(rng.integers(3, 7)), True, 10.0
            path = lagging(np.sign(gain) * rng.uniform(0.4, 0.6), 4 * slow, fast / 2, short)
            self.ripple = self.noise + 75 * abs(path.slope) * (path.apparent + self.min_hold)
        elif self.kind == "sticking valve":
            self.stiction = rng.uniform(1, 2.5)
            self.ripple = abs(gain) * self.stiction / 2
        elif self.kind == "3 x 3":
            shares = np.zeros((3, 3))
            while np.linalg.norm(shares, -2) < 0.4:  # or some set points are out of reach
                shares = rng.choice([-1, 1], (3, 3)) * rng.uniform(0.2, 0.6, (3, 3))
                np.fill_diagonal(shares, 1)
            lags, delays = slow * rng.uniform(0.7, 1.5, (3, 3)), delay + rng.integers(0, 4, (3, 3))
            return [
                [lagging(gain * shares[i, j], lags[i, j], fast, delays[i, j]) for j in range(3)]
                for i in range(3)
            ]
        return [[path]]

    def straightened(self, values):
        """The inverse of the output's curve, or the volume in a conical tank."""
        if self.depth:
            return self.depth * self.height(values) ** 3 / 3
        return self.width * np.sinh((values - 50) / self.width) if self.width else values

    def height(self, values):
        """In the conical tank, as a share of that at rest."""
        return np.maximum(1 + (values - 50) / self.depth, 0.1)

    def run(self, act, set_points, loads, rng, gain=1.0):
        """`act(readings, set points, last valves)`. Rows of true values, readings and valves."""
        filters = {}
        for i, j in np.ndindex(self.size, self.size):
            path = self.paths[i][j]
            top, bottom, _ = signal.cont2discrete((np.trim_zeros(path.top, "f"), path.bottom), 1)
            top = np.r_[np.zeros(path.delay), top[0, 1:]]
            filters[i, j] = [top, bottom, np.zeros(max(len(top), len(bottom)) - 1)]
        values, rows = np.full(self.size, 50.0), []
        valves = stems = np.full(self.size, 0.0 if self.min_hold else 50.0)
        for wanted, load in zip(set_points, loads, strict=True):
            readings = values + self.noise * rng.normal(size=self.size)
            valves = np.clip(act(readings, wanted, valves), 0, 100)
            valves = 100.0 * (valves > 50) if self.min_hold else valves
            rows.append([values, readings, valves])
            stems = np.where(np.abs(valves - stems) < self.stiction, stems, valves)
            flows, linear = gain * (stems + load - 50), np.full(self.size, 50.0)
            flows = np.expm1(self.curve * flows) / self.curve if self.curve else flows
            for (i, j), path in filters.items():
                (change,), path[2] = signal.lfilter(path[0], path[1], [flows[j]], zi=path[2])
                linear[i] += change
            values = self._next_values(values, linear)
        return np.swapaxes(rows, 0, 1)

    def _next_values(self, values, linear):
        if self.width:
            return 50 + self.width * np.arcsinh((linear - 50) / self.width)
        if self.depth:  # h² dh/dt = 2 (inflow - √h) / lag, in four steps of the volume h³
            inflow, height = (
                np.maximum(1 + (linear - 50) / (2 * self.depth), 0),
                self.height(values),
            )
            for _ in range(4):
                volume = height**3 + 1.5 * (inflow - np.sqrt(height)) / self.paths[0][0].lag
                height = np.maximum(np.cbrt(volume), 0.1)
            return 50 + self.depth * (height - 1)
        return linear

    def classical(self, detuning=1.0):
        """A new controller that knows the true plant, for `run`."""
        return hysteresis(self) if self.min_hold else simc(self, detuning)

    def log(self, rng):
        holds = rng.integers(self.part // 8, self.part // 2, (ROWS, self.size))
        sides = 50 - self.span, 50 + self.span
        levels = [np.repeat([50, *rng.uniform(*sides, ROWS - 1)], hold)[:ROWS] for hold in holds.T]
        act = self.classical() if self.closed_loop else lambda readings, wanted, valves: wanted
        loads = np.zeros(ROWS)
        if self.dither:
            signs = np.repeat(rng.choice([-1, 1], ROWS), rng.integers(3, 16, ROWS))
            act = dithered(act, self.dither * signs)
        if self.flaw == "fixed set point":  # only a load that drifts moves the valve
            loads = signal.lfilter([0.5], [1, -0.99], rng.normal(size=ROWS))
        _, readings, valves = self.run(act, np.transpose(levels), loads, rng)
        log = pd.DataFrame(np.hstack([readings, valves]), columns=self.states + self.actions)
        return log.round(3)[: 150 if self.flaw == "150 rows" else ROWS]


def dithered(act, dither):
    """Hold a set point of 50. The controller moves on from the last valves, so add the changes."""
    changes = iter(np.diff(dither, prepend=0))
    return lambda readings, wanted, valves: act(readings, 50.0, valves) + next(changes)
