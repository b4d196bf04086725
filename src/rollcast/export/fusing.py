"""Joins a chain of elementwise nodes into one, so that C has one loop and one array for it."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rollcast.export.program import Cells, Kind, Node, every_node, sources, used_by
from rollcast.export.strides import compact


class Link(NamedTuple):
    """One operation of a chain. Its arguments are places among the operands and then the links."""

    kind: Kind
    arguments: list[int]


def fused(
    nodes: dict[int, Node], kept: set[int], joins: Callable[[Node], bool]
) -> tuple[dict[int, Node], dict[int, list[Link]]]:
    """Return the nodes that are left, and the chain of each that `joins` accepts.

    Such a node then has the operands of its whole chain. The results in `kept` stay.
    """
    readers: dict[int, set[int]] = defaultdict(set)
    for number, node in nodes.items():
        for _, part in every_node({number: node}):
            for source in used_by(part):
                readers[source].add(number)
    left = dict(nodes)
    chains: dict[int, list[Link]] = {}
    free = {number for number, node in nodes.items() if joins(node)} - kept
    for number, node in reversed(nodes.items()):
        if node.loop:
            body, inner = fused(node.loop.body, used_by(node), joins)
            left[number] = node._replace(loop=node.loop._replace(body=body))
            chains |= inner
        elif number in left and joins(node):
            members, operands, chains[number] = _chain(number, nodes, free, readers)
            left[number] = node._replace(operands=tuple(map(compact, operands)))
            for member in members - {number}:
                del left[member]
    return left, chains


def _chain(
    last: int, nodes: dict[int, Node], free: set[int], readers: dict[int, set[int]]
) -> tuple[set[int], list[Cells], list[Link]]:
    """Return the nodes that are computed in the loop of the `last`, their operands and the links.

    A node joins if only the chain reads it, in one way, and each of its elements at most once.
    """
    shape = nodes[last].shape
    read = {last: [np.broadcast_to(cells, shape) for cells in nodes[last].operands]}
    leaves = {cells.tobytes(): cells for cells in read[last]}
    joined: dict[bytes, int] = {}
    number = last
    while number := max((n for n in sources(leaves.values()) & free if n < number), default=0):
        cells, *others = (cells for cells in leaves.values() if (cells["node"] == number).any())
        is_one_to_one = np.ptp(cells["node"]) == 0 and len(np.unique(cells["index"])) == cells.size
        if others or not is_one_to_one or not readers[number] <= read.keys():
            continue
        node = nodes[number]
        whole = (np.broadcast_to(operand, node.shape).ravel() for operand in node.operands)
        read[number] = [operand[cells["index"]] for operand in whole]
        joined[cells.tobytes()] = number
        del leaves[cells.tobytes()]
        leaves |= {operand.tobytes(): operand for operand in read[number]}
    order = sorted(read)
    places = {key: place for place, key in enumerate(leaves)}
    places |= {key: len(leaves) + order.index(number) for key, number in joined.items()}
    links = [Link(nodes[n].kind, [places[cells.tobytes()] for cells in read[n]]) for n in order]
    return set(read), list(leaves.values()), links
