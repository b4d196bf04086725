"""The constants of a C source: its literals, and its tables, of which none is stored twice."""

from math import prod
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from rollcast.export.strides import Places, compact, is_affine, transposes

CType = Literal["float", "double", "uint8_t", "uint16_t", "uint32_t"]


class Table(NamedTuple):
    """A constant array in the C source."""

    c_type: CType
    name: str
    entries: list[str]


class Tables:
    """Collects the tables of a source whose arithmetic is in the type `real`."""

    def __init__(self, real: CType) -> None:
        self.real = real
        self.stored: dict[tuple[CType, bytes], Table] = {}

    def name(self, values: Shaped[np.ndarray, "..."], c_type: CType) -> str:
        """Return the name of a table that holds the values."""
        key = (c_type, values.tobytes())
        if key not in self.stored:
            entries = [literal(value, c_type) for value in values.flat]
            self.stored[key] = Table(c_type, f"k{len(self.stored)}", entries)
        return self.stored[key].name

    def places(self, places: Places) -> str:
        """Return the name of a table of places."""
        return self.name(places.astype(int), "uint16_t" if places.max() < 2**16 else "uint32_t")

    def numbers(
        self, values: Float[np.ndarray, "..."], packs: bool, terms_first: bool, many: int = 128
    ) -> tuple[str, Places]:
        """Return the expression for one of the numbers, with {} for its place; and their places.

        Args:
            values: The numbers, which may be stored already in another order of their axes.
            packs: Whether a count may have no table, and a matrix with few different numbers, such
                as a mask, a byte for each.
            terms_first: Whether a new table has the last axis first, as suits a product.
            many: The fewest numbers that are packed.
        """
        values = compact(values)
        if values.size == 1:
            return f"({literal(values.item(), self.real)})", np.zeros(values.shape, int)
        for order in transposes(values.shape):
            if table := self.stored.get((self.real, values.transpose(order).tobytes())):
                return f"{table.name}[{{}}]", _places_in(values.shape, order)
        order = np.roll(range(values.ndim), int(terms_first)).tolist()
        laid_out, places = values.transpose(order), _places_in(values.shape, order)
        if packs and values.size >= many:
            is_whole = np.all((np.abs(values) < 2**24) & (values == np.rint(values)))
            if is_whole and is_affine(values.astype(int)):
                return f"({self.real})({{}})", values.astype(int)
            different, codes = np.unique(laid_out, return_inverse=True)
            if len(different) <= min(2**8, values.size // 8):
                names = self.name(different, self.real), self.name(codes, "uint8_t")
                return "{}[{}[{{}}]]".format(*names), places
        return f"{self.name(laid_out, self.real)}[{{}}]", places


def _places_in(shape: tuple[int, ...], order: list[int]) -> Places:
    """Return where each element of an array lies in a table that has its axes in this order."""
    places = np.arange(prod(shape)).reshape([shape[axis] for axis in order])
    return places.transpose(np.argsort(order))


def literal(value: float, c_type: CType = "double") -> str:
    """Return a number as C writes it."""
    if c_type not in ("float", "double"):
        return str(value)
    number = np.float32(value) if c_type == "float" else np.float64(value)
    if np.isnan(number):
        return "NAN"
    if np.isinf(number):
        return "-INFINITY" if number < 0 else "INFINITY"
    return f"{number!s}f" if c_type == "float" else str(number)
