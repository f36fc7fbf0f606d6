"""What the mesh query ops share: their first seven arguments, the refit, and the scatter of gradients.

They take `vertices` as (items, V, 3), and `index` says which tree each set of points meets: item × meshes
+ mesh. `geometry` is only a cache. The kernels compare it with the vertices, and refit if it is stale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import native
from .._runtime.checks import (
    accumulation_dtype,
    as_dtype,
    at_least_float32,
    check_exact,
    check_floating,
    check_integer,
    check_shape,
)
from .._runtime.layout import contiguous, new_tensor
from .._runtime.op import Op, Spec, Tensors
from ..prepared.topology import as_faces
from ..prepared.triangle_tree import MESHES, SIZES, TriangleTree, face_orientations
from ..reference.winding_number import first_mesh_orientation
from .point_queries import as_points, pair_with_items


def _check_vertices_and_faces(a: Any) -> None:
    check_exact("vertices", a.vertices, accumulation_dtype(a.vertices.dtype), "items", "V", 3)
    check_integer("faces", a.faces)
    check_shape("faces", a.faces, "F", 3)
    if a.faces.shape[0] == 0 or a.vertices.shape[1] == 0:
        raise ValueError(
            f"a mesh needs faces and vertices, got faces {tuple(a.faces.shape)} on {a.vertices.shape[1]} vertices"
        )


def check_mesh(a: Any) -> None:
    _check_vertices_and_faces(a)
    check_exact("tree", a.tree, torch.int32, "N")
    check_exact("geometry", a.geometry, torch.uint8, "items", "bytes")
    if a.tree is not None and (
        len(a.sizes) != SIZES or a.sizes[MESHES] < 1 or any(not 0 <= n < 2**31 for n in a.sizes)
    ):
        raise ValueError(f"sizes must be the {SIZES} counts that go with tree, got {a.sizes}")


def check_queries(a: Any) -> None:
    check_mesh(a)
    check_exact("points", a.points, a.vertices.dtype, ..., "P", 3)
    check_exact("index", a.index, torch.int64, *a.points.shape[:-2])
    if a.vertices.shape[0] == 0 and a.points.numel() > 0:
        raise ValueError("vertices is an empty batch, but there are points to measure")


def mesh_count(a: Any) -> int:
    return 1 if a.tree is None else a.sizes[MESHES]


def structure_of(a: Any) -> tuple[Any, ...]:
    """vertices, faces, tree and sizes for a kernel. Without a tree, one is built on the first item."""
    if a.tree is None:
        built = TriangleTree([(a.vertices[0], a.faces)])
        return a.vertices.contiguous(), built.faces, built.data, built.sizes
    return *contiguous(a.vertices, as_dtype(a.faces, torch.int32), a.tree), a.sizes


def refit(structure: Sequence[Any], cached: Tensor | None = None) -> tuple[Any, ...]:
    """The arguments that every query kernel starts with: the structure, then fitted, cached and stale."""
    vertices = structure[0]
    shape = vertices.shape[0], native.run_native("mesh_geometry_bytes", *structure)
    if cached is not None and (cached.shape != shape or not cached.is_contiguous()):
        cached = None
    geometry = (
        new_tensor(vertices, shape, torch.uint8),
        cached,
        new_tensor(vertices, (1,), torch.int32).zero_(),
    )
    native.run_native("mesh_refit", *structure, *geometry)
    return *structure, *geometry


def scatter_triples(values: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    """Sums (..., 3) values into rows of a tensor shaped as `like`, repeatably in deterministic mode."""
    total = like.new_empty(like.shape)
    if native.on_gpu(values):
        total.view(-1, 3).zero_().index_add_(0, rows.view(-1), values.view(-1, 3))
    else:
        native.run_cpu("scatter_triples", values, rows, total)
    return total


def item_and_mesh(a: Any) -> tuple[Tensor, Tensor]:
    """For formulas: which vertices and which mesh each set of points meets."""
    index = a.faces.new_zeros((), dtype=torch.int64) if a.index is None else a.index
    return index // mesh_count(a), index % mesh_count(a)


class _MeshArguments(NamedTuple):
    vertices: Tensor
    faces: Tensor


class _FaceOrientation(Op[_MeshArguments]):
    """The repair of a mesh that has no tree. As an op, it can stand in a traced formula."""

    name = "face_orientation"
    Arguments = _MeshArguments

    def describe(self, a: _MeshArguments) -> Sequence[Spec]:
        _check_vertices_and_faces(a)
        return (((a.faces.shape[0],), torch.int64),)

    def forward(self, a: _MeshArguments, results: Tensors) -> None:
        results[0].fill_(1)
        if len(a.vertices) > 0:
            tree = TriangleTree([(a.vertices[0], a.faces)])
            results[0].copy_(face_orientations(tree.data, tree.sizes, len(a.faces))[0])

    def formula(self, a: _MeshArguments, notes: Tensors) -> Tensors:
        return (first_mesh_orientation(a.vertices, a.faces.long()),)


_face_orientation = _FaceOrientation()


def orientations(a: Any) -> tuple[Tensor, Tensor]:
    """For formulas: each face's repaired orientation, and its mesh."""
    if a.tree is None:
        return _face_orientation(a.vertices.detach(), a.faces)[0], torch.zeros_like(a.faces[:, 0])
    return face_orientations(a.tree, a.sizes, a.faces.shape[0])


def as_items(vertices: Tensor) -> Tensor:
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, ..., "V", 3)
    vertices = at_least_float32(vertices)
    return vertices.unsqueeze(0) if vertices.dim() == 2 else vertices.flatten(0, -3)


def query_arguments(
    points: Tensor, vertices: Tensor, index: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """points, index and vertices as the ops take them, with the batch shapes broadcast."""
    items = as_items(vertices)
    points = as_points(points, 3, "vertices", vertices)
    return *pair_with_items(points, "the meshes", vertices.shape[:-2], index), items


def unprepared_arguments(points: Tensor, vertices: Tensor, faces: Any) -> tuple[Any, ...]:
    """The first seven arguments for a mesh that has no tree yet."""
    queries = query_arguments(points, vertices)
    if not isinstance(faces, Tensor) or faces.dim() != 2 or faces.shape[1] != 3:
        faces = as_faces(faces, vertices.shape[-2])[0]
    return *queries, faces.to(vertices.device), None, [], None
