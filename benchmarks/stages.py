"""The seconds that `fit` and `train` take, kept beside their runs for when those are reused."""

import json
import time
from contextlib import contextmanager


@contextmanager
def timed(seconds, stage, out):
    """Put the CPU and wall seconds of making the run `out` in `seconds[stage]`, even if refused."""
    note = out.with_name(f"{out.name}-seconds.json")
    if not out.exists():
        note.unlink(missing_ok=True)
    cpu, wall = time.process_time(), time.perf_counter()
    try:
        yield
    finally:
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
        seconds[stage] = {"cpu": round(cpu, 1), "wall": round(wall, 1)}
    if note.exists():
        seconds[stage] = json.loads(note.read_text()) | {"reused": True}
    else:
        note.write_text(json.dumps(seconds[stage]))
