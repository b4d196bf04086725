"""Text files in the encodings that users' programs save."""

import chardet

# Left to choose among all encodings, a detector may take "°C" for a Chinese character.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def as_utf8(content: bytes) -> bytes:
    telling = 1000 if content.isascii() else len(content)  # bytes
    found = chardet.detect(content, max_bytes=telling, include_encodings=_ENCODINGS)
    encoding = found["encoding"] or "utf-8-sig"
    return content if encoding == "utf-8" else content.decode(encoding, "replace").encode()
