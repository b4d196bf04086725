"""Gives each result its places in one array. Results that are never needed together share them."""

import numpy as np
from jaxtyping import Int

from rollcast.export.program import Node, every_node, used_by

SMALL = 64  # the most elements of a result that goes at the front


def allocated(
    nodes: dict[int, Node], stored: set[int], outputs: set[int]
) -> tuple[Int[np.ndarray, " node"], int]:
    """Return the start of each result that is `stored`, and the length of the array.

    Each takes the first gap that fits. The small ones go first, since a microcontroller reaches a
    near address with less code. Then come the largest, which leaves the fewest gaps.
    """
    sizes = {number: node.size for number, node in every_node(nodes) if number in stored}
    starts, stops, firsts, lasts = np.zeros((4, max(sizes) + 1), int)
    for number, (first, last) in _lifetimes(nodes, outputs).items():
        if number in sizes:
            firsts[number], lasts[number] = first, last
    for number in sorted(sizes, key=lambda number: (sizes[number] > SMALL, -sizes[number])):
        meets = (stops > 0) & (firsts <= lasts[number]) & (lasts >= firsts[number])
        start = 0
        for taken, stop in sorted(zip(starts[meets], stops[meets], strict=True)):
            if taken - start >= sizes[number]:
                break
            start = max(start, stop)
        starts[number], stops[number] = start, start + sizes[number]
    return starts, int(stops.max())


def _lifetimes(nodes: dict[int, Node], outputs: set[int]) -> dict[int, tuple[int, int]]:
    """Return when each result is written, and when it is last read."""
    firsts, lasts = {}, {}
    for time, (number, node) in enumerate(every_node(nodes), 1):
        firsts[number] = lasts[number] = 0 if node.kind == "input" else time  # loaded together
        body = dict(every_node(node.loop.body)) if node.loop else {}
        # What a body reads from outside it must last through every step.
        from_outside = {source for part in body.values() for source in used_by(part)} - body.keys()
        lasts |= dict.fromkeys(used_by(node) | from_outside, time)
    lasts |= dict.fromkeys(outputs, len(firsts) + 1)
    return {number: (first, lasts[number]) for number, first in firsts.items()}
