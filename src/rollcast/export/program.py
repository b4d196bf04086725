"""A program: simple operations and loops of fixed length, which any format can write.

Each operation is a node. An operand is an array of cells, and each cell either points to an element
of an earlier node's result or holds a number. So reshaping, slicing and joining only rearrange
cells, and cost nothing when the program runs. Truth values and whole numbers are floats too.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from math import prod
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Shaped

from rollcast.export.strides import compact, is_affine

CELL = np.dtype([("node", "i4"), ("index", "i4"), ("number", "f8")])
CONSTANT = -1  # the `node` of a cell that holds a `number`

Cells = Shaped[np.ndarray, "..."]  # of the dtype CELL
Operand = Shaped[np.ndarray, "..."] | float  # cells, or ordinary numbers
# From the carry and a row of each scanned array, to the next carry and then the rows to stack.
Step = Callable[[list[Cells], list[Cells]], Sequence[Operand]]

# Each has the name of its primitive in JAX, but for `select`, which is b if a > 0 and otherwise c.
Elementwise = Literal[
    "add", "sub", "mul", "div", "rem", "pow", "max", "min", "lt", "le", "eq", "select", "copy",
    "neg", "abs", "sign", "round", "floor", "sqrt", "exp", "log", "erf",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
]  # fmt: skip
Kind = Elementwise | Literal[
    "input", "product", "sum", "take", "put", "loop", "carry", "stack", "row", "unsupported"
]  # fmt: skip
NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}  # the second operand that changes nothing


class Node(NamedTuple):
    """One operation. Each of its operands is either all numbers or has none.

    The operands of an elementwise kind broadcast to the node's shape. The other kinds are these:

    - `input` has no operand.
    - `sum` adds along the last axis of its operand.
    - `product` adds the products of two operands along their last axis. Their other axes broadcast.
    - `take` has places and values, and gives the value at each place.
    - `put` has places, new values and old values, and gives the old with the new at those places.
    - `loop` has no result. It writes to the `carry` and `stack` nodes that come before it.
    - `carry` is its operand at first, and is replaced after each of its loop's steps.
    - `stack` has no operand, and gets one row from each step.
    - `row`, in a loop's body, is the row of its operand that belongs to this step.
    - `unsupported` stands for a primitive that cannot be exported. No finished program has one.
    """

    kind: Kind
    shape: tuple[int, ...]
    operands: tuple[Cells, ...]
    in_loop: bool  # whether it comes from the body of a scan, even one that is unrolled
    loop: "Loop | None" = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_elementwise(self) -> bool:
        return self.kind in get_args(Elementwise)


class Loop(NamedTuple):
    """What a `loop` node repeats. Its body may read any result from before the loop."""

    length: int
    body: dict[int, Node]
    # What each step writes to these nodes. No next carry reads a carry, so any order will do.
    stacked: dict[int, Cells]
    carried: dict[int, Cells]

    @property
    def writes(self) -> dict[int, Cells]:
        return self.stacked | self.carried


class Program(NamedTuple):
    nodes: dict[int, Node]  # by number and in order; the first are the inputs
    outputs: list[Cells]


class Builder:
    """Collects a program's nodes. Its methods return the cells of their result."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.open_scans = 0  # how many are being traced, as loops or unrolled
        self.unsupported_names: dict[int, str] = {}  # the primitive of each such node
        self._bodies: list[dict[int, Node]] = [{}]  # of the program, and of each open loop
        self._results: list[dict[Hashable, Cells]] = [{}]  # in each of those, by their operation
        self._depths: list[int] = []  # of each node: the innermost open loop in which it changes
        self._writers: dict[int, int] = {}  # the loop that writes to each carry and stack

    def node(self, kind: Kind, shape: tuple[int, ...], *operands: Cells) -> Cells:
        """Add a node, unless it exists. It goes before any open loop in which it is constant."""
        unmixed = tuple(map(self._unmixed, operands))
        depth = max((self._depths[source] for source in sources(unmixed)), default=0)
        node = Node(kind, shape, unmixed, self.open_scans > 0)
        if not operands:
            return self._add(node, depth)
        key = (kind, shape, node.in_loop, *((cells.shape, cells.tobytes()) for cells in unmixed))
        results = self._results[depth]
        if key not in results:
            results[key] = self._add(node, depth)
        return results[key]

    def unsupported(self, primitive: str, shape: tuple[int, ...]) -> Cells:
        """Return a placeholder, which stops the export only if an output turns out to need it."""
        self.unsupported_names[len(self.nodes)] = primitive
        return self.node("unsupported", shape)

    def varying(self, cells: Cells) -> Cells:
        """Return the same values, with any numbers among them moved into a node."""
        are_numbers = cells["node"] == CONSTANT
        if not are_numbers.any():
            return cells
        numbers, cells = compact(cells[are_numbers]), cells.copy()
        cells[are_numbers] = self.node("copy", numbers.shape, numbers)
        return cells

    def elementwise(self, kind: Elementwise, *operands: Operand) -> Cells:
        """Apply one operation to operands that broadcast together. No value is computed twice."""
        whole = np.broadcast_arrays(*map(cells_of, operands))
        first, *others = map(compact, whole)
        if kind in NEUTRAL:
            is_neutral = [is_number(c) and np.all(c["number"] == NEUTRAL[kind]) for c in whole]
            if is_neutral[1] or (is_neutral[0] and kind in ("add", "mul")):
                return whole[0] if is_neutral[1] else whole[1]
        if all(map(is_number, (first, *others))):
            first = self.varying(first)  # in ONNX, only what varies has a row for each system
        shape = np.broadcast_shapes(*(cells.shape for cells in (first, *others)))
        return np.broadcast_to(self.node(kind, shape, first, *others), whole[0].shape)

    def take(self, values: Cells, places: Cells, few: int = 64) -> Cells:
        """Return `values[places]` of a vector. Each place lies within it, or is NaN for 0."""
        if is_number(places):
            return values[places["number"].astype(int)]
        is_regular = np.ptp(values["node"]) == 0 and is_affine(values["index"])
        if len(values) > few and not is_regular:  # spares a table of where each value lies
            values = self.node("copy", values.shape, values)
        never_nan = self.elementwise("select", places, places, 0)
        return self.node("take", (places.size,), never_nan.ravel(), values).reshape(places.shape)

    def put(self, values: Cells, places: Cells, new: Cells) -> Cells:
        """Return a vector with `new` at the places, which differ unless NaN or past its end."""
        end, op = len(values), self.elementwise
        never_nan = op("select", op("lt", places, end), places, end)
        with_a_spare = self.varying(np.append(values, cells_of(0)))
        return self.node("put", (end + 1,), never_nan, self.varying(new), with_a_spare)[:end]

    def row_sums(self, rows: Cells) -> Cells:
        """Return the sums along the last axis."""
        source = self.nodes[rows["node"].max()]
        if (
            np.ptp(rows["node"]) == 0 and not is_number(rows) and source.kind == "mul"
        ):  # spares the array of products
            factors = (np.broadcast_to(cells, source.shape).ravel() for cells in source.operands)
            return self.row_products(*(cells[rows["index"]] for cells in factors))
        return rows[..., 0] if rows.shape[-1] == 1 else self._reduction("sum", rows)

    def row_products(self, left: Cells, right: Cells) -> Cells:
        """Return the dot products along the last axis, of arrays that broadcast together."""
        if left.shape[-1] == 1:
            return self.elementwise("mul", left, right)[..., 0]
        return self._reduction("product", *np.broadcast_arrays(left, right))

    def loop(
        self, length: int, step: Step, initial: Sequence[Operand], scanned: Sequence[Operand]
    ) -> list[Cells]:
        """Return the last carry and then the stacked rows, as `lax.scan` does."""
        depth = len(self._bodies) - 1  # around the loop

        def before_it(kind: Kind, shape: tuple[int, ...], *operands: Cells) -> Cells:
            return self._add(Node(kind, shape, tuple(map(self._unmixed, operands)), True), depth)

        carry = [
            before_it("carry", cells.shape, compact(cells)) if cells.size else cells
            for cells in map(cells_of, initial)
        ]
        carries = sources(carry)
        for number in carries:
            self._depths[number] = depth + 1
        self._bodies.append({})
        self._results.append({})
        try:
            results = list(map(cells_of, step(carry, [self._row(rows) for rows in scanned])))
            carried, stacked, stacks = {}, {}, []
            for old, new in zip(carry, results, strict=False):
                if old.size:
                    new = self.varying(compact(new))
                    is_safe = carries.isdisjoint(sources([new]))
                    carried[_number_of(old)] = new if is_safe else self.elementwise("copy", new)
            for row in results[len(carry) :]:
                stack = row
                if not is_number(row):
                    unique = self.varying(compact(row))
                    stack = before_it("stack", (length, *unique.shape))
                    stacked[_number_of(stack)] = unique
                stacks.append(np.broadcast_to(stack, (length, *row.shape)))
        finally:
            body = self._bodies.pop()
            self._results.pop()
        loop = Loop(length, body, stacked, carried)
        for number in loop.writes:
            self._depths[number], self._writers[number] = depth, len(self.nodes)
        self._add(Node("loop", (0,), (), True, loop), depth)
        return [*carry, *stacks]

    def needed(self, results: Iterable[Cells], since: int = 0) -> set[int]:
        """Return the nodes that the results depend on, tracing none from before node `since`."""
        found, waiting = set(), sources(results)
        while waiting:
            number = waiting.pop()
            found.add(number)
            if number < since:
                continue
            read = sources(self.nodes[number].operands)
            if number in self._writers:
                writer = self._writers[number]
                loop = self.nodes[writer].loop
                assert loop is not None
                read |= {writer, *sources([loop.writes[number]])}
            waiting |= read - found
        return found

    def reads_before(self, result: Cells, first: int) -> bool:
        """Return whether a result depends on a node before `first`, other than on mere numbers."""
        earlier = (self.nodes[number] for number in self.needed([result], first) if number < first)
        return any(node.kind != "copy" or sources(node.operands) for node in earlier)

    def program(self, results: Sequence[Operand]) -> Program:
        """Return the program with these outputs, less the nodes that none of them needs."""
        outputs = [self.varying(cells_of(result).ravel()) for result in results]
        inputs = {number for number, node in enumerate(self.nodes) if node.kind == "input"}
        return Program(_pruned(self._bodies[0], inputs | self.needed(outputs)), outputs)

    def _add(self, node: Node, depth: int) -> Cells:
        number, result = len(self.nodes), np.zeros(node.size, CELL)
        result["node"], result["index"] = number, np.arange(node.size)
        self.nodes.append(node)
        self._depths.append(depth)
        self._bodies[depth][number] = node
        return result.reshape(node.shape)

    def _unmixed(self, cells: Cells) -> Cells:
        return cells if is_number(cells) else self.varying(cells)

    def _reduction(self, kind: Kind, first: Cells, *others: Cells) -> Cells:
        *whole, count = first.shape
        operands = [compact(cells) for cells in (first, *others)]
        if all(map(is_number, operands)):
            operands[0] = self.varying(operands[0])
        # A copy, so that a view does not keep all the terms of a product in memory.
        rows = [np.broadcast_to(cells.copy(), (*cells.shape[:-1], count)) for cells in operands]
        shape = np.broadcast_shapes(*(cells.shape[:-1] for cells in rows))
        return np.broadcast_to(self.node(kind, shape, *rows), whole)

    def _row(self, scanned: Operand, sparse: int = 6) -> Cells:
        """Return the row that the innermost open loop has come to."""
        whole = cells_of(scanned)
        rows = compact(whole)
        if len(rows) == 1 or not rows.size:
            return whole[0, ...]
        flat = rows.reshape(len(rows), -1)
        width = np.count_nonzero(flat["number"], axis=1).max()
        if is_number(rows) and 0 < sparse * width < flat.shape[1]:  # only its entries are stored
            places = np.argsort(flat["number"] == 0, axis=1, kind="stable")[:, :width]
            entries = np.take_along_axis(flat, places, axis=1)
            zeros = cells_of(np.zeros(flat.shape[1]))
            row = self.put(zeros, self._row(places), self._row(entries))
        else:
            node = Node("row", rows.shape[1:], (self._unmixed(rows),), True)
            row = self._add(node, len(self._bodies) - 1)
        return np.broadcast_to(row.reshape(rows.shape[1:]), whole.shape[1:])


