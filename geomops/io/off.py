"""Geomview's OFF, with or without colours, normals and texture coordinates."""

from array import array
from collections.abc import Iterator

import numpy as np

from .polygons import Polygons
from .text import bad_line, cut_short, text_lines

Rows = Iterator[tuple[int, list[str]]]  # The number and words of each line that has any.


def _read_counts(rows: Rows) -> tuple[int, int]:
    number, words = next(rows, (1, []))
    prefix, keyword, rest = " ".join(words).partition("OFF")
    if not keyword or prefix.strip("STCN") or "BINARY" in rest:
        raise bad_line(number, words, "OFF (binary, 4OFF and nOFF files are not read)")
    if rest:  # ModelNet writes the counts straight after the keyword.
        words = rest.split()
    else:
        number, words = next(rows, (number + 1, []))
    if len(words) < 2 or not all(word.isdecimal() for word in words[:2]):
        raise bad_line(number, words, "the numbers of vertices and faces")
    return int(words[0]), int(words[1])


def read_off(content: bytes) -> Polygons:
    lines = enumerate(text_lines(content), 1)
    rows = ((number, words) for number, line in lines if (words := line.partition("#")[0].split()))
    vertex_count, face_count = _read_counts(rows)
    coordinates, corners, sizes = array("d"), array("q"), array("q")
    for row in range(vertex_count + face_count):
        number, words = next(rows, (0, []))
        is_vertex = row < vertex_count
        try:
            if is_vertex:
                x, y, z = words[:3]
                coordinates.extend((float(x), float(y), float(z)))
            else:
                sizes.append(int(words[0]))
                if not 0 <= sizes[-1] < len(words):
                    raise ValueError
                corners.extend(map(int, words[1 : 1 + sizes[-1]]))
        except (ValueError, IndexError, OverflowError):
            if next(rows, None) is None:
                raise cut_short(f"{vertex_count} vertices" if is_vertex else f"{face_count} faces") from None
            expected = (
                "three coordinates with decimal points" if is_vertex else "a count and that many indices"
            )
            raise bad_line(number, words, expected) from None
    return Polygons(
        vertices=np.reshape(coordinates, (-1, 3)), corners=np.asarray(corners), sizes=np.asarray(sizes)
    )
