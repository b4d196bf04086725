"""The room of `plants.py`, with tasks for it, and the room itself to try a policy in."""

import numpy as np
import plants

import rollcast

ROWS = np.arange(600)
DAY = {"price": 1.0 + 4 * (ROWS % 24 >= 16), "low": 14.0 + 4 * (ROWS % 24 >= 12)}
HOLD = {"horizon": 40, "target": {"y": (12, 22)}, "actions": {"u": (0.1, 100.1)}}
SAVE = {"horizon": 24, "preview": 12, "cost": "0.001 * price * u", "actions": {"u": (0.1, 100.1)}}
SAVE |= {"bands": {"y": ("low", "low + 10")}, "band_costs": {"y": 1.0}, "rate_limits": {"u": 30}}


def fit_room(folder):
    log = plants.room().assign(time=60.0 * ROWS, **DAY)
    options = {"disturbance": "d", "time": "time", "model": "linear", "history": 1}
    rollcast.fit(log, folder, **plants.COLUMNS, **options, validation=False)
    return folder


def in_the_room(policy, steps=96, gain=0.25, load=0.0, read=lambda step, y: y, applied=None):
    """Readings, actions and flags. The set point steps from 15 to 19 after 24 steps."""
    rng, y, rows, live = np.random.default_rng(0), 15.0, [], getattr(policy, "live", policy)
    signals = DAY | {"d": 5 + 3 * np.sin(ROWS / 30)}
    policy.reset()
    for step in range(steps):
        (u,) = policy.act(
            [read(step, y + 0.03 * rng.normal())],
            target=15.0 + 4 * (step >= 24) if live.target_names else None,
            applied=applied(step) if applied else None,
            signals={name: signals[name][step:] for name in live.signal_names},
        )
        rows.append((y, u, policy.flags))
        y = 0.8 * y + 0.2 * (signals["d"][step] + gain * u + load)
    return np.transpose(rows)