def cells_of(operand: Operand) -> Cells:
    values = np.asarray(operand)
    if values.dtype == CELL:
        return values
    cells = np.zeros(values.shape, CELL)
    cells["node"], cells["number"] = CONSTANT, values
    return cells


def is_number(cells: Cells) -> bool:
    return bool(np.all(cells["node"] == CONSTANT))


def sources(operands: Iterable[Cells]) -> set[int]:
    """Return the numbers of the nodes that the operands read."""
    return {node for cells in operands for node in np.unique(cells["node"]).tolist()} - {CONSTANT}


def every_node(nodes: dict[int, Node]) -> Iterator[tuple[int, Node]]:
    """Yield the nodes with their numbers, and those in the bodies of their loops."""
    for number, node in nodes.items():
        if node.loop:
            yield from every_node(node.loop.body)
        yield number, node


def used_by(node: Node) -> set[int]:
    """Return the nodes that a node reads or writes to. For a loop, its body is left out."""
    if node.loop is None:
        return sources(node.operands)
    return {*node.loop.writes, *sources(node.loop.writes.values())}


def _number_of(result: Cells) -> int:
    return int(result["node"].flat[0])


def _pruned(nodes: dict[int, Node], needed: set[int]) -> dict[int, Node]:
    def pruned(node: Node) -> Node:
        if node.loop is None:
            return node
        length, body, *writes = node.loop
        kept = ({number: part[number] for number in part if number in needed} for part in writes)
        return node._replace(loop=Loop(length, _pruned(body, needed), *kept))

    return {number: pruned(node) for number, node in nodes.items() if number in needed}
