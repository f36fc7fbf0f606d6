"""What the text formats share."""

import codecs
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def is_utf16(content: bytes) -> bool:
    return content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def text_lines(content: bytes) -> Iterator[str]:
    """The lines, with line feeds for any line ends. Only names and comments go beyond ASCII, and those are unused."""
    if is_utf16(content):
        raise ValueError("it is UTF-16 text; save it as UTF-8")
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig", errors="replace")


def read_table(
    rows: Iterable[str],
    what: str,
    dtype: DTypeLike,
    columns: Sequence[int] | None = None,
    delimiter: str | None = None,
) -> NDArray[Any]:
    """(rows, columns) numbers. `what` names the rows in an error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # The caller reports a table without rows.
            warnings.simplefilter("error", DeprecationWarning)  # Else older NumPy reads 1.5 as the integer 1.
            return np.loadtxt(
                rows, dtype, delimiter=delimiter, usecols=columns, ndmin=2, comments=None, quotechar='"'
            )
    except ValueError as error:
        raise ValueError(f"a number is missing or malformed among its {what}: {error}") from error


def cut_short(what: str) -> ValueError:
    return ValueError(f"the file is cut short: it ends within its {what}")
