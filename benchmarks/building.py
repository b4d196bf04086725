"""A day's response to heat, as fitted to a thermostat's logs of the simulated building."""

import importlib.util
import tempfile
from pathlib import Path

import control
import numpy as np
from real_logs import FOLDER

import rollcast

if __name__ == "__main__":
    if not (file := FOLDER.with_name("plants") / "building.py").exists():
        raise SystemExit(f"there is no {file}")
    spec = importlib.util.spec_from_file_location("plant", file)
    spec.loader.exec_module(plant := importlib.util.module_from_spec(spec))
    powers = (np.linalg.matrix_power(plant.A, step) for step in range(plant.DAY))
    print(f"true: {(sum(powers) @ plant.B_HEAT)[0]:.3f} K/kW")
    for seed in range(100, 103):
        with tempfile.TemporaryDirectory() as folder:
            plant.write_log(log := Path(folder, "log.csv"), seed=seed)
            columns = {"time": "time", "state": "T", "action": "heat", "disturbance": "Tout,solar"}
            system = rollcast.fit(log, Path(folder, "run"), seed=seed, **columns).linearize()
        response = control.step_response(
            system, plant.DT * np.arange(plant.DAY + 1), input_indices=[0]
        )
        print(f"seed {seed}: {np.ravel(response.outputs)[-1]:.3f} K/kW")
