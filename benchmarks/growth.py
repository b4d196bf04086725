"""How one policy gradient's time and memory grow, with each size in turn at ten times speed.py's.

Memory is the compiled gradient's own: its arguments and its scratch space.
"""

import argparse
import statistics

import workloads
from measuring import seconds_of

SIZES = {
    "base": {},
    "points": {"points": 10 * workloads.POINTS},
    "particles": {"particles": 10 * workloads.PARTICLES},
    "horizon": {"horizon": 10 * workloads.HORIZON},
    "state": {"copies": 10},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["gp", "dgcn"])
    for model in parser.parse_args().models:
        for name, sizes in SIZES.items():
            for noise in ("independent", "smooth"):
                call = workloads.policy_gradient(model, noise, **sizes).call
                seconds = statistics.median([seconds_of(call) for _ in range(6)][1:])
                print(
                    f"{model}, {noise}, {name}: {1000 * seconds:.0f} ms, {call.megabytes():.0f} MB",
                    flush=True,
                )
