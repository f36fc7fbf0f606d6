"""Generates the case table of marching cubes.

Corner c of a cell is at (c // 4, c // 2 % 2, c % 2), and bit c of a case says that it is inside. Edge 3c + a
runs from corner c along axis a. A row of the table is the number of triangles, and then their vertices: each is
the number of its edge, or 24 + c if it lies on corner c. The first 256 rows give the surface in a cell. Then
come 256 for the cap on each of its sides, in the order -x, +x, -y, +y, -z, +z.
"""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .base import builder

WIDTH = 16
_AXIS_BITS = (4, 2, 1)
_EDGES = 24


def _edge(a: int, b: int) -> int:
    return 3 * min(a, b) + _AXIS_BITS.index(a ^ b)


def _sides() -> Iterator[list[int]]:
    """The corners of each side of the cell, counter-clockwise from outside."""
    for axis, bit in enumerate(_AXIS_BITS):
        u, v = _AXIS_BITS[(axis + 1) % 3], _AXIS_BITS[(axis + 2) % 3]
        yield [0, v, u + v, u]
        yield [bit, bit + u, bit + u + v, bit + v]


def _inside_polygons(case: int, ring: list[int]) -> Iterator[list[int]]:
    """The inside parts of a side. Each is one run of inside corners, so the two cells that share it agree."""
    inside = [case >> corner & 1 for corner in ring]
    if all(inside):
        yield [_EDGES + corner for corner in ring]
    for first in (i for i in range(4) if inside[i] and not inside[i - 1]):
        past = next(i for i in itertools.count(first) if not inside[i % 4])
        corners = [_EDGES + ring[i % 4] for i in range(first, past)]
        yield [_edge(ring[first - 1], ring[first]), *corners, _edge(ring[(past - 1) % 4], ring[past % 4])]


def _cap(case: int, ring: list[int]) -> list[int]:
    fans = (
        (apex, *pair) for apex, *rest in _inside_polygons(case, ring) for pair in itertools.pairwise(rest)
    )
    return [vertex for triangle in fans for vertex in triangle]


def _loops(case: int) -> Iterator[list[int]]:
    """The surface's outlines, which run along the inside polygons of the sides."""
    polygons = (polygon for ring in _sides() for polygon in _inside_polygons(case, ring))
    following = {polygon[0]: polygon[-1] for polygon in polygons if polygon[0] < _EDGES}
    while following:
        loop = [min(following)]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        yield loop


def _triangulate(loop: list[int], on_one_side: set[tuple[int, int]]) -> list[int] | None:
    """Triangles with no diagonal in a side of the cell, where a neighbour or a cap could put the same one."""
    if len(loop) < 3:
        return []
    for apex in sorted(range(1, len(loop) - 1), key=lambda i: abs(2 * i + 1 - len(loop))):
        halves = loop[: apex + 1], loop[apex:]
        if not any(len(half) > 2 and (half[0], half[-1]) in on_one_side for half in halves):
            left, right = (_triangulate(half, on_one_side) for half in halves)
            if left is not None and right is not None:
                return [loop[0], loop[apex], loop[-1], *left, *right]
    return None


@functools.cache
@builder
def cube_cases(device: torch.device) -> Tensor:
    """The table, as (7 · 256, WIDTH) uint8."""
    side_edges = [[_edge(ring[i - 1], ring[i]) for i in range(4)] for ring in _sides()]
    on_one_side = {pair for edges in side_edges for pair in itertools.permutations(edges, 2)}
    rows = []
    for case in range(256):
        edges: list[int] = []
        for loop in _loops(case):
            triangles = _triangulate(loop, on_one_side)
            assert triangles is not None
            edges += triangles
        rows.append(edges)
    rows += [_cap(case, ring) for ring in _sides() for case in range(256)]
    padded = [[len(row) // 3, *row] + [0] * (WIDTH - 1 - len(row)) for row in rows]
    # Under torch.func a new tensor is a wrapper, which the cache must not keep.
    return torch.func.debug_unwrap(torch.tensor(padded, dtype=torch.uint8, device=device))
