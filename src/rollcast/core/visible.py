"""Names from a user's files, made safe to show."""

import re

# Controls but for tab and newline, marks that reorder or break a line, and what XML forbids.
_HIDDEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def visible(text: str) -> str:
    """Characters that a terminal would obey, or an SVG not hold, are spelt as Python does."""
    return _HIDDEN.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
