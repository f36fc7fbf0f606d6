"""The generalised winding number of a triangle mesh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.triangle_tree import MOST_OPEN_EDGES, face_meshes, face_weights
from geomops.reference.mesh_query.winding_number import first_mesh_orientation, formula

from .arguments import PointQuery, check_queries, check_vertices_and_faces, set_count, unprepared_query
from .formula_inputs import corners_in_item, item_and_mesh
from .kernel_inputs import built_structure, mesh_inputs, scatter_triples, structure_of

_TASKS_WANTED = 2**16  # Points are split into runs until edges × runs can fill a GPU.


class _BareMesh(NamedTuple):
    vertices: Tensor
    faces: Tensor


class _FaceOrientation(Op[_BareMesh]):
    """The repair of a mesh that has no tree. As an op, it can stand in a traced formula."""

    name = "face_orientation"
    Arguments = _BareMesh
    exportable = False
    synchronises = True

    def describe(self, a: _BareMesh) -> Sequence[Spec]:
        check_vertices_and_faces(a.vertices, a.faces)
        return (((a.faces.shape[0],), torch.int64),)

    def forward(self, a: _BareMesh, results: Tensors) -> None:
        (orientation,) = results
        orientation.fill_(1)
        if len(a.vertices) > 0:
            orientation.copy_(face_weights(built_structure(a.vertices, a.faces).tree, len(a.faces)))

    def formula(self, a: _BareMesh, intermediates: Tensors) -> Tensors:
        return (first_mesh_orientation(a.vertices, a.faces.long()),)


_face_orientation = _FaceOrientation()


def _weights_and_meshes(a: PointQuery) -> tuple[Tensor, Tensor]:
    """Each face's weight in the winding number, and the mesh that it belongs to."""
    if a.tree is None:
        (weights,) = _face_orientation(a.vertices.detach(), a.faces)
        return weights, torch.zeros_like(a.faces[:, 0])
    return face_weights(a.tree, a.faces.shape[0]), face_meshes(a.tree, a.sizes, a.faces.shape[0])


class _WindingNumber(Op[PointQuery]):
    name = "winding_number"
    Arguments = PointQuery
    exportable = False
    differentiable = ("points", "vertices")
    batched = ("points", "index")
    forward_only = ("geometry",)
    synchronises = True

    def describe(self, a: PointQuery) -> Sequence[Spec]:
        check_queries(a, "points", a.points, may_build=self.synchronises)
        return ((a.points.shape[:-1], a.points.dtype),)

    def forward(self, a: PointQuery, results: Tensors) -> None:
        if len(a.vertices) > 0:
            native.run_native("winding_numbers", *mesh_inputs(a), *contiguous(a.points, a.index), *results)

    def backward(self, a: PointQuery, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        needs_points, needs_vertices = needs
        by_points = self.new_gradient("points", a.points) if needs_points else None
        if a.points.numel() == 0:
            return by_points, a.vertices.new_zeros(a.vertices.shape)
        structure = structure_of(a)
        sets, edges = set_count(a), structure.sizes[MOST_OPEN_EDGES]
        runs = max(min(_TASKS_WANTED // max(sets * edges, 1), a.points.numel() // (3 * 64 * sets)), 1)
        shape = (sets, runs, edges * needs_vertices, 2)
        by_ends, end_rows = a.points.new_empty((*shape, 3)), a.points.new_empty(shape, dtype=torch.int64)
        given = contiguous(a.points, a.index, *gradients)
        native.run_native("winding_numbers_backward", *structure, *given, by_points, by_ends, end_rows)
        return by_points, scatter_triples(by_ends, end_rows, a.vertices) if needs_vertices else None

    def formula(self, a: PointQuery, intermediates: Tensors) -> Tensors:
        (item, mesh), (weights, meshes) = item_and_mesh(a, a.points.shape[:-2]), _weights_and_meshes(a)
        corners = corners_in_item(a.vertices, item, a.faces)
        return (formula(a.points, corners, weights * (meshes == mesh.unsqueeze(-1))),)


class _PreparedWindingNumber(_WindingNumber):
    name = "winding_number_prepared"
    synchronises = False


_bare_op, _prepared_op = _WindingNumber(), _PreparedWindingNumber()


def find_winding_number(query: PointQuery) -> Tensor:
    (value,) = (_bare_op if query.tree is None else _prepared_op)(*query)
    return value


def winding_number(points: Tensor, vertices: Tensor, faces: Any) -> Tensor:
    """The signed solid angle of the mesh at each point, over 4π: 1 inside a closed mesh and 0 outside.

    Connected faces are first wound as most of their area is. Every face counts, also those that `sign="solid"`
    leaves out. This builds a tree on every call. For more than one call, build a `MeshSDF`.

    Args:
        points: (..., P, 3).
        vertices: (..., V, 3). The two batch shapes broadcast.
        faces: (F, 3) indices, or a Topology.

    Returns:
        (..., P), in at least float32.

    >>> geomops.winding_number(torch.tensor([[0.0, 0, 0], [2, 0, 0]]), *geomops.icosphere(1))
    tensor([1., 0.])
    """
    return find_winding_number(unprepared_query(points, vertices, faces))
