"""Just enough of ONNX to write arithmetic as arithmetic. Importing it needs the extra."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rollcast.core.scaling import Frame

OPSET, IR_VERSION = 13, 7  # old enough for the runtimes on embedded boards
FLOAT, DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE


class Graph:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, size: int) -> "Value":
        self._inputs.append(_port(name, size))
        return Value(self, name)

    def scaled_input(self, name: str, frame: Frame, precise: bool) -> "Value":
        """A `precise` port takes float64, and is centred as such."""
        self._inputs.append(_port(name, len(frame.scale), DOUBLE if precise else FLOAT))
        dtype = np.float64 if precise else np.float32
        centre, scale = (self._constant(one, dtype) for one in (frame.centre, frame.scale))
        return ((Value(self, name) - Value(self, centre)) / Value(self, scale)).then(
            "Cast", to=FLOAT
        )

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> "Value":
        """Operands that are not values become constants: float32, unless they are int64."""
        names = [one.name if isinstance(one, Value) else self._constant(one) for one in operands]
        result = f"{operator.lower()}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [result], **attributes))
        return Value(self, result)

    def join(self, parts: Sequence["Value"]) -> "Value":
        return self.apply("Concat", *parts, axis=1)

    def serialised(
        self, outputs: Mapping[str, tuple["Value", int]], notes: dict[str, str]
    ) -> bytes:
        named = [helper.make_node("Identity", [one.name], [n]) for n, (one, _) in outputs.items()]
        ports = [_port(name, size) for name, (_, size) in outputs.items()]
        model = helper.make_model(
            helper.make_graph(self._nodes + named, "policy", self._inputs, ports, self._constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="rollcast",  # by which export knows a file as its own
        )
        helper.set_model_props(model, notes)
        onnx.checker.check_model(model, full_check=True)
        return model.SerializeToString()

    def _constant(self, values: Any, dtype: type = np.float32) -> str:
        is_index = isinstance(values, np.ndarray) and values.dtype == np.int64
        name = f"constant_{len(self._constants)}"
        array = values if is_index else np.asarray(values, dtype)
        self._constants.append(numpy_helper.from_array(array, name))
        return name


@dataclass(frozen=True)
class Value:
    """A table with a row for each system. Constants go on the right of an operator."""

    graph: Graph
    name: str

    def then(self, operator: str, *operands: Any, **attributes: Any) -> "Value":
        return self.graph.apply(operator, self, *operands, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.then("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.then("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.then("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.then("Div", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.then("MatMul", other)

    def columns(self, which: Sequence[int] | np.ndarray) -> "Value":
        return self.then("Gather", np.array(which, np.int64), axis=1)

    def clipped(self, low: Any, high: Any) -> "Value":
        return self.then("Max", low).then("Min", high)

    def softened(self, cap: float) -> "Value":
        """x / √(1 + (x / cap)²), without overflow."""
        ratio = (self / cap).clipped(-1e15, 1e15)
        return ratio / (ratio * ratio + 1).then("Sqrt") * cap


def _port(name: str, size: int, kind: int = FLOAT) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, kind, ["batch", size])
