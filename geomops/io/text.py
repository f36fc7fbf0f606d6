"""What the text formats share."""

import codecs
import io
from collections.abc import Iterator


def is_utf16(content: bytes) -> bool:
    return content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def text_lines(content: bytes) -> Iterator[str]:
    """Lines that end in a line feed, whatever ended them. Only names and comments hold more than ASCII."""
    if is_utf16(content):
        raise ValueError("it is UTF-16 text; save it as UTF-8")
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace")


def cut_short(what: str) -> ValueError:
    return ValueError(f"the file is cut short: it ends within its {what}")


def bad_line(number: int, words: list[str], expected: str) -> ValueError:
    return ValueError(f"line {number} must hold {expected}, but it is {' '.join(words)[:80]!r}")
