"""A saved policy as a file that runs without rollcast."""

import os
from pathlib import Path

from pydantic import BaseModel

from rollcast.control.mpc import Planner
from rollcast.core.devices import on_device
from rollcast.core.errors import RollcastError
from rollcast.storage.files import write_atomically
from rollcast.storage.manifest import load_manifest
from rollcast.storage.outputs import EXPORTED_POLICY, destination
from rollcast.storage.policy import load_controller


class Port(BaseModel):
    size: int
    holds: str


class Exported(BaseModel):
    """What the caller of an exported policy must know. The file holds it too, as metadata."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]
    step_time: float | None  # between calls, if the logs had a time column


@on_device("cpu")
def export(folder: str | os.PathLike[str], out: str | os.PathLike[str]) -> Exported:
    """Write the run's policy to `out` as ONNX, with its scaling and bounds inside."""
    path, file = Path(folder), Path(out)
    manifest = load_manifest(path)
    policy, layout = load_controller(path, manifest), manifest.layout
    if isinstance(policy, Planner):
        raise RollcastError(
            f"{path} holds MPC, which plans in the model and cannot be exported. Run it with "
            "rollcast.load_policy, or train a recurrent, rbf or mlp controller"
        )
    if file.suffix.lower() != ".onnx":
        raise RollcastError(f"the file's name must end in .onnx, and {file} does not")
    file = destination(file, EXPORTED_POLICY)
    try:
        from rollcast.storage.onnx_graph import Graph
        from rollcast.storage.onnx_policy import memory_sizes, policy_step
    except ImportError as error:
        raise RollcastError(f"export needs `pip install onnx` ({error})") from None

    inputs = {"observation": Port(size=layout.n_state, holds=", ".join(layout.state_names))}
    ranges = zip(layout.action_names, *manifest.bounds, strict=True)
    outputs = {"action": Port(size=layout.n_action, holds=", ".join(_ranged(*r) for r in ranges))}
    if (goal := policy.inputs.goal) is not None and goal.ranged:
        ranges = zip((layout.state_names[i] for i in goal.ranged), *goal.ranges, strict=True)
        holds = ", ".join(_ranged(*one) for one in ranges)
        inputs["target"] = Port(size=len(goal.ranged), holds=f"the set point of {holds}")
    if size := sum(memory_sizes(policy, layout.n_state).values()):
        inputs["memory"] = Port(size=size, holds="zeros at first, then the last next_memory")
        outputs["next_memory"] = Port(size=size, holds="for the next call")
    result, graph = Exported(inputs=inputs, outputs=outputs, step_time=manifest.step_time), Graph()
    step = policy_step(graph, policy, layout.n_state)
    write_atomically(file, graph.serialised(step, {"rollcast": result.model_dump_json()}))
    return result


def _ranged(name: str, low: float, high: float) -> str:
    return f"{name} from {low:g} to {high:g}"
