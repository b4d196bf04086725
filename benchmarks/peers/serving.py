"""A peer's side of ../speed.py: its device, and the loop that times it."""

import os
import sys
import time

import torch

DEVICE = torch.device("cuda" if os.environ.get("BENCH_DEVICE") == "gpu" else "cpu")


def serve(work):
    """Print the seconds of `work` for each line on stdin. It returns whether all was finite."""
    for _ in sys.stdin:
        began = time.perf_counter()
        assert work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        print(time.perf_counter() - began, flush=True)
