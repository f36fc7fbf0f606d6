"""The blocks of arguments that the mesh query ops share, their checks, and how public calls fill them.

An op that may be given no tree builds one on the host, and so waits for the device. Each has a twin,
<name>_prepared, that a MeshSDF calls and that CUDA graphs can hold.
"""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime.argument_blocks import Block, named_tuple
from geomops._runtime.checks import check_exact, check_floating, check_option, check_shape, check_tensor
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.indices import check_integer
from geomops.common.mesh_query import SIGNS, distance_limits
from geomops.common.point_queries import as_points, pair_with_items
from geomops.prepared.topology import as_faces
from geomops.prepared.triangle_tree import MESHES, SIZES


@named_tuple
class Meshes(Block):
    """One or more meshes, with (items, V, 3) vertices.

    `geometry` is only a cache. The kernels compare it with the vertices, and refit if it is stale.
    """

    vertices: Tensor
    faces: Tensor
    tree: Tensor | None
    sizes: list[int]
    geometry: Tensor | None


class _Index(Block):
    index: Tensor | None  # type: ignore[assignment]


@named_tuple
class IndexedMeshes(Meshes, _Index):
    """`index` is the tree that each set of queries meets: item × meshes + mesh. Without it, they take turns."""


class _Points(Block):
    points: Tensor


@named_tuple
class PointQuery(IndexedMeshes, _Points):
    """Sets of (..., P, 3) points, and the meshes that they meet."""


class DistanceOptions(Block):
    """One of SIGNS, and the max_distance on either side of the surface."""

    sign: str
    inside: float
    outside: float


def check_vertices_and_faces(vertices: Tensor, faces: Tensor) -> None:
    check_exact("vertices", vertices, accumulation_dtype(vertices.dtype), "items", "V", 3)
    check_integer("faces", faces)
    check_shape("faces", faces, "F", 3)
    if faces.shape[0] == 0 or vertices.shape[1] == 0:
        raise ValueError(
            f"a mesh needs faces and vertices, got faces {tuple(faces.shape)} on {vertices.shape[1]} vertices"
        )


def check_meshes(a: Meshes, may_build: bool) -> None:
    check_vertices_and_faces(a.vertices, a.faces)
    if not may_build:
        check_tensor("tree", a.tree)
    check_exact("tree", a.tree, torch.int32, "N")
    check_exact("geometry", a.geometry, torch.uint8, "items", "bytes")
    if a.tree is not None and (
        len(a.sizes) != SIZES or a.sizes[MESHES] < 1 or any(not 0 <= n < 2**31 for n in a.sizes)
    ):
        raise ValueError(f"sizes must be the {SIZES} counts that go with tree, got {a.sizes}")


def check_queries(a: IndexedMeshes, name: str, points: Tensor, may_build: bool) -> None:
    check_meshes(a, may_build)
    check_exact(name, points, a.vertices.dtype, ..., "P", 3)
    check_exact("index", a.index, torch.int64, *points.shape[:-2])
    if a.vertices.shape[0] == 0 and points.numel() > 0:
        raise ValueError(f"vertices is an empty batch, but there are {name} to measure from")


def check_distance_options(a: DistanceOptions) -> None:
    check_option("sign", a.sign, SIGNS)
    distance_limits((a.inside, a.outside), signed=True)


def mesh_count(a: Meshes) -> int:
    return 1 if a.tree is None else a.sizes[MESHES]


def set_count(a: PointQuery) -> int:
    """How many sets the kernels take the points as. All that meet the only tree make one."""
    is_one_set = a.index is None and a.vertices.shape[0] * mesh_count(a) == 1
    return 1 if is_one_set else a.points.shape[:-2].numel()


def as_items(vertices: Tensor) -> Tensor:
    """(..., V, 3) vertices as (items, V, 3), in at least float32."""
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, ..., "V", 3)
    vertices = at_least_float32(vertices)
    return vertices.unsqueeze(0) if vertices.dim() == 2 else vertices.flatten(0, -3)


def pair_with_meshes(
    points: Tensor, vertices: Tensor, index: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The points and the index as the ops take them, with their batch shape broadcast with that of the vertices."""
    points = as_points(points, 3, "vertices", vertices)
    batch = vertices.shape[:-2]
    if batch and points.shape[-2 - len(batch) : -2] == batch:
        return points, None
    if batch and points.dim() == 2:
        return points.expand(*batch, -1, -1), None
    return pair_with_items(points, "the meshes", batch, index)


def unprepared_query(points: Tensor, vertices: Tensor, faces: Any) -> PointQuery:
    """The query of a mesh that has no tree yet."""
    items = as_items(vertices)
    points, index = pair_with_meshes(points, vertices)
    if not isinstance(faces, Tensor) or faces.dim() != 2 or faces.shape[1] != 3:
        faces = as_faces(faces, vertices.shape[-2])[0]
    faces = faces.to(vertices.device)
    return PointQuery(points, index, vertices=items, faces=faces, tree=None, sizes=[], geometry=None)
