"""jax-sysid or SysIdentPy on one plant of the corpus: corpus.py TOOL ORDER TRAIN TEST

Both may use a row's own inputs. The seconds are those of the processor, for the fit alone.
"""

import importlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from identification import jax_sysid, sysidentpy

sys.path.append(str(Path(__file__).parents[1]))

from corpus_score import scored, signals

UNITS, DEGREE, MOST_LAGS = 8, 2, 10
FARTHEST = 6  # spreads; the committee's forecasts are held to the same


def of_each_output(u, y, order):
    """SysIdentPy fits one output, and has no lag 0, so the inputs are moved up a row."""

    def moved(u):
        return np.vstack([u[1:], u[-1:]])

    lags = min(order + 1, MOST_LAGS)
    terms = min(lags * (1 + u.shape[1]) + 4, 40)
    models = [sysidentpy(moved(u), own[:, None], lags, DEGREE, terms) for own in y.T]
    return lambda u, given: np.hstack(
        [model(moved(u), own[:, None]) for model, own in zip(models, given.T, strict=True)]
    )


if __name__ == "__main__":
    tool, order, *files = sys.argv[1:]
    train, test = map(pd.read_csv, files)
    y, u = signals(train)
    (y0, ys), (u0, us) = ((own.mean(axis=0), own.std(axis=0)) for own in (y, u))
    logged = (u - u0) / us, (y - y0) / ys
    importlib.import_module("jax_sysid.models" if tool == "jax-sysid" else tool)
    began = time.process_time()
    if tool == "jax-sysid":
        simulate = jax_sysid(*logged, int(order), UNITS, same_row=True)
    else:
        simulate = of_each_output(*logged, int(order))
    seconds = time.process_time() - began

    def forecast(past, inputs):
        path = np.nan_to_num(simulate((inputs - u0) / us, (past - y0) / ys), nan=FARTHEST)
        return y0 + ys * path.clip(-FARTHEST, FARTHEST)[None]

    print("\n" + json.dumps({"error": scored(forecast, train, test)[0], "seconds": seconds}))
