"""The regularity in arrays of places: what is repeated, and what a few strides describe.

A transpose, a broadcast or a slice of a matrix is affine: its element (i, j) lies at
offset + i × stride₀ + j × stride₁. A concatenation is affine in each of a few boxes.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations
from math import prod

import numpy as np
from jaxtyping import Int, Shaped

Places = Int[np.ndarray, "..."]
Box = tuple[slice, ...]


def compact(values: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
    """Return the smallest array that broadcasts to the same values."""
    for axis, length in enumerate(values.shape):
        if length < 2:
            continue
        slices = np.moveaxis(values, axis, 0)
        first = slices[:1].tobytes()  # as bytes, a NaN equals itself
        if not values.strides[axis] or all(row.tobytes() == first for row in slices[1:]):
            values = np.moveaxis(slices[:1], 0, axis)
    return values


def transposes(shape: tuple[int, ...]) -> Iterator[list[int]]:
    """Yield the orders of the axes that may give different layouts, beginning with their own."""
    short = [axis for axis, length in enumerate(shape) if length == 1]
    for order in permutations(axis for axis, length in enumerate(shape) if length > 1):
        yield [*short, *order]


def lines_of(places: Places) -> list[Places]:
    """Return the places along each axis from the first element, less that element's place."""
    return [
        places.flat[: prod(places.shape[axis:]) : prod(places.shape[axis + 1 :])] - places.flat[0]
        for axis in range(places.ndim)
    ]


def strides_of(places: Places) -> list[int]:
    """Return the first step along each axis, or 0 if the axis has one element."""
    return [int(line[1]) if len(line) > 1 else 0 for line in lines_of(places)]


def is_affine(places: Places) -> bool:
    return not _off_stride(places).any()


def is_separable(places: Places) -> bool:
    """Return whether each place is a sum of one term for each axis, as when rows are shuffled."""
    return np.array_equal(places, places.flat[0] + sum(np.ix_(*lines_of(places))))


def table_size(places: Places) -> int:
    """Return how many entries the tables of these places need."""
    if is_separable(places):
        return sum(len(line) for line in lines_of(places) if not is_affine(line))
    return compact(places).size


def unflattened(arrays: Sequence[Places]) -> list[Places]:
    """Split each axis that is really two, as that of a flat transpose, in arrays of one shape."""
    shape, size = arrays[0].shape, sum(map(table_size, map(compact, arrays)))
    for places in arrays if size else ():
        for axis, line in enumerate(lines_of(places)):
            run = int(_off_stride(line).argmax())
            if run and len(line) % run == 0:
                finer = (*shape[:axis], len(line) // run, run, *shape[axis + 1 :])
                split = [array.reshape(finer) for array in arrays]
                if sum(map(table_size, map(compact, split))) < size:
                    return unflattened(split)
    return list(arrays)


def first_cut(nodes: Sequence[Places], arrays: Sequence[Places]) -> tuple[int, int]:
    """Return an axis and an index at which to cut arrays of one shape that are not all affine.

    `nodes` say which result each element lies in. A change of result is the likeliest seam.
    """
    seams = [array != array.flat[0] for array in nodes] + [_off_stride(array) for array in arrays]
    seam = next(seam for seam in seams if seam.any())
    first = np.unravel_index(seam.argmax(), seam.shape)
    return next((axis, int(index)) for axis, index in enumerate(first) if index)


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


def affine_boxes(nodes: Sequence[Places], arrays: Sequence[Places], most: int) -> list[Box] | None:
    """Return boxes in each of which every array is affine, or None if that takes over `most`."""
    waiting = [whole_box(arrays[0].shape)]
    boxes: list[Box] = []
    while waiting:
        if len(waiting) + len(boxes) > most:
            return None
        box = waiting.pop()
        own_nodes, own = [array[box] for array in nodes], [array[box] for array in arrays]
        if not any(map(np.ptp, own_nodes)) and all(map(is_affine, unflattened(own))):
            boxes.append(box)
            continue
        axis, at = first_cut(own_nodes, own)
        cut = box[axis].start + at
        for part in slice(cut, box[axis].stop), slice(box[axis].start, cut):
            waiting.append((*box[:axis], part, *box[axis + 1 :]))
    return boxes


def _off_stride(places: Places) -> Shaped[np.ndarray, "..."]:
    """Return where the places are not those that the first strides lead to."""
    places = compact(places)
    indices = np.ix_(*map(np.arange, places.shape))
    steps = (stride * index for stride, index in zip(strides_of(places), indices, strict=True))
    return places != places.flat[0] + sum(steps)
