"""Wavefront OBJ, as tables for `np.loadtxt`.

Of the mesh libraries, only tinyobjloader keeps polygons, unused vertices and relative indices, and it reads `nan`,
`0,5` and a missing coordinate as 0.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .polygons import Polygons
from .text import cut_short, read_table, text_lines


class Statements:
    """The text and line number of each vertex, normal and face. A backslash after one continues it."""

    def __init__(self, content: bytes) -> None:
        self.rows: dict[str, list[str]] = {"v": [], "vn": [], "f": []}
        self.numbers: dict[str, list[int]] = {keyword: [] for keyword in self.rows}
        sizes, continued = [], ""
        for number, line in enumerate(text_lines(content), 1):
            statement, continued = continued + line.partition("#")[0], ""
            words = statement.split()
            if not words or words[0] not in self.rows:
                continue
            if words[-1][-1] == "\\" or (len(words) < 4 and line[-1] != "\n"):
                continued = statement.rstrip().removesuffix("\\") + " "
                continue
            self.rows[words[0]].append(statement)
            self.numbers[words[0]].append(number)
            if words[0] == "f":
                sizes.append(len(words) - 1)
        if continued:
            raise cut_short(f"line {number}")
        self.sizes = np.array(sizes, np.int64)

    def coordinates(self, keyword: str) -> NDArray[Any]:
        return read_table(self.rows[keyword], f"{keyword} lines", np.float64, range(1, 4))

    def corners(self) -> Iterator[str]:
        return itertools.chain.from_iterable(row.split()[1:] for row in self.rows["f"])

    def indices(self, keyword: str, mask: Any = ...) -> NDArray[Any]:
        """The "v" or "vn" of each corner, or of those in `mask`, counted from 0."""
        words = self.corners() if mask is ... else itertools.compress(self.corners(), mask)
        given = read_table(words, "face corners", np.int64, [0 if keyword == "v" else 2], "/")[:, 0]
        if not given.all():
            raise ValueError("a face holds the index 0, but OBJ indices count from 1")
        earlier = np.repeat(np.searchsorted(self.numbers[keyword], self.numbers["f"]), self.sizes)[mask]
        indices = given + np.where(given > 0, -1, earlier)
        if (indices < 0).any():
            raise ValueError(
                f"the relative index {given[indices.argmin()]} counts back past the first {keyword}"
            )
        return indices


def read_obj(content: bytes) -> Polygons:
    found = Statements(content)
    return Polygons(vertices=found.coordinates("v"), corners=found.indices("v"), sizes=found.sizes)
