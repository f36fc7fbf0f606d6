"""Wavefront OBJ: its positions and faces, and nothing else."""

from array import array
from collections.abc import Iterator

import numpy as np

from .polygons import Polygons
from .text import bad_line, cut_short, text_lines

_EXPECTED = {"v": "three coordinates with decimal points", "f": "whole numbers as indices"}


def _statements(content: bytes) -> Iterator[tuple[int, list[str]]]:
    """The line number and words of each vertex and face. A backslash after one continues it."""
    words: list[str] = []
    for number, line in enumerate(text_lines(content), 1):
        statement = line.partition("#")[0].rstrip()
        words += statement.removesuffix("\\").split()
        if words and words[0] in _EXPECTED:
            is_continued = statement.endswith("\\")
            if not line.endswith("\n") and (is_continued or len(words) < 4):
                raise cut_short(f"line {number}")
            if is_continued:
                continue
            yield number, words
        words = []
    if words:
        raise cut_short(f"line {number}")


def read_obj(content: bytes) -> Polygons:
    coordinates, indices, sizes, vertices_before = array("d"), array("q"), array("q"), array("q")
    for number, words in _statements(content):
        try:
            if words[0] == "v":
                x, y, z = words[1:4]
                coordinates.extend((float(x), float(y), float(z)))
            else:
                indices.extend([int(word.partition("/")[0]) for word in words[1:]])
                sizes.append(len(words) - 1)
                vertices_before.append(len(coordinates) // 3)
        except (ValueError, OverflowError):
            raise bad_line(number, words, _EXPECTED[words[0]]) from None
    given = np.asarray(indices)
    if not given.all():
        raise ValueError("a face holds the index 0, but OBJ indices count from 1")
    corners = given + np.where(given > 0, -1, np.repeat(vertices_before, sizes))
    if (corners < 0).any():
        raise ValueError(f"the relative index {given[corners.argmin()]} counts back past the first vertex")
    return Polygons(vertices=np.reshape(coordinates, (-1, 3)), corners=corners, sizes=np.asarray(sizes))
