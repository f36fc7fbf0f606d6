"""What every reader returns, and how its polygons become triangles."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from geomops._runtime.optional import optional_module

MOST_CONCAVE_CORNERS = 20_000  # Ear clipping takes quadratic time.


class Polygons(NamedTuple):
    vertices: NDArray[Any]  # (V, 3)
    corners: NDArray[Any]  # The vertex indices of one polygon after another.
    sizes: NDArray[Any]  # How many corners each polygon has.

    @classmethod
    def from_triangles(cls, vertices: NDArray[Any], faces: NDArray[Any]) -> "Polygons":
        return cls(vertices=vertices, corners=faces.ravel(), sizes=np.full(len(faces), 3))


def starts_of(sizes: NDArray[Any]) -> NDArray[Any]:
    return np.cumsum(sizes) - sizes


def ranks_in(sizes: NDArray[Any]) -> NDArray[Any]:
    """0, 1, ... up to each size in turn."""
    return np.arange(sizes.sum()) - np.repeat(starts_of(sizes), sizes)


def _clip_ears(points: NDArray[Any], normal: NDArray[Any]) -> NDArray[Any]:
    """The triangles of one polygon, as numbers of its corners, wound as it is."""
    if len(points) > MOST_CONCAVE_CORNERS:
        raise ValueError(
            f"a concave polygon has {len(points):,} corners; the limit is {MOST_CONCAVE_CORNERS:,}"
        )
    earcut = optional_module("mapbox_earcut", "a file with concave polygons")
    outline = np.ascontiguousarray(np.delete(points - points[0], np.abs(normal).argmax(), axis=1))
    ears = earcut.triangulate_float64(outline, np.array([len(points)], np.uint32))
    return np.sort(ears.reshape(-1, 3), axis=1)


def triangulate(polygons: Polygons) -> NDArray[Any]:
    """(F, 3) triangles, polygon by polygon. Polygons of under three corners have no area, and give none.

    A polygon becomes a fan from its first corner, unless a triangle of that fan faces against the polygon.
    """
    vertices, corners, sizes = polygons
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    starts, sizes = starts_of(sizes)[sizes > 2], sizes[sizes > 2]
    counts = sizes - 2
    first_faces, hubs = starts_of(counts), np.repeat(starts, counts)
    spokes = hubs + ranks_in(counts)
    faces = corners[np.stack([hubs, spokes + 1, spokes + 2], axis=1)]

    areas = np.cross(*(vertices[faces[:, k]] - vertices[faces[:, 0]] for k in (1, 2)))
    normals = np.add.reduceat(areas, first_faces)
    facing = np.einsum("ij,ij->i", areas, np.repeat(normals, counts, axis=0))
    is_folded = (np.minimum.reduceat(facing, first_faces) <= 0) & normals.any(axis=1)

    quads = is_folded & (sizes == 4)
    other_diagonal = corners[starts[quads, None, None] + [[0, 1, 3], [1, 2, 3]]]
    faces[first_faces[quads, None] + [0, 1]] = other_diagonal
    is_kept = np.ones(len(faces), bool)
    for i in np.flatnonzero(is_folded & (sizes > 4)):
        ring = corners[starts[i] : starts[i] + sizes[i]]
        ears = ring[_clip_ears(vertices[ring], normals[i])]
        faces[first_faces[i] : first_faces[i] + len(ears)] = ears
        is_kept[first_faces[i] + len(ears) : first_faces[i] + counts[i]] = False
    return faces[is_kept]
