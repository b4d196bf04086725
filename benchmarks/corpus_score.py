"""The corpus's score, for rollcast and for other libraries alike."""

import numpy as np


def signals(table):
    return table.filter(regex="^y").to_numpy(float), table.filter(regex="^u").to_numpy(float)


def scored(forecast, train, test):
    """`forecast` is given a past's readings, and the inputs of the past and of the steps ahead."""
    y, u = signals(test)
    past = 50 if len(y) >= 300 else 15
    steps = min(100, (len(y) - past) // 3)
    count = min(20, 2 * (len(y) - past) // steps)
    errors, covered = [], []
    for row in np.linspace(past, len(y) - steps, count).astype(int):
        paths = forecast(y[row - past : row], u[row - past : row + steps])[:, :steps]
        truth, (low, high) = y[row : row + steps], np.quantile(paths, [0.05, 0.95], axis=0)
        errors.append(paths.mean(axis=0) - truth)
        covered.append((low <= truth) & (truth <= high))
    rmse = np.sqrt(np.mean(np.square(errors), axis=(0, 1)))
    return float(np.mean(rmse / signals(train)[0].std(axis=0))), float(np.mean(covered))
