"""A saved policy as a file that runs without rollcast."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError
from rollcast.runs.files import write_atomically
from rollcast.runs.outputs import EXPORTED_POLICY, destination
from rollcast.runs.store import RunStore

EXPORTABLE = ("rbf", "mlp", "recurrent")


class Port(BaseModel):
    size: int
    holds: str
    dtype: str = "float32"


class Exported(BaseModel):
    """What the caller of an exported policy must know. The file holds it too, as metadata."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    step_time: float | None  # between calls, if the logs had a time column


@on_device("cpu")
def export(folder: str | os.PathLike[str], out: str | os.PathLike[str]) -> Exported:
    """Write the run's policy to `out` as ONNX, with its scaling and bounds inside."""
    path, file = Path(folder), Path(out)
    run = RunStore.saved(path)
    manifest: Any = run.manifest
    policy, layout, frame = run.load("policy"), manifest.layout.without_disturbances, manifest.frame
    if manifest.settings["controller"] == "mpc":
        raise RollcastError(
            f"{path} holds MPC, which plans in the model and cannot be exported. Run it with "
            "rollcast.load_policy, or train a recurrent, rbf or mlp controller"
        )
    if manifest.settings["controller"] not in EXPORTABLE:
        raise RollcastError(f"only the controllers {', '.join(EXPORTABLE)} can be exported")
    if file.suffix.lower() != ".onnx":
        raise RollcastError(f"the file's name must end in .onnx, and {file} does not")
    file = destination(file, EXPORTED_POLICY)
    try:
        from rollcast.export.onnx_graph import Graph
        from rollcast.export.onnx_policy import memory_sizes, policy_step
    except ImportError as error:
        raise RollcastError(f"export needs `pip install onnx onnxruntime` ({error})") from None

    dtype, names = "float64" if frame.needs_float64 else "float32", ", ".join(layout.state_names)
    inputs = {"observation": Port(size=layout.n_state, holds=names, dtype=dtype)}
    ranges = zip(layout.action_names, *manifest.bounds, strict=True)
    outputs = {"action": Port(size=layout.n_action, holds=", ".join(_ranged(*r) for r in ranges))}
    if (goal := policy.inputs.goal) is not None and goal.ranged:
        ranges = zip(
            (layout.state_names[i] for i in goal.ranged),
            *frame.of(goal.ranged).shown(goal.ranges),
            strict=True,
        )
        holds = ", ".join(_ranged(*one) for one in ranges)
        inputs["target"] = Port(
            size=len(goal.ranged), holds=f"the set point of {holds}", dtype=dtype
        )
    if size := sum(memory_sizes(policy, layout.n_state).values()):
        inputs["memory"] = Port(size=size, holds="zeros at first, then the last next_memory")
        outputs["next_memory"] = Port(size=size, holds="for the next call")
    result, graph = Exported(inputs=inputs, outputs=outputs, step_time=manifest.step_time), Graph()
    step = policy_step(graph, policy, frame)
    write_atomically(file, graph.serialised(step, {"rollcast": result.model_dump_json()}))
    return result


def _ranged(name: str, low: float, high: float) -> str:
    return f"{name} from {low:.10g} to {high:.10g}"
