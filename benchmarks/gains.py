"""How often the verdict's 90% interval holds the true gain, over random plants and logs.

A plant has one to three lags or a resonance, and may have a zero, a dead time and a slow load. Its
log is of steps, of quick switching, of one or two sines, of two steps, or of a PI loop.
"""

import argparse
import json
import tempfile
import warnings

import numpy as np
import pandas as pd
from scipy import signal

import rollcast

LOGS = ("steps", "switching", "sines", "two steps", "closed loop")


def plant_of(rng):
    """Returns the numerator and the denominator, of gain 1, and the slowest time constant."""
    slowest = np.exp(rng.uniform(np.log(3), np.log(25)))
    poles = np.exp(-1 / (slowest * np.r_[1, rng.uniform(0.1, 0.7, rng.integers(3))]))
    if rng.random() < 0.25:
        poles = np.exp((-1 + 1j * np.array([1, -1]) * rng.uniform(0.7, 2)) / slowest)
    bottom = np.poly(poles).real
    top = np.array([1.0])
    if len(poles) > 1 and rng.random() < 0.3:
        top = np.array([1, -np.exp(rng.choice([-1, 1]) / (slowest * rng.uniform(0.3, 0.8)))])
    delay = rng.choice([0, 0, rng.integers(1, 12)])
    return np.r_[np.zeros(1 + delay), top * bottom.sum() / top.sum()], bottom, slowest + delay


def levels(rng, rows, hold):
    holds = rng.integers(max(hold // 2, 1), 2 * hold + 1, rows)
    return np.repeat(rng.uniform(-1, 1, rows), holds)[:rows]


def log_of(kind, rng):
    """Returns a log, and the true gain."""
    (top, bottom, lag), rows = plant_of(rng), int(rng.choice([300, 600, 1200]))
    gain, total = rng.choice([-1, 1]) * np.exp(rng.normal()), rows + 200
    upsets = rng.uniform(0.005, 0.08) * rng.normal(size=total)
    if rng.random() < 0.4:
        upsets += signal.lfilter([0.01], [1, -0.98], rng.normal(size=total))
    if kind == "closed loop":
        pi = rng.uniform(0.15, 0.35) * np.array([1 + 1 / lag, -1])
        loop = np.polynomial.polynomial.polyadd(np.convolve(bottom, [1, -1]), np.convolve(top, pi))
        if np.abs(np.roots(loop)).max() > 0.995:
            return log_of(kind, rng)
        u = signal.lfilter(np.convolve(bottom, pi), loop, levels(rng, total, int(5 * lag)) - upsets)
    elif kind == "sines":
        periods = lag * rng.uniform(1.5, 8, rng.integers(1, 3))
        u = np.sin(2 * np.pi * np.arange(total)[:, None] / periods).sum(axis=1)
    elif kind == "two steps":
        u = np.searchsorted(200 + np.sort(rng.uniform(0.1, 0.9, 2)) * rows, np.arange(total)) % 2
    elif kind == "switching":
        u = np.sign(levels(rng, total, 2))
    else:
        u = levels(rng, total, int(2 * lag))
    y = gain * (signal.lfilter(top, bottom, u) + upsets)
    return pd.DataFrame({"y": 20 + y, "u": 5.0 + u})[200:], gain


def tried(seed):
    kind = LOGS[seed % len(LOGS)]
    log, gain = log_of(kind, np.random.default_rng(seed))
    with tempfile.TemporaryDirectory() as folder:
        verdict = rollcast.fit(log, folder, state="y", action="u").verdict
    found = verdict.effects[0].gain if verdict.effects else None
    if found is None:
        return {"seed": seed, "log": kind, "holds": None}
    ends = sorted([round(found.low / gain, 3), round(found.high / gain, 3)])
    holds = bool(found.low <= gain <= found.high)
    return {"seed": seed, "log": kind, "holds": holds, "interval_over_truth": ends}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    rows = []
    for seed in range(options.first, options.first + options.count):
        rows.append(tried(seed))
        print(json.dumps(rows[-1]), flush=True)
    given = pd.DataFrame(rows).dropna().astype({"holds": bool})
    print(f"{len(given)} of {len(rows)} give a gain, and {given.holds.mean():.0%} of those hold it")
    print(given.groupby("log").holds.mean().round(2).to_string())
