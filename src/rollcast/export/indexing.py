"""The rules for reading and writing an array at indices, which may themselves depend on an input.

JAX has four primitives for this. Each rule first finds the places that are read or written, as
positions in the flattened array. An index that is out of bounds gets the place just past the end.
"""

from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from rollcast.export.jaxprs import shape_of
from rollcast.export.program import Builder, Cells, Elementwise, cells_of, is_number


def gather(builder: Builder, equation: JaxprEqn, array: Cells, indices: Cells) -> Cells:
    """Return `array[indices]`."""
    params = equation.params
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    axes, window = params["dimension_numbers"], params["slice_sizes"]
    places = _places(builder, array.shape, indices, axes, window, clips=not fills)
    past_the_end = [params["fill_value"]] if fills else []
    return builder.take(np.append(array, cells_of(np.array(past_the_end))), places)


def dynamic_slice(builder: Builder, equation: JaxprEqn, array: Cells, *starts: Cells) -> Cells:
    places = _window_places(builder, array.shape, starts, shape_of(equation.outvars[0]))
    return builder.take(array.ravel(), places)


def scatter(
    combine: Elementwise | None,
    builder: Builder,
    equation: JaxprEqn,
    array: Cells,
    indices: Cells,
    updates: Cells,
) -> Cells:
    """Return `array.at[indices].set(updates)`; or, given `combine`, such as `.add(updates)`.

    It writes the places that a gather with the same indices would read.
    """
    own = equation.params["dimension_numbers"]
    axes = lax.GatherDimensionNumbers(
        offset_dims=own.update_window_dims,
        collapsed_slice_dims=own.inserted_window_dims,
        start_index_map=own.scatter_dims_to_operand_dims,
        operand_batching_dims=own.operand_batching_dims,
        start_indices_batching_dims=own.scatter_indices_batching_dims,
    )
    window = [updates.shape[axis] for axis in own.update_window_dims]
    for axis in sorted([*own.inserted_window_dims, *own.operand_batching_dims]):
        window.insert(axis, 1)
    clips = equation.params["mode"] == lax.GatherScatterMode.CLIP
    places = _places(builder, array.shape, indices, axes, window, clips)
    last = range(-len(own.update_window_dims), 0)
    size = int(np.prod(window))
    places, updates = (
        np.moveaxis(cells, own.update_window_dims, last).reshape(-1, size)
        for cells in (places, updates)
    )
    return _write(builder, array, places, updates, combine)


def dynamic_update_slice(
    builder: Builder, equation: JaxprEqn, array: Cells, update: Cells, *starts: Cells
) -> Cells:
    places = _window_places(builder, array.shape, starts, update.shape)
    return _write(builder, array, places.reshape(1, -1), update.reshape(1, -1), combine=None)


def _window_places(
    builder: Builder, shape: tuple[int, ...], starts: Sequence[Cells], window: Sequence[int]
) -> Cells:
    """Return the places of one window, which is moved as far as it takes to fit in the array."""
    every_axis = tuple(range(len(shape)))
    axes = lax.GatherDimensionNumbers(every_axis, (), every_axis)
    return _places(builder, shape, np.stack(starts), axes, window, clips=True)


def _places(
    builder: Builder,
    shape: tuple[int, ...],
    indices: Cells,
    axes: lax.GatherDimensionNumbers,
    window: Sequence[int],
    clips: bool,
) -> Cells:
    """Return the place that each element of a gather's result comes from.

    JAX finds them, by gathering from an array that holds its own places. If the indices vary, it
    does so for indices of 0, and the program adds Σ index × stride when it runs.
    """
    size = int(np.prod(shape))
    own_places = np.arange(size, dtype=np.int32).reshape(shape)
    known = indices["number"] if is_number(indices) else np.zeros(indices.shape)
    mode = "clip" if clips else "fill"
    found = lax.gather(own_places, known.astype(np.int32), axes, window, mode=mode, fill_value=size)
    places = cells_of(np.asarray(found))
    if is_number(indices):
        return places
    op = builder.elementwise
    for column, axis in enumerate(axes.start_index_map):
        index = np.expand_dims(indices[..., column], axes.offset_dims)
        clipped = op("min", op("max", index, 0), shape[axis] - window[axis])
        stride = int(np.prod(shape[axis + 1 :]))
        places = op("add", places, op("mul", clipped, stride))
        if not clips:
            places = op("select", op("eq", index, clipped), op("min", places, size), size)
    return places


def _write(
    builder: Builder, array: Cells, places: Cells, updates: Cells, combine: Elementwise | None
) -> Cells:
    """Return the array after the updates, which are made in order. Each row is one window."""

    def updated(old: Cells, new: Cells) -> Cells:
        return new if combine is None else builder.elementwise(combine, old, new)

    result = array.flatten()
    if not is_number(places):
        for window, update in zip(places, updates, strict=True):
            old = builder.take(np.append(result, cells_of(0)), window)
            result = builder.put(result, window, updated(old, update))
        return result
    known, updates = places["number"].astype(int).ravel(), updates.ravel()
    waiting = np.flatnonzero(known < result.size)
    while len(waiting):  # in each round, a place takes the first of the updates that wait for it
        targets, firsts = np.unique(known[waiting], return_index=True)
        result[targets] = updated(result[targets], updates[waiting[firsts]])
        waiting = np.delete(waiting, firsts)
    return result
