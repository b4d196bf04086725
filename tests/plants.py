"""Small plants with known answers, as data frames of `y` and `u`."""

import numpy as np
import pandas as pd
from scipy import signal

COLUMNS = {"state": "y", "action": "u"}


def levels(rng, rows, low=0.0, high=1.0, hold=(5, 30)):
    return np.repeat(rng.uniform(low, high, rows), rng.integers(*hold, rows))[:rows]


def lagging(u, poles, gain=1.0, delay=0):
    """From rest at the first input."""
    top, bottom = [0] * (1 + delay) + [gain * np.prod(1 - np.array(poles))], np.poly(poles)
    return gain * u[0] + signal.lfilter(top, bottom, u - u[0])


def heater(seed=0, rows=600, noise=0.03, poles=(0.9,), delay=0):
    """y settles at 20 + 0.3 u."""
    rng = np.random.default_rng(seed)
    u = levels(rng, rows, 0, 100).round()
    y = 20 + lagging(u, poles, 0.3, delay) + noise * rng.normal(size=rows)
    return pd.DataFrame({"y": y, "u": u})


def room(seed=0, rows=600):
    """y settles at d + 0.25 u."""
    rng = np.random.default_rng(seed)
    u, d = (
        levels(rng, rows, 0, 100),
        5 + 4 * np.sin(np.arange(rows) / 11) + levels(rng, rows, -3, 3),
    )
    y = lagging(d + 0.25 * u, [0.8]) + 0.03 * rng.normal(size=rows)
    return pd.DataFrame({"y": y, "u": u, "d": d})


def regulated(seed=0, rows=1500, pole=0.9, steps=0.0, load=1.0, feedback=1.0):
    """A PI loop against a slow load, with a set point within ±`steps`. A step adds u / 10."""
    rng, level, total, pushed, table = np.random.default_rng(seed), 0.0, 0.0, 0.0, []
    for wanted in levels(rng, rows, -steps, steps, (60, 120)):
        seen = level + 0.02 * rng.normal()
        total += 0.1 * (wanted - seen)
        table.append((seen, u := total + feedback * (wanted - seen)))
        pushed = 0.99 * pushed + load * rng.normal()
        level = pole * level + 0.1 * (u + pushed)
    return pd.DataFrame(table, columns=["y", "u"])


def spring(seed=0, rows=500):
    """It hardens, and only its position is read."""
    rng, x, speed, y = np.random.default_rng(seed), 0.0, 0.0, []
    for push in (u := levels(rng, rows, -3, 3, (2, 8))):
        y.append(x + 0.01 * rng.normal())
        for _ in range(10):
            speed += 0.04 * (push - x - 0.5 * x**3 - 0.6 * speed)
            x += 0.04 * speed
    return pd.DataFrame({"y": y, "u": u})


def valve(seed=0):
    """An equal-percentage valve before a lag. Also returns the output without its noise."""
    rng = np.random.default_rng(seed)
    u, y = np.repeat(rng.uniform(-1, 1, 20), 20), [0.0]
    for flow in np.expm1(u[:-1]):
        y.append(0.93 * y[-1] + 0.07 * flow)
    return pd.DataFrame({"u": u, "y": y + 0.03 * rng.normal(size=400)}), np.array(y)


def sticking(seed=0, rows=900):
    """The valve stays until its command is 5 away, and then jumps to it."""
    rng = np.random.default_rng(seed)
    u, stems = levels(rng, rows, 30, 70, (40, 80)) + levels(rng, rows, -4, 4, (10, 20)), [50.0]
    for command in u:
        stems.append(command if abs(command - stems[-1]) > 5 else stems[-1])
    y = lagging(np.array(stems[1:]), [0.8]) + 0.1 * rng.normal(size=rows)
    return pd.DataFrame({"y": y, "u": u})


def cell(seed=0, rows=600):
    """y falls by 0.03 u within the row, and then slowly by 0.02 u more."""
    rng = np.random.default_rng(seed)
    u = levels(rng, rows, -5, 5)
    y = 3.7 - 0.03 * u - lagging(u, [0.9], 0.02) + 0.001 * rng.normal(size=rows)
    return pd.DataFrame({"y": y, "u": u})
