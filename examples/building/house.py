"""A house with electric heating, simulated. docs/tutorials/building.md uses it.

python house.py log.csv weather.csv
"""

import sys

import numpy as np
import pandas as pd

STEP = 0.5  # hours
DAY = round(24 / STEP)


def weather(days, seed):
    """With the tariff, and the band that the occupants ask for."""
    rng, hours = np.random.default_rng(seed), STEP * np.arange(days * DAY)
    clock, fronts = hours % 24, np.interp(hours / 24, range(days + 1), rng.normal(3, 4, days + 1))
    sun = np.maximum(np.sin(np.pi * (clock - 6) / 12), 0) * rng.uniform(50, 500, days).repeat(DAY)
    return pd.DataFrame(
        {
            "time [h]": hours,
            "outdoors": fronts - 3 * np.cos(np.pi * (clock - 3) / 12),
            "sun": sun,
            "price": np.select([clock < 6, (clock >= 16) & (clock < 21)], [0.12, 0.45], 0.25),
            "lowest": np.where((clock >= 7) & (clock < 22), 20.0, 17.0),
        }
    ).round(2)


def run(controller, table, seed=0):
    """`controller(temperature, the table from now on)` gives the heating, in kW."""
    rng, air, walls, rows = np.random.default_rng(seed), 20.0, 19.0, []
    for row, now in enumerate(table.itertuples()):
        reading = air + 0.05 * rng.normal()
        heat = float(np.clip(controller(reading, table[row:]), 0, 9))
        rows.append((reading, heat))
        for _ in range(10):  # only the air is measured
            stored, lost = 1.5 * (air - walls), 0.1 * (air - now.outdoors)
            air += STEP / 10 * (heat + 0.004 * now.sun - stored - lost) / 2.5
            walls += STEP / 10 * (stored - 0.1 * (walls - now.outdoors)) / 14
    return table.assign(**dict(zip(["room", "heat"], np.transpose(rows).round(2), strict=True)))


def thermostat(room, ahead):
    """It starts two hours early, to be warm in time."""
    return 8 * (ahead.lowest[:5].max() + 0.9 - room)


def summary(log):
    cost, cold = STEP * (log.price * log.heat).sum(), STEP * (log.lowest - log.room).clip(0).sum()
    return f"cost {cost:.2f}, and {cold:.1f} K·h too cold"


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    kicks = iter(rng.uniform(-4, 4, 14 * DAY).repeat(rng.integers(1, 10, 14 * DAY)))
    log = run(lambda room, ahead: 3 + (21 - room) + next(kicks), weather(14, seed=0))
    log[["time [h]", "room", "heat", "outdoors", "sun"]].to_csv(sys.argv[1], index=False)
    weather(21, seed=1).to_csv(sys.argv[2], index=False)
