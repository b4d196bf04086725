"""The time of a call; the time and peak memory of a child process."""

import os
import subprocess
import time
from typing import NamedTuple


class Run(NamedTuple):
    stdout: str
    seconds: float
    megabytes: float


def seconds_of(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def run_measured(command):
    began = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    stdout = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return Run(stdout, time.perf_counter() - began, usage.ru_maxrss / 1024)  # Linux counts in kB
