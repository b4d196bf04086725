"""A controller as an ONNX graph, with a row for each system. Importing it needs the extra."""

from collections.abc import Hashable, Mapping, Sequence
from math import prod

import numpy as np
import onnx
from jaxtyping import Shaped
from onnx import TensorProto, helper, numpy_helper

from rollcast.export import strides
from rollcast.export.ports import Exported, Port
from rollcast.export.program import Cells, Loop, Node, cells_of, is_number, sources
from rollcast.export.units import Socket, Unit
from rollcast.runs.checksums import BLANK_CHECKSUM, with_checksum

# These versions are old enough for the runtimes on embedded boards.
OPSET = 13
IR_VERSION = 7

GATHERED = 256  # up to this many elements, one Gather is quicker than slices and transposes
MOST_PARTS = 8  # that are joined, where one Gather would do

Constant = Shaped[np.ndarray, "..."] | np.generic


def onnx_file(unit: Unit, ports: Exported) -> bytes:
    """Return the content of the file."""
    graph, program = _Graph(), unit.program
    inputs = ports.inputs | ports.optional
    for number, (name, socket) in enumerate([("memory", None), *unit.inputs.items()]):
        if name in inputs:
            value = graph.read_input(name, inputs[name], socket, name in ports.optional)
            graph.results[number] = value, inputs[name].size
    graph.add(program.nodes)
    for name, cells in zip(("next_memory", "action"), program.outputs[:2], strict=True):
        graph.bodies[0].append(helper.make_node("Identity", [graph.operand(cells)], [name]))
    declared = _declare(inputs), _declare(ports.outputs)
    model = helper.make_model(
        helper.make_graph(graph.bodies[0], "policy", *declared, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="rollcast",  # by which export knows a file as its own
    )
    helper.set_model_props(model, {"checksum": BLANK_CHECKSUM, "rollcast": ports.model_dump_json()})
    onnx.checker.check_model(model, full_check=True)
    return with_checksum(model.SerializeToString())


def _declare(ports: Mapping[str, Port]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), ["batch", *port.shape]
        )
        for name, port in ports.items()
    ]


