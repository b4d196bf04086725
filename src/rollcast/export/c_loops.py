"""Nested C loops over arrays of places, with strides where there are any and tables elsewhere."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rollcast.export import strides
from rollcast.export.c_tables import Tables
from rollcast.export.strides import Box, Places

BLOCK = 16  # the terms of a long sum that are added up before they join the total
LANES = 4  # at -O2, GCC vectorises only loops whose length is a multiple of this
# The flash that one more nest of loops takes, in entries of a table: for each view, and for a sum.
VIEW_COST, SUM_COST = 12, 96
MOST_BOXES = 32  # the most nests of loops for one node


class View(NamedTuple):
    """Some elements of a C array."""

    form: str  # the expression for one, with {} for its place
    places: Places
    nodes: Places | int = 0  # which result each lies in


class _Term(NamedTuple):
    """A part of a place: a sum of strides times indices, or a table's entry at that sum."""

    strides: list[int]
    table: str = ""


class _Access(NamedTuple):
    """How a nest of loops finds the elements of a view."""

    form: str
    offset: int
    terms: list[_Term]

    def at(self, indices: Sequence[str]) -> str:
        parts = [str(self.offset)] if self.offset else []
        for term in self.terms:
            steps = [
                index if stride == 1 else f"{stride} * {index}"
                for stride, index in zip(term.strides, indices, strict=True)
                if stride
            ]
            parts += [f"{term.table}[{' + '.join(steps) or 0}]"] if term.table else steps
        return self.form.format(" + ".join(parts) or 0)

    def is_contiguous(self, axis: int) -> bool:
        """Return whether the elements along an axis are neighbours, or all the same one."""
        return all(term.strides[axis] in ((0,) if term.table else (0, 1)) for term in self.terms)


