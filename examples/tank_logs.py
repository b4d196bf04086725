"""Write logs of a simulated tank to try `fit` on: python examples/tank_logs.py runs/logs

The tank drains as the square root of its level. Its pump lags, and its sensor is noisy.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd


def run(rng, rows=600):
    pump = rng.uniform(0, 100, rows // 20).repeat(20)
    level, flow, levels = 0.2, 0.0, []
    for setting in pump:
        levels.append(level + 0.001 * rng.normal())
        flow += 0.5 * (0.001 * setting - flow)
        level = max(level + flow - 0.08 * level**0.5, 0.0)
    return pd.DataFrame({"time": 2.0 * np.arange(rows), "level": levels, "pump": pump}).round(4)


folder, rng = Path(sys.argv[1]), np.random.default_rng(0)
folder.mkdir(parents=True, exist_ok=True)
for name in ("run1", "run2", "run3", "check"):
    run(rng).to_csv(folder / f"{name}.csv", index=False)

plan = run(rng, 40)
plan.loc[10:, "level"] = np.nan  # from here on, only the planned pump settings
plan.to_csv(folder / "plan.csv", index=False)
