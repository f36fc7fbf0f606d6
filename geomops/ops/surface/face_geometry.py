"""Normals, areas and cotangents of a triangle mesh."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_option
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops._runtime.torch_private import may_be_differentiated
from geomops.common.numerics import safe_inverse
from geomops.ops.sparse.sparse_product import check_pattern, multiply
from geomops.prepared.topology import Topology, check_has_faces, check_on_topology
from geomops.reference.surface.face_geometry import formula, inverse_areas, normals_at_vertices

_QUANTITIES = ("half_cotangents", "normal", "area")


class _Mesh(NamedTuple):
    vertices: Tensor
    faces: Tensor
    corner_starts: Tensor
    corner_columns: Tensor


class _Arguments(NamedTuple):
    vertices: Tensor
    faces: Tensor
    corner_starts: Tensor
    corner_columns: Tensor
    quantity: str


def _check_mesh(a: _Mesh | _Arguments) -> None:
    check_exact("vertices", a.vertices, accumulation_dtype(a.vertices.dtype), ..., "V", 3)
    check_exact("faces", a.faces, torch.int32, "F", 3)
    check_pattern("corner_", a.corner_starts, a.corner_columns, a.vertices.shape[-2])


class _FaceGeometry(Op[_Arguments]):
    name = "face_geometry"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="surface.face_geometry")
    differentiable = batched = ("vertices",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        _check_mesh(a)
        check_option("quantity", a.quantity, _QUANTITIES)
        return (
            ((*a.vertices.shape[:-2], a.faces.shape[0], 1 if a.quantity == "area" else 3), a.vertices.dtype),
        )

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(a.vertices, a.faces), _QUANTITIES.index(a.quantity)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        given = *self.kernel_inputs(a), *contiguous(gradients[0], a.corner_starts, a.corner_columns)
        by_vertex = self.new_gradient("vertices", a.vertices)
        native.run("surface.face_geometry", "face_geometry_backward", *given, by_vertex)
        return (by_vertex,)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(a.vertices, a.faces, a.quantity),)


class _VertexNormals(Op[_Mesh]):
    name = "vertex_normals"
    Arguments = _Mesh
    kernel = native.Kernel(name, triton="surface.face_geometry")
    intermediates = ("sums",)  # The normals before they are scaled to unit length.
    differentiable = batched = ("vertices",)

    def describe(self, a: _Mesh) -> Sequence[Spec]:
        _check_mesh(a)
        return [(a.vertices.shape, a.vertices.dtype)] * 2

    def kernel_inputs(self, a: _Mesh) -> Tensors:
        return contiguous(*a)

    def backward(self, a: _Mesh, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        by_sums, by_vertex = (self.new_gradient("vertices", a.vertices) for _ in range(2))
        given = contiguous(*a, results[1], gradients[0])
        native.run("surface.face_geometry", "vertex_normals_backward", *given, by_sums, by_vertex)
        return (by_vertex,)

    def formula(self, a: _Mesh, intermediates: Tensors) -> Tensors:
        return (normals_at_vertices(a.vertices, a.faces),)


_face_geometry, _vertex_normals = _FaceGeometry(), _VertexNormals()


def _mesh(vertices: Tensor, topology: Topology, purpose: str) -> Tensors:
    check_on_topology("vertices", vertices, topology, 3)
    check_has_faces(purpose, topology)
    corners = topology.vertex_corners
    return at_least_float32(vertices), topology.triangles, corners.starts, corners.columns


def face_quantity(vertices: Tensor, topology: Topology, quantity: str, purpose: str) -> Tensor:
    return _face_geometry(*_mesh(vertices, topology, purpose), quantity)[0]


def face_normals(vertices: Tensor, topology: Topology) -> Tensor:
    """Unit normals (..., F, 3) of counter-clockwise faces; zero for a degenerate face."""
    return face_quantity(vertices, topology, "normal", "face_normals")


def face_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """The area of each face, (..., F)."""
    return face_quantity(vertices, topology, "area", "face_areas").squeeze(-1)


def vertex_normals(vertices: Tensor, topology: Topology) -> Tensor:
    """Area-weighted unit normals (..., V, 3); zero at a vertex in no face, and where its faces cancel."""
    return _vertex_normals(*_mesh(vertices, topology, "vertex_normals"))[0]


def vertex_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """A third of the area of the faces around each vertex, (..., V)."""
    areas = face_quantity(vertices, topology, "area", "vertex_areas")
    return multiply(topology.vertex_faces, topology.face_vertices, areas).squeeze(-1) / 3


def inverse_vertex_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """1 / `vertex_areas`, or zero."""
    check_on_topology("vertices", vertices, topology, 3)
    if not may_be_differentiated(vertices):
        return safe_inverse(vertex_areas(vertices, topology))
    return inverse_areas(vertices, lambda scaled: vertex_areas(scaled, topology))
