"""Each piece of work beside its peer, alternating. Writes {name: peer's time / ours}."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
import warnings
from contextlib import closing
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import real_logs

import rollcast
from rollcast.control.policies import new_policy
from rollcast.core.protocols import past_of
from rollcast.core.trees import cast
from rollcast.data.logs.reading import read_logs
from rollcast.data.logs.spec import LogSpec
from rollcast.data.windows import cut_windows
from rollcast.models.dynamics import fit_dynamics
from rollcast.models.features import regression_pairs
from rollcast.models.options import ModelOptions
from rollcast.models.registry import FITTERS
from rollcast.propagation.sampling import Sampling
from rollcast.propagation.scenario import Scenario, Smoothing
from rollcast.tasks.classic import PENDULUM
from rollcast.tasks.environment import Environment, problem_of
from rollcast.workflows.trials import Recording

HERE = Path(__file__).parent
PARTICLES, HORIZON, UNITS = 100, 50, 35


def side_by_side(ours, peer_command, repeats):
    """Median seconds of each, after one call of each to warm up."""
    times = []
    with subprocess.Popen(
        peer_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        for _ in range(repeats + 1):
            print(file=peer.stdin, flush=True)
            theirs = float(peer.stdout.readline())
            time.sleep(0.2)  # the other's idle threads spin for a while
            began = time.perf_counter()
            ours()
            times.append((time.perf_counter() - began, theirs))
            time.sleep(0.2)
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def gp_gradient(python, scratch):
    """One policy gradient: a GP on 200 pendulum transitions, 100 particles, 50 steps."""
    problem, rng = problem_of(PENDULUM), np.random.default_rng(0)
    with closing(Environment(PENDULUM)) as environment:
        episodes = [
            Recording().run(environment, problem.objective, lambda _: rng.uniform(-2, 2, 1), 50, n)
            for n in range(4)
        ]
        starts = np.array([environment.reset(seed) for seed in range(PARTICLES)])
    transitions = cut_windows(episodes, 1)
    x, y = regression_pairs(problem.layout, transitions)
    reward = problem.objective.reward
    shared = {"starts": starts, "target": reward.target, "weights": reward.weights}
    np.savez(scratch / "gp.npz", x=x, y=y, horizon=HORIZON, units=UNITS, **shared)

    options = ModelOptions(max_points=len(x))
    model = fit_dynamics(problem.layout, transitions, FITTERS["gp"], options, rng)
    model, starts, bounds, exact = cast((model, starts, problem.bounds, np.r_[1.0, 0]), np.float32)
    scenario = Scenario(model, problem.objective, past_of(starts, 1), bounds, HORIZON)
    policy = new_policy("rbf", UNITS, False, problem, transitions.states[:, 0], rng)
    ascent = eqx.filter_jit(Sampling("independent", PARTICLES).ascent)
    arguments = scenario, policy, jax.random.key(0), Smoothing(*exact)
    peer = [python, HERE / "peers/gp_gradient.py", scratch / "gp.npz"]
    return side_by_side(lambda: jax.block_until_ready(ascent(*arguments)), peer, 15)


def ensemble_fit(logs, python, scratch):
    """All of `fit`, validation and report included, against the peer's training alone."""
    data = read_logs(logs.train, LogSpec(**logs.reading))
    x, y = regression_pairs(data.layout, cut_windows(data.episodes, data.layout.history + 1))
    np.savez(scratch / "fit.npz", x=x, y=y)
    peer = [python, HERE / "peers/ensemble_fit.py", scratch / "fit.npz"]
    return side_by_side(
        lambda: rollcast.fit(logs.train, tempfile.mkdtemp(dir=scratch), **logs.reading), peer, 5
    )


ROWS = {"gp-gradient": gp_gradient}
if real_logs.PRESENT:
    ROWS |= {f"fit-{name}": partial(ensemble_fit, logs) for name, logs in real_logs.SETS.items()}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    options = parser.parse_args()
    warnings.simplefilter("ignore", rollcast.RollcastWarning)
    if not real_logs.PRESENT:
        print(f"skipping the fit rows: {real_logs.ABSENT}")
    path = HERE / "results.json"
    ratios = json.loads(path.read_text()) if path.exists() else {}
    for name in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs = ROWS[name](options.peers, Path(scratch))
        ratios[name] = round(theirs / ours, 2)
        print(f"{name}: ours {ours:.3f} s, peer {theirs:.3f} s, ratio {ratios[name]}", flush=True)
    path.write_text(json.dumps(ratios, indent=2) + "\n")
