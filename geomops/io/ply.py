"""Stanford PLY. A text body is first turned into a binary one of doubles, so that one walk reads both.

No permissively licensed library reads all ordinary files. trimesh and tinyply refuse binary polygons of mixed
sizes, miniply rounds doubles and folds concave quads, happly accepts a cut file, and meshio refuses face colours.
"""

import itertools
import struct
from array import array
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .polygons import Polygons, ranks_in
from .text import cut_short, text_lines

_NAMES = {
    "b": "char int8",
    "B": "uchar uint8",
    "h": "short int16",
    "H": "ushort uint16",
    "i": "int int32",
    "I": "uint uint32",
    "q": "int64",
    "Q": "uint64",
    "e": "float16",
    "f": "float float32",
    "d": "double float64",
}
_CODES = {name: code for code, names in _NAMES.items() for name in names.split()}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}


class Property(NamedTuple):
    name: str
    value: struct.Struct
    length: struct.Struct | None  # The type of the count before a list.


class Element(NamedTuple):
    name: str
    rows: int
    properties: list[Property]


class Column(NamedTuple):
    """The values of one property, row after row, and how many each row holds."""

    values: NDArray[Any]
    lengths: NDArray[Any]


def _split(content: bytes) -> tuple[list[list[str]], bytes]:
    """The words of each line of the header, and the body."""
    end = min((at for eol in (b"\n", b"\r") if (at := content.find(eol + b"end_header")) >= 0), default=None)
    header = [line.split() for line in text_lines(content[:end] if end else content[:64])]
    if not header or [word.lower() for word in header[0]] != ["ply"]:
        raise ValueError("its first line is not 'ply'")
    if end is None:
        raise cut_short("header, or that has no end_header")
    rest = content[end + len(b"\nend_header") :].lstrip(b" \t")
    # After a header whose lines end in a bare carriage return, a line feed is the body's first byte.
    return header, rest[2 if rest.startswith(b"\r\n") and content[end] != ord("\r") else 1 :]


def _read_header(header: list[list[str]]) -> tuple[list[Element], bool]:
    """The elements, and whether the body is text."""
    form = next((words[1].lower() for words in header if len(words) > 1 and words[0] == "format"), None)
    if form not in _BYTE_ORDERS:
        raise ValueError(f"its format must be one of {', '.join(_BYTE_ORDERS)}; got {form}")

    def layout(name: str) -> struct.Struct:
        code = _CODES[name]
        return struct.Struct(_BYTE_ORDERS[form] + ("d" if form == "ascii" else code))

    elements: list[Element] = []
    for number, words in enumerate(header, 1):
        match words:
            case ["element", name, rows] if rows.isdecimal():
                elements.append(Element(name=name, rows=int(rows), properties=[]))
            case ["property", "list", length, value, name] if elements and {length, value} <= _CODES.keys():
                elements[-1].properties.append(
                    Property(name=name, value=layout(value), length=layout(length))
                )
            case ["property", value, name, *_] if elements and value in _CODES:
                elements[-1].properties.append(Property(name=name, value=layout(value), length=None))
            case ["element" | "property", *_]:
                raise ValueError(f"line {number} has an unknown type or no count: {' '.join(words)[:80]!r}")
    return elements, form == "ascii"


def declares_faces(content: bytes) -> bool:
    elements, _ = _read_header(_split(content)[0])
    return any(element.rows for element in elements if element.name in ("face", "tristrips"))


def _walk(body: bytes, at: int, element: Element, rows: int) -> tuple[NDArray[Any], NDArray[Any], int]:
    """The start and length of each value in these rows, both (rows, properties), and the end of the last."""
    starts, lengths = array("q"), array("q")
    for _ in range(rows):
        for _, value, length in element.properties:
            count = 1
            if length is not None and at + length.size <= len(body):
                (count,) = length.unpack_from(body, at)
                if count < 0 or count % 1:
                    raise ValueError(f"a list in its element {element.name!r} has the length {count}")
            at += length.size if length else 0
            starts.append(at)
            at += int(count) * value.size
            if at > len(body):
                raise cut_short(f"{element.rows} {element.name} rows")
            lengths.append(int(count))
    return np.reshape(starts, (rows, -1)), np.reshape(lengths, (rows, -1)), at


def _gather(body: bytes, dtype: str, places: NDArray[Any]) -> NDArray[Any]:
    at_every_byte = np.ndarray(len(body) - np.dtype(dtype).itemsize + 1, dtype, body, strides=(1,))
    return at_every_byte[places]


def _read_element(
    body: bytes, at: int, element: Element, wanted: Container[str]
) -> tuple[dict[str, Column], int]:
    """The element's wanted columns, and where it ends. Rows are walked one by one only if their lengths differ."""
    starts, lengths, end = _walk(body, at, element, 1)
    stride, end = end - at, at + (end - at) * element.rows
    rows: Any = stride * np.arange(element.rows) if end <= len(body) else None
    if rows is None or any(
        length and (_gather(body, length.format, rows + (starts[0, k] - length.size)) != lengths[0, k]).any()
        for k, (_, _, length) in enumerate(element.properties)
    ):
        rows, (starts, lengths, end) = 0, _walk(body, at, element, element.rows)
    columns = {}
    for k, (name, value, _) in enumerate(element.properties):
        if name in wanted:
            sizes = np.broadcast_to(lengths[:, k], element.rows)
            places = np.repeat(starts[:, k] + rows, sizes) + value.size * ranks_in(sizes)
            columns[name] = Column(values=_gather(body, value.format, places), lengths=sizes)
    return columns, end


def read_columns(content: bytes, wanted: Container[str]) -> dict[str, dict[str, Column]]:
    """The wanted properties of each element that has rows."""
    header, body = _split(content)
    elements, is_text = _read_header(header)
    if is_text:
        words = itertools.chain.from_iterable(map(str.split, text_lines(body.rstrip(b"\0"))))
        body = np.fromiter(map(float, words), np.float64).tobytes()
    columns, at = {}, 0
    for element in elements:
        if element.rows and element.properties:
            columns[element.name], at = _read_element(body, at, element, wanted)
    if at < len(body) and (is_text or body[at:].strip(b"\0\r\n ")):
        raise ValueError("it holds more data than its header declares")
    return columns


def vertex_table(elements: dict[str, dict[str, Column]], names: Sequence[str]) -> NDArray[Any] | None:
    """These properties of the vertices side by side, or None if one is missing."""
    columns = elements.get("vertex", {})
    if not columns.keys() >= set(names):
        return None
    return np.stack([columns[name].values for name in names], 1, dtype=np.float64)


def read_ply(content: bytes) -> Polygons:
    columns = read_columns(content, ("x", "y", "z", "vertex_indices", "vertex_index"))
    if "tristrips" in columns:
        raise ValueError("its faces are triangle strips (tristrips), which are not read; export triangles")
    if "face" not in columns:
        raise ValueError("it holds no faces")
    faces = columns["face"].get("vertex_indices") or columns["face"].get("vertex_index")
    vertices = vertex_table(columns, "xyz")
    if faces is None or vertices is None:
        raise ValueError("it needs a vertex element with x, y and z, and a face element with vertex_indices")
    if faces.values.dtype.kind == "f" and not (faces.values % 1 == 0).all():
        raise ValueError("a face holds an index that is not a whole number")
    return Polygons(vertices=vertices, corners=faces.values.astype(np.int64), sizes=faces.lengths)
