"""A program as C statements on one array, `w`, whose places are used again once they are free.

The smallest results are local variables, and truth values among them are `int`. A compiler keeps
those in registers, which takes far less code than loops over `w`. For the rest, `fusing.py` joins
elementwise nodes, `allocation.py` lays out `w`, and `c_loops.py` writes the loops.
"""

from functools import partial

import numpy as np

from rollcast.export.allocation import allocated
from rollcast.export.c_loops import Loops, View
from rollcast.export.c_tables import CType, Tables, literal
from rollcast.export.fusing import Link, fused
from rollcast.export.program import (
    CONSTANT,
    Cells,
    Kind,
    Loop,
    Node,
    Program,
    every_node,
    is_number,
    sources,
    used_by,
)

UNROLLED = 4  # the most elements of a result that is kept in local variables


class Code:
    """The `statements` of a program, with the `tables` and the `size` of `w` that they need."""

    def __init__(self, program: Program, dtype: type[np.floating]) -> None:
        self.real: CType = "float" if dtype is np.float32 else "double"
        self.tables = Tables(self.real)
        self._loops = Loops(self.tables)
        self._is_truth: dict[int, bool] = {}  # of each local node that is declared so far
        outputs = sources(program.outputs)
        top, self._chains = fused(program.nodes, outputs, _is_a_link)
        nodes = dict(every_node(top))
        self._in_w = set(outputs)
        for number, node in nodes.items():
            if not _is_small(node):
                self._in_w |= {number, *used_by(node)}
        self.starts, self.size = allocated(top, self._in_w, outputs)
        self.statements = self._statements(top, depth=0)

    def element(self, cells: Cells, index: str = "i") -> str:
        """Return the expression for the cell at `index`, which is itself an expression."""
        return self._loops.element(self._view(cells.ravel()), index)

    def copy(self, cells: Cells, array: str) -> list[str]:
        """Return the statements that copy a vector into another array than `w`."""
        return self._loops.assign(
            [View(array + "[{}]", np.arange(len(cells))), self._view(cells)], _set
        )

    def _statements(self, nodes: dict[int, Node], depth: int) -> list[str]:
        """Return the statements of the program, or of a body that is `depth` loops deep."""
        statements = []
        for number, node in nodes.items():
            if node.loop:
                statements += self._repeated(node.loop, nodes, depth + 1)
            elif _is_small(node):
                statements.append(self._declaration(number, node))
                if number in self._in_w:
                    statements += self._stores(number, node)
            elif node.kind not in ("input", "stack"):
                statements += self._computed(number, node, f"step{depth}")
        return statements

    def _repeated(self, loop: Loop, around: dict[int, Node], depth: int) -> list[str]:
        step, body = f"step{depth}", self._statements(loop.body, depth)
        for number, cells in loop.writes.items():
            views = self._result(number, around[number]), self._view(cells)
            body += self._loops.assign(views, _set, step if number in loop.stacked else "")
        opening = f"for (long {step} = 0; {step} < {loop.length}; {step}++) {{"
        return [opening, *(f"    {statement}" for statement in body), "}"]

    def _computed(self, number: int, node: Node, step: str) -> list[str]:
        """Return the loops that compute a node into `w`."""
        result, assign = self._result(number, node), self._loops.assign
        if node.kind in ("product", "sum"):
            terms = (*node.shape, node.operands[0].shape[-1])
            # Packed numbers are slow to read, so they suit only a factor that is read once.
            factors = [
                self._view(cells, packs=not node.in_loop and cells.shape == terms, terms_first=True)
                for cells in node.operands
            ]
            totals = np.broadcast_to(result.places[..., None], terms)
            return self._loops.add_up([result._replace(places=totals), *factors])
        if node.kind == "take":
            places, values = node.operands
            return assign(
                [result, self._view(places)],
                lambda target, at: _set(target, self.element(values, f"(long){at}")),
            )
        views = [self._view(cells) for cells in node.operands]
        if node.kind == "put":
            where, new, old = views
            chosen = where._replace(form=f"w[{self.starts[number]} + (long){where.form}]")
            return assign([result, old], _set) + assign([chosen, new], _set)
        if node.kind in ("carry", "row"):
            return assign([result, *views], _set, step if node.kind == "row" else "")
        return assign([result, *views], partial(self._chained, self._chains[number]))

    def _chained(self, links: list[Link], target: str, *operands: str) -> str:
        """Return the statement that computes one element through a chain of operations."""
        names, values = [*operands, *(f"v{place}" for place in range(len(links)))], []
        for kind, arguments in links:
            values.append(self._expression(kind, *(names[place] for place in arguments)))
        *earlier, last = values
        declared = [
            f"const {self.real} v{place} = {value}; " for place, value in enumerate(earlier)
        ]
        return f"{{ {''.join(declared)}{target} = {last}; }}" if earlier else _set(target, last)

    def _result(self, number: int, node: Node) -> View:
        return View("w[{}]", self.starts[number] + np.arange(node.size).reshape(node.shape))

    def _view(self, cells: Cells, packs: bool = True, terms_first: bool = False) -> View:
        if is_number(cells):
            return View(*self.tables.numbers(cells["number"], packs, terms_first))
        return View("w[{}]", np.asarray(self.starts[cells["node"]] + cells["index"]), cells["node"])

    def _declaration(self, number: int, node: Node) -> str:
        """Return the statement that computes a small node into a local array."""
        are_truths = [all(map(self._holds_truth, cells.flat)) for cells in node.operands]
        # A program writes a and b, a or b, and not b as a × b, max(a, b) and 1 − b.
        logic = {"mul": "{0} & {1}", "max": "{0} | {1}"}
        if node.kind == "sub" and np.all(node.operands[0]["number"] == 1):
            logic["sub"] = "!{1}"
        is_logic = all(are_truths) and node.kind in logic
        values = []
        terms = node.operands[0].shape[len(node.shape) :]  # of a sum
        operands = (np.broadcast_to(cells, node.shape + terms) for cells in node.operands)
        for cells in zip(*(whole.reshape(-1, *terms) for whole in operands), strict=True):
            if terms:
                products = (
                    " * ".join(map(self._as_real, term)) for term in zip(*cells, strict=True)
                )
                values.append(" + ".join(products))
            elif is_logic:
                values.append(logic[node.kind].format(*map(self._as_truth, cells)))
            elif node.kind == "select" and are_truths[0]:
                yes, no = map(self._as_real, cells[1:])
                values.append(f"{self._as_truth(cells[0])} ? {yes} : {no}")
            else:
                values.append(self._expression(node.kind, *map(self._as_real, cells)))
        self._is_truth[number] = is_logic or node.kind in ("lt", "le", "eq")
        c_type = "int" if self._is_truth[number] else self.real
        return f"const {c_type} t{number}[] = {{{', '.join(values)}}};"

    def _stores(self, number: int, node: Node) -> list[str]:
        """Return the statements that copy a local array into `w`."""
        start = self.starts[number]
        return [f"w[{start + i}] = ({self.real})t{number}[{i}];" for i in range(node.size)]

    def _holds_truth(self, cell: np.void) -> bool:
        if cell["node"] == CONSTANT:
            return cell["number"] in (0, 1)
        return self._is_truth.get(cell["node"], False)

    def _as_truth(self, cell: np.void) -> str:
        node, index, number = cell.item()
        return str(int(number)) if node == CONSTANT else f"t{node}[{index}]"

    def _as_real(self, cell: np.void) -> str:
        node, index, number = cell.item()
        if node == CONSTANT:
            return f"({literal(number, self.real)})"
        if node not in self._is_truth:
            return f"w[{self.starts[node] + index}]"
        return f"({self.real})t{node}[{index}]" if self._is_truth[node] else f"t{node}[{index}]"

    def _expression(self, kind: Kind, *operands: str) -> str:
        """Return the C for one element of an elementwise operation."""
        forms = {
            "add": "{0} + {1}",
            "sub": "{0} - {1}",
            "mul": "{0} * {1}",
            "div": "{0} / {1}",
            "lt": "{0} < {1}",
            "le": "{0} <= {1}",
            "eq": "{0} == {1}",
            # As in JAX, and unlike fmax, a NaN passes through max and min.
            "max": "{0} > {1} || isnan({0}) ? {0} : {1}",
            "min": "{0} < {1} || isnan({0}) ? {0} : {1}",
            "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
            "select": "{0} > 0 ? {1} : {2}",
            "copy": "{0}",
            "neg": "-{0}",
        }
        if kind in forms:
            return forms[kind].format(*operands)
        # The rest are functions of libm, most of them under the same name.
        function = {"abs": "fabs", "round": "rint", "rem": "fmod"}.get(kind, kind)
        suffix = "f" if self.real == "float" else ""
        return f"{function}{suffix}({', '.join(operands)})"


def _set(target: str, value: str) -> str:
    return f"{target} = {value};"


def _is_a_link(node: Node) -> bool:
    return node.is_elementwise and not _is_small(node)


def _is_small(node: Node) -> bool:
    if node.kind in ("product", "sum"):
        return node.size * node.operands[0].shape[-1] <= 2 * UNROLLED
    return node.is_elementwise and node.size <= UNROLLED