class _Graph:
    """Collects ONNX nodes. A method returns the name of its result, which is [batch, size]."""

    def __init__(self) -> None:
        self.bodies: list[list[onnx.NodeProto]] = [[]]  # of the graph, and of each open loop
        self.constants: list[onnx.TensorProto] = []
        self.results: dict[int, tuple[str, int]] = {}  # name and size of each node of the program
        self._names: dict[Hashable, str] = {}  # so that nothing is stored or computed twice
        self._depths: dict[str, int] = {}  # of each computed value: the body that it belongs to

    def read_input(self, name: str, port: Port, socket: Socket | None, is_optional: bool) -> str:
        """Return an input as flat, scaled float32. The memory has no `socket`."""
        value = self._apply("Flatten", name)
        if is_optional:  # an input that has an initialiser may be left out
            self._constant(np.full((1, port.size), np.nan if socket else 0, np.float32), name)
            value = self._batched(value)
        if socket and socket.frame:
            centre, scale = np.array([socket.frame.centre, socket.frame.scale], port.dtype)
            value = self._apply("Div", self._apply("Sub", value, centre), scale)
        return self._apply("Cast", value, to=TensorProto.FLOAT)

    def add(self, nodes: dict[int, Node], step: str = "") -> None:
        """Add the nodes of the program, or those of a loop whose counter is called `step`."""
        for number, node in nodes.items():
            if node.loop:
                self._loop(node.loop, nodes)
            elif node.kind not in ("input", "stack"):
                self.results[number] = self._compute(node, step), node.size

    def operand(self, cells: Cells) -> str:
        """Return the cells' values, collected from the results that they point to."""
        if is_number(cells) and cells.size <= GATHERED:
            return self._constant(_numbers(cells.reshape(1, -1)))
        if cells.size > GATHERED and (arranged := self._arranged(cells)):
            return self._reshaped(arranged, [cells.size])
        numbers = sorted(sources([cells]))
        names, sizes = zip(*(self.results[number] for number in numbers), strict=True)
        joined = self._apply("Concat", *names, axis=1) if len(names) > 1 else names[0]
        starts = np.cumsum([0, *sizes])
        index = (starts[np.searchsorted(numbers, cells["node"])] + cells["index"]).ravel()
        if np.array_equal(index, np.arange(sum(sizes))):
            return joined
        return self._apply("Gather", joined, index.astype(np.int32), axis=1)

    def _arranged(self, cells: Cells) -> str | None:
        """Return many cells' values in order and in any shape, if that needs no table of places."""
        unique = strides.compact(cells)
        if unique.size < cells.size:
            return self._apply(
                "Expand", self._shaped(unique), np.array([1, *cells.shape], np.int64)
            )
        if is_number(cells):
            return self._apply("Unsqueeze", self._matrix(_numbers(cells)), np.zeros(1, np.int64))
        numbers = sources([cells])
        if len(numbers) == 1 and strides.is_affine(
            index := strides.unflattened([cells["index"]])[0]
        ):
            return self._strided(*self.results[numbers.pop()], index)
        nodes, places = [cells["node"]], [cells["index"]]
        if not strides.affine_boxes(nodes, places, MOST_PARTS):
            return None
        axis, at = strides.first_cut(nodes, places)
        return self._apply("Concat", *map(self._shaped, np.split(cells, [at], axis)), axis=axis + 1)

    def _strided(self, value: str, size: int, index: strides.Places) -> str:
        """Return the elements of a value at affine places."""
        order = np.argsort([-abs(stride) for stride in strides.strides_of(index)], kind="stable")
        ordered = index.transpose(order)
        if np.all(np.diff(ordered.ravel()) == 1):
            if index.size < size:
                ends = np.array([[index.min()], [index.max() + 1], [1]], np.int64)
                value = self._apply("Slice", value, *ends)
            return self._transposed(value, ordered.shape, np.argsort(order).tolist())
        # The file holds only the strides. A runtime works out the places once, when it loads.
        places = self._constant(np.array(index.flat[0], np.int64))
        for length, stride in zip(index.shape, strides.strides_of(index), strict=True):
            count = self._apply("Range", *np.array([0, length, 1], np.int64))
            column = self._apply("Reshape", places, np.array([-1, 1], np.int64))
            places = self._apply("Add", column, self._apply("Mul", count, np.int64(stride)))
        return self._apply("Gather", value, places, axis=1)

    def _matrix(self, values: Shaped[np.ndarray, "..."]) -> str:
        """Return a constant, as the transpose of one that is stored already if there is one."""
        for order in strides.transposes(values.shape):
            laid_out = values.transpose(order)
            if stored := self._names.get(("matrix", laid_out.tobytes())):
                stored = self._apply("Reshape", stored, np.array(laid_out.shape, np.int64))
                return self._apply("Transpose", stored, perm=tuple(np.argsort(order).tolist()))
        self._names["matrix", values.tobytes()] = self._constant(values)
        return self._constant(values)

    def _shaped(self, cells: Cells) -> str:
        """Return the cells' values as [batch, *their shape]."""
        return self._reshaped(self.operand(cells), cells.shape)

    def _reshaped(self, value: str, shape: Sequence[int]) -> str:
        return self._apply("Reshape", value, np.array([0, *shape], np.int64))

    def _transposed(self, value: str, shape: Sequence[int], order: Sequence[int]) -> str:
        """Return a value that has the shape, with its axes put in that order."""
        moved = [axis for axis in order if shape[axis] > 1]
        if moved == sorted(moved):
            return value
        perm = (0, *(axis + 1 for axis in order))
        return self._apply("Transpose", self._reshaped(value, shape), perm=perm)

    def _whole(self, cells: Cells, shape: tuple[int, ...]) -> str:
        """Return the cells' values broadcast to the shape, with a row for each system."""
        value = self.operand(np.broadcast_to(cells, shape))
        return self._batched(value) if is_number(cells) else value

    def _loop(self, loop: Loop, around: dict[int, Node]) -> None:
        def declared(name: str, number: int) -> onnx.ValueInfoProto:
            size = around[number].size // (loop.length if number in loop.stacked else 1)
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size])

        initial = [self.results[number][0] for number in loop.carried]
        depth = len(self.bodies)
        self.bodies.append([])
        step, goes_on = self._named("step", depth), self._named("goes_on", depth)
        inputs = [
            helper.make_tensor_value_info(step, TensorProto.INT64, []),
            helper.make_tensor_value_info(goes_on, TensorProto.BOOL, []),
        ]
        for number in loop.carried:
            self.results[number] = self._named("carry", depth), around[number].size
            inputs.append(declared(self.results[number][0], number))
        self.add(loop.body, step)
        still_goes_on = self._apply("Identity", goes_on)
        outputs = [helper.make_tensor_value_info(still_goes_on, TensorProto.BOOL, [])]
        written = loop.carried | loop.stacked
        for number, cells in written.items():
            value = self._whole(cells, around[number].shape[number in loop.stacked :])
            outputs.append(declared(self._named("next", depth), number))
            self.bodies[depth].append(helper.make_node("Identity", [value], [outputs[-1].name]))
        body = helper.make_graph(self.bodies.pop(), f"body_of_{step}", inputs, outputs)
        limits = map(self._constant, (np.array(loop.length, np.int64), np.array(True)))
        results = [self._named("looped", depth - 1) for _ in written]
        self.bodies[-1].append(helper.make_node("Loop", [*limits, *initial], results, body=body))
        for number, value in zip(written, results, strict=True):
            if number in loop.stacked:  # ONNX puts the steps before the batch
                value = self._apply("Flatten", self._apply("Transpose", value, perm=(1, 0, 2)))
            self.results[number] = value, around[number].size

    def _compute(self, node: Node, step: str) -> str:
        match node.kind:
            case "copy" | "carry":
                return self._whole(node.operands[0], node.shape)
            case "row":
                (cells,) = node.operands
                rows = self._reshaped(self.operand(cells), [len(cells), node.size])
                row = self._apply("Gather", rows, step, axis=1)
                if not is_number(cells):
                    return row
                # Given an Expand here, ONNX Runtime would warn as it loads the file.
                return self._apply("Add", row, self._whole(cells_of(0), ()))
            case "product":
                return self._product(node.shape, *node.operands)
            case "sum":
                return self._row_sums(self.operand(node.operands[0]), node.size)
            case "take" | "put":
                places, *values = node.operands
                index = self._apply("Cast", self.operand(places), to=TensorProto.INT64)
                if node.kind == "put":
                    new, old = map(self.operand, values)
                    return self._apply("ScatterElements", old, index, new, axis=1)
                if is_number(values[0]):
                    return self._apply("Gather", _numbers(values[0]), index)
                return self._apply("GatherElements", self.operand(values[0]), index, axis=1)
        if node.size > GATHERED and any(1 < cells.size < node.size for cells in node.operands):
            value = self._elementwise(node, [self._shaped(cells) for cells in node.operands])
            return self._reshaped(value, [node.size])
        flat = (c if c.size == 1 else np.broadcast_to(c, node.shape) for c in node.operands)
        return self._elementwise(node, [self.operand(cells) for cells in flat])

    def _row_sums(self, value: str, n_rows: int) -> str:
        rows = self._reshaped(value, [n_rows, -1])
        return self._apply("ReduceSum", rows, np.array([2], np.int64), keepdims=0)

    def _product(self, shape: tuple[int, ...], left: Cells, right: Cells) -> str:
        """Return [both, rows, terms] times [both, terms, columns], in the order of the result."""
        if left.shape == right.shape and not (is_number(right) and right.size == right.shape[-1]):
            terms = self._apply("Mul", self.operand(left), self.operand(right))
            return self._row_sums(terms, prod(shape))
        if is_number(left):
            left, right = right, left
        last = len(shape)
        rows = [axis for axis in range(last) if right.shape[axis] == 1]
        columns = [axis for axis in range(last) if left.shape[axis] == 1 and axis not in rows]
        both = [axis for axis in range(last) if axis not in (*rows, *columns)]
        n_both, n_rows, n_columns = (prod(shape[a] for a in axes) for axes in (both, rows, columns))
        batch = [n_both] if both else []
        first = self.operand(left.transpose(*both, *rows, *columns, last))
        matrix = right.transpose(*both, *rows, last, *columns)
        if is_number(right):
            second = self._matrix(_numbers(matrix).reshape(*batch, -1, n_columns))
            if n_both == n_rows == 1:
                return self._apply("MatMul", first, second)
        else:
            second = self._reshaped(self.operand(matrix), [*batch, -1, n_columns])
        value = self._apply("MatMul", self._reshaped(first, [*batch, n_rows, -1]), second)
        order = [*both, *rows, *columns]
        value = self._transposed(value, [shape[a] for a in order], np.argsort(order).tolist())
        return self._reshaped(value, [prod(shape)])

    def _elementwise(self, node: Node, operands: list[str]) -> str:
        match node.kind:
            case "select":
                condition = self._apply("Greater", operands[0], np.float32(0))
                return self._apply("Where", condition, *operands[1:])
            case "rem":
                return self._apply("Mod", *operands, fmod=1)
            case "lt" | "le" | "eq":
                operator = {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}[node.kind]
                return self._apply("Cast", self._apply(operator, *operands), to=TensorProto.FLOAT)
            # The guard needs a NaN to pass through these, and OpenVINO's own do not let it. Inside
            # a solver's loop they stay plain, as spelling them out would double a step's time.
            case "max" | "min" if not node.in_loop:
                a, b = operands
                is_better = self._apply("Less", *((a, b) if node.kind == "max" else (b, a)))
                takes_b = self._apply("Or", is_better, self._apply("IsNaN", b))
                return self._apply("Where", takes_b, b, a)
            case "exp" if not node.in_loop:
                is_nan = self._apply("IsNaN", *operands)
                return self._apply("Where", is_nan, *operands, self._apply("Exp", *operands))
        return self._apply(node.kind.title(), *operands)  # ONNX has the same name for the rest

    def _batched(self, value: str) -> str:
        """Return one row, repeated for each row of the observation."""
        column = self._apply("Gather", "observation", np.zeros(1, np.int64), axis=1)
        return self._apply("Expand", value, self._apply("Shape", column))

    def _apply(
        self, operator: str, *operands: str | Constant, **attributes: int | tuple[int, ...]
    ) -> str:
        """Add an operator. It goes before any open loop in which its operands do not change."""
        names = [value if isinstance(value, str) else self._constant(value) for value in operands]
        key = (operator, *names, *attributes.items())
        if key not in self._names:
            depth = max(self._depths.get(name, 0) for name in names)
            self._names[key] = self._named(operator.lower(), depth)
            node = helper.make_node(operator, names, [self._names[key]])
            node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
            self.bodies[depth].append(node)
        return self._names[key]

    def _named(self, stem: str, depth: int) -> str:
        name = f"{stem}_{len(self._depths)}"
        self._depths[name] = depth
        return name

    def _constant(self, values: Constant, name: str = "") -> str:
        key = (name, values.dtype, values.shape, values.tobytes())
        if key not in self._names:
            self._names[key] = name or f"constant_{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(np.asarray(values), self._names[key]))
        return self._names[key]


def _numbers(cells: Cells) -> Shaped[np.ndarray, "..."]:
    return cells["number"].astype(np.float32)
