"""What the mesh query ops share: their first seven arguments, the refit, and the scatter of gradients.

They take `vertices` as (items, V, 3), and `index` says which tree each set of points meets: item × meshes
+ mesh. Without it, the sets take the trees in turn. `geometry` is only a cache. The kernels compare it with
the vertices, and refit if it is stale.

An op that may be given no tree builds one on the host, and so waits for the device. Each has a twin,
<name>_prepared, that a MeshSDF calls and that CUDA graphs can hold.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating, check_shape, check_tensor
from geomops._runtime.dtypes import accumulation_dtype, as_dtype, at_least_float32
from geomops._runtime.indices import check_integer
from geomops._runtime.layout import contiguous, new_tensor
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.point_queries import as_points, pair_with_items
from geomops.prepared.topology import as_faces
from geomops.prepared.triangle_tree import (
    FIRST_FACE,
    MESHES,
    SIZES,
    TriangleTree,
    Weighting,
    face_meshes,
    face_weights,
    mesh_records,
    weightings,
)
from geomops.reference.mesh_query.winding_number import first_mesh_orientation


def _check_vertices_and_faces(a: Any) -> None:
    check_exact("vertices", a.vertices, accumulation_dtype(a.vertices.dtype), "items", "V", 3)
    check_integer("faces", a.faces)
    check_shape("faces", a.faces, "F", 3)
    if a.faces.shape[0] == 0 or a.vertices.shape[1] == 0:
        raise ValueError(
            f"a mesh needs faces and vertices, got faces {tuple(a.faces.shape)} on {a.vertices.shape[1]} vertices"
        )


def check_mesh(a: Any, may_build: bool) -> None:
    _check_vertices_and_faces(a)
    if not may_build:
        check_tensor("tree", a.tree)
    check_exact("tree", a.tree, torch.int32, "N")
    check_exact("geometry", a.geometry, torch.uint8, "items", "bytes")
    if a.tree is not None and (
        len(a.sizes) != SIZES or a.sizes[MESHES] < 1 or any(not 0 <= n < 2**31 for n in a.sizes)
    ):
        raise ValueError(f"sizes must be the {SIZES} counts that go with tree, got {a.sizes}")


def check_queries(a: Any, may_build: bool, name: str = "points") -> None:
    check_mesh(a, may_build)
    check_exact(name, a[0], a.vertices.dtype, ..., "P", 3)
    check_exact("index", a.index, torch.int64, *a[0].shape[:-2])
    if a.vertices.shape[0] == 0 and a[0].numel() > 0:
        raise ValueError(f"vertices is an empty batch, but there are {name} to measure from")


def mesh_count(a: Any) -> int:
    return 1 if a.tree is None else a.sizes[MESHES]


def set_count(a: Any) -> int:
    """How many sets the kernels take the points as. All that meet the only tree make one."""
    is_one_set = a.index is None and a.vertices.shape[0] * mesh_count(a) == 1
    return 1 if is_one_set else a[0].shape[:-2].numel()


def _built_tree(a: Any) -> TriangleTree:
    sign = getattr(a, "sign", "none")
    return TriangleTree([(a.vertices[0], a.faces)], "winding" if sign == "none" else sign)


def structure_of(a: Any) -> tuple[Any, ...]:
    """vertices, faces, tree and sizes for a kernel. Without a tree, one is built on the first item."""
    if a.tree is None:
        built = _built_tree(a)
        return a.vertices.contiguous(), built.faces, built.data, built.sizes
    return *contiguous(a.vertices, as_dtype(a.faces, torch.int32), a.tree), a.sizes


def _new_geometry(vertices: Tensor, sizes: list[int]) -> Tensor:
    items, count, _ = vertices.shape
    row = native.run_cpu("mesh_geometry_bytes", sizes, count, vertices.dtype == torch.float64)
    return new_tensor(vertices, (items, row), torch.uint8)


def fit_geometry(vertices: Tensor, faces: Tensor, tree: Tensor, sizes: list[int]) -> Tensor:
    """What a query takes as `geometry`, for (items, V, 3) contiguous vertices."""
    geometry = _new_geometry(vertices, sizes)
    native.run_native("mesh_refit", vertices, faces, tree, sizes, geometry, None)
    return geometry


def is_captured(geometry: Tensor) -> bool:
    """Whether a CUDA graph reads this geometry, which must then stay allocated."""
    return hasattr(geometry, "_is_captured")


def mesh_inputs(a: Any) -> tuple[Any, ...]:
    """What every query kernel starts with: the structure, room for a refit, and the cache if it can serve."""
    structure, cached = structure_of(a), a.geometry
    fitted = _new_geometry(a.vertices, sizes=structure[-1])
    if cached is None or cached.shape != fitted.shape or not cached.is_contiguous():
        return *structure, fitted, None
    if cached.is_cuda and torch.cuda.is_current_stream_capturing():
        cached._is_captured = True
    return *structure, fitted, cached


class ChosenFaces:
    """For a backward kernel: the face that each query ended on, and where its corners' gradients go."""

    def __init__(self, a: Any, face: Tensor, needs_vertices: bool) -> None:
        self._vertices = a.vertices
        self._total = self._terms = self._rows = None
        if needs_vertices and face.is_cuda and not torch.are_deterministic_algorithms_enabled():
            self._total = a.vertices.new_zeros(a.vertices.shape)
        elif needs_vertices:
            self._terms = new_tensor(face, (face.numel(), 3, 3), a.vertices.dtype)
            self._rows = new_tensor(face, (face.numel(), 3), torch.int64)
        mesh = contiguous(a.vertices, as_dtype(a.faces, torch.int32), a.tree)
        self.inputs = *mesh, mesh_count(a), face.contiguous(), self._total, self._terms, self._rows

    def vertex_gradient(self) -> Tensor | None:
        if self._terms is None or self._rows is None:
            return self._total
        return scatter_triples(self._terms, self._rows, self._vertices)


