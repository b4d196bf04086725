"""The constants of a C source: its literals, and its tables, of which none is stored twice."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from rollcast.export.strides import Places, compact, is_affine, transposes

CType = Literal["float", "double", "int8_t", "uint16_t", "uint32_t"]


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
        self, values: Float[np.ndarray, "..."], is_factor: bool = False, many: int = 64
    ) -> tuple[str, Places]:
        """Return the expression for one of the numbers, with {} for its place; and their places.

        Of `many` whole numbers, a count needs no table, and a mask needs a byte for each. That does
        not hold for the factor of a product, where converting them would take as long as the rest.
        """
        values = compact(values)
        if values.size == 1:
            return f"({literal(values.item(), self.real)})", np.zeros(values.shape, int)
        orders = list(transposes(values.shape))
        stored = (o for o in orders if (self.real, values.transpose(o).tobytes()) in self.stored)
        order, c_type, cast = next(stored, None), self.real, ""
        is_whole = np.all((np.abs(values) < 2**24) & (values == np.rint(values)))
        if order is None and is_whole and values.size >= many and not is_factor:
            if is_affine(values.astype(int)):
                return f"({self.real})({{}})", values.astype(int)
            if np.abs(values).max() < 2**7:
                values, c_type, cast = values.astype(int), "int8_t", f"({self.real})"
        if order is None:  # a factor's terms go first, so that the results' axis is contiguous
            order = np.roll(range(values.ndim), int(is_factor)).tolist()
        laid_out = values.transpose(order)
        places = np.arange(values.size).reshape(laid_out.shape).transpose(np.argsort(order))
        return f"{cast}{self.name(laid_out, c_type)}[{{}}]", places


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