class Loops:
    """Writes statements over views that broadcast together, of which the first is the target."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables

    def element(self, view: View, index: str) -> str:
        """Return the expression for a vector's element at `index`, which is itself one."""
        return self._access(view.form, view.places).at([index])

    def assign(
        self, views: Sequence[View], statement: Callable[..., str], step: str = ""
    ) -> list[str]:
        """Return loops around the `statement` that is made from an element of each view.

        Given `step`, the first axis is not looped over: that variable is the index along it.
        """
        whole, statements = np.broadcast_shapes(*(view.places.shape for view in views)), []
        for box in _boxes(views, VIEW_COST * len(views)):
            arrays = [np.broadcast_to(view.places, whole)[box] for view in views]
            lengths, accesses = self._nest(views, arrays, fixed=bool(step))
            indices, loops = _indices(lengths), _loops(lengths, range(bool(step), len(lengths)))
            if step:
                first, stop = box[0].start, box[0].stop
                indices[0] = f"({step} - {first})" if first else step
                if stop - first < whole[0]:
                    loops = f"if ({step} >= {first} && {step} < {stop}) {loops}"
            statements.append(loops + statement(*(access.at(indices) for access in accesses)))
        return statements

    def add_up(self, views: Sequence[View]) -> list[str]:
        """Return loops that sum the products of the other views along the last axis."""
        whole, statements = np.broadcast_shapes(*(view.places.shape for view in views)), []
        for box in _boxes(views, SUM_COST):  # of those with the same target, the first term's leads
            arrays = [np.broadcast_to(view.places, whole)[box] for view in views]
            statements += self._sum(*self._nest(views, arrays), "+=" if box[-1].start else "=")
        return statements

    def _sum(self, lengths: list[int], accesses: list[_Access], operator: str) -> list[str]:
        """The totals are a local array, which a compiler knows to be apart from the operands."""
        target, *factors = accesses
        axes, indices = range(len(lengths)), _indices(lengths)
        summed = [axis for axis in axes if not target.terms[0].strides[axis]]

        def runs_along(axis: int) -> bool:
            return lengths[axis] % LANES == 0 and all(own.is_contiguous(axis) for own in factors)

        in_lanes = [axis for axis in axes if axis not in summed and runs_along(axis)][-1:]
        outer = _loops(lengths, [axis for axis in axes if axis not in (*summed, *in_lanes)])
        inner = stores = _loops(lengths, in_lanes)
        count, k = (lengths[summed[-1]], indices[summed[-1]]) if summed else (1, "k")
        declared, total, result, width = "s = 0", "s", "s", 1
        if in_lanes:
            declared = f"s[{lengths[in_lanes[0]]}] = {{0}}"
            total = result = f"s[{indices[in_lanes[0]]}]"
        elif count >= BLOCK and runs_along(summed[-1]):
            # Each lane takes every fourth term.
            declared, total, width = f"s[{LANES}] = {{0}}", "s[lane]", LANES
            result = " + ".join(f"s[{lane}]" for lane in range(LANES))
            inner, indices[summed[-1]] = _loop("lane", 0, LANES), f"lane + {k}"

        def term(later: int) -> str:
            at = [
                f"({index} + {later})" if later and [axis] == summed[-1:] else index
                for axis, index in enumerate(indices)
            ]
            return " * ".join(factor.at(at) for factor in factors)

        # A long sum goes by blocks, which rounds less.
        in_blocks = count - count % BLOCK if count >= 4 * BLOCK else 0
        additions = [
            f"    {_loops(lengths, summed[:-1])}{_loop(k, start, stop, size)}"
            f"{inner}{total} += {' + '.join(map(term, range(0, size, width)))};"
            for start, stop, size in [(0, in_blocks, BLOCK), (in_blocks, count, width)]
            if start < stop
        ]
        stored = f"    {stores}{target.at(indices)} {operator} {result};"
        return [f"{outer}{{", f"    {self.tables.real} {declared};", *additions, stored, "}"]

    def _nest(
        self, views: Sequence[View], arrays: list[Places], fixed: bool = False
    ) -> tuple[list[int], list[_Access]]:
        """Return the lengths of the fewest loops that go over the arrays, and each one's access."""
        finer = strides.unflattened(arrays)
        if not fixed or len(finer[0]) == len(arrays[0]):
            arrays = finer
        accesses = [
            self._access(view.form, array) for view, array in zip(views, arrays, strict=True)
        ]
        lengths = list(arrays[0].shape)
        steps = [term.strides for access in accesses for term in access.terms]
        for axis in reversed(range(fixed, len(lengths))):
            later = axis + 1
            merges = later < len(lengths) and all(
                own[axis] == own[later] * lengths[later] for own in steps
            )
            if merges:
                lengths[later] *= lengths[axis]
            if merges or lengths[axis] == 1:
                for own in lengths, *steps:
                    del own[axis]
        return lengths, accesses

    def _access(self, form: str, places: Places, few: int = 16) -> _Access:
        places = strides.compact(places)
        steps = strides.strides_of(places)
        if strides.is_affine(places):
            return _Access(form, int(places.flat[0]), [_Term(steps)])
        if places.size <= strides.table_size(places) + few:
            entries = np.arange(places.size).reshape(places.shape)
            return _Access(
                form, 0, [_Term(strides.strides_of(entries), self.tables.places(places))]
            )
        offset, terms = int(places.flat[0]), [_Term(steps)]
        for axis, line in enumerate(strides.lines_of(places)):
            if not strides.is_affine(line):
                steps[axis], offset = 0, offset + int(line.min())
                along = [int(other == axis) for other in range(places.ndim)]
                terms.append(_Term(along, self.tables.places(line - line.min())))
        return _Access(form, offset, terms)


def _boxes(views: Sequence[View], cost: int) -> list[Box]:
    """Return the parts that get a nest of loops each: affine ones, unless tables are smaller."""
    arrays = np.broadcast_arrays(*(view.places for view in views))
    nodes = [np.broadcast_to(view.nodes, arrays[0].shape) for view in views]
    entries = sum(strides.table_size(strides.compact(view.places)) for view in views)
    most = min(1 + entries // cost, MOST_BOXES)
    boxes = strides.affine_boxes(nodes, arrays, most) if most > 1 else None
    return boxes or [strides.whole_box(arrays[0].shape)]


def _indices(lengths: Sequence[int]) -> list[str]:
    return [f"i{axis}" for axis in range(len(lengths))]


def _loops(lengths: Sequence[int], axes: Sequence[int]) -> str:
    return "".join(_loop(f"i{axis}", 0, lengths[axis]) for axis in axes)


def _loop(index: str, start: int, stop: int, step: int = 1) -> str:
    advance = f"{index}++" if step == 1 else f"{index} += {step}"
    return f"for (long {index} = {start}; {index} < {stop}; {advance}) "