def scatter_triples(values: Tensor, rows: Tensor, like: Tensor) -> Tensor:
    """Sums (..., 3) values into rows of a tensor shaped as `like`, repeatably in deterministic mode."""
    total = like.new_empty(like.shape)
    if values.is_cuda:
        total.view(-1, 3).zero_().index_add_(0, rows.view(-1), values.view(-1, 3))
    else:
        native.run_cpu("scatter_triples", values, rows, total)
    return total


def item_and_mesh(a: Any) -> tuple[Tensor, Tensor]:
    """For formulas: which vertices and which mesh each set of points meets."""
    index, batch = a.index, a[0].shape[:-2]
    if index is None:
        trees = a.vertices.shape[0] * mesh_count(a)
        index = a.faces.new_zeros((), dtype=torch.int64)
        if trees > 1:
            index = torch.arange(math.prod(batch), device=index.device).view(batch) % trees
    return index // mesh_count(a), index % mesh_count(a)


def corners_of(a: Any, face: Tensor) -> Tensor:
    """For formulas: the (..., P, 3, 3) corners of each query's face. Face -1 gets those of face 0."""
    (item, mesh), face = item_and_mesh(a), face.clamp_min(0)
    if mesh_count(a) > 1:
        face = face + mesh_records(a.tree, a.sizes)[:, FIRST_FACE][mesh.unsqueeze(-1)]
    return a.vertices.flatten(0, 1)[a.faces[face] + (item * a.vertices.shape[1])[..., None, None]]


def sets_by_mesh(a: Any) -> Iterator[tuple[Tensor, Tensor, Weighting]]:
    """For references, mesh by mesh: a mask of the sets that meet it, their corners, and its weighting."""
    if a[0].numel() == 0:
        return
    item, mesh = (x.expand(a[0].shape[:-2]) for x in item_and_mesh(a))
    _, faces, data, sizes = structure_of(a)
    each = weightings(data, sizes, len(faces))
    own_faces = faces.split([len(weighting.weights) for weighting in each])
    for which in mesh.unique().tolist():
        sets = mesh == which
        yield sets, a.vertices[item[sets]][:, own_faces[which]], each[which]


class _MeshArguments(NamedTuple):
    vertices: Tensor
    faces: Tensor


class _FaceOrientation(Op[_MeshArguments]):
    """The repair of a mesh that has no tree. As an op, it can stand in a traced formula."""

    name = "face_orientation"
    Arguments = _MeshArguments
    synchronises = True

    def describe(self, a: _MeshArguments) -> Sequence[Spec]:
        _check_vertices_and_faces(a)
        return (((a.faces.shape[0],), torch.int64),)

    def forward(self, a: _MeshArguments, results: Tensors) -> None:
        results[0].fill_(1)
        if len(a.vertices) > 0:
            results[0].copy_(face_weights(_built_tree(a).data, len(a.faces)))

    def formula(self, a: _MeshArguments, intermediates: Tensors) -> Tensors:
        return (first_mesh_orientation(a.vertices, a.faces.long()),)


_face_orientation = _FaceOrientation()


def orientations(a: Any) -> tuple[Tensor, Tensor]:
    """For the winding number's formula: each face's weight, and its mesh."""
    if a.tree is None:
        weights = _face_orientation(a.vertices.detach(), a.faces)[0]
        return weights, torch.zeros_like(a.faces[:, 0])
    return face_weights(a.tree, a.faces.shape[0]), face_meshes(a.tree, a.sizes, a.faces.shape[0])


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
    batch = vertices.shape[:-2]
    if batch and points.shape[-2 - len(batch) : -2] == batch:
        return points, None, items
    if batch and points.dim() == 2:
        return points.expand(*batch, -1, -1), None, items
    return *pair_with_items(points, "the meshes", batch, index), items


def unprepared_arguments(points: Tensor, vertices: Tensor, faces: Any) -> tuple[Any, ...]:
    """The first seven arguments for a mesh that has no tree yet."""
    queries = query_arguments(points, vertices)
    if not isinstance(faces, Tensor) or faces.dim() != 2 or faces.shape[1] != 3:
        faces = as_faces(faces, vertices.shape[-2])[0]
    return *queries, faces.to(vertices.device), None, [], None
