"""Normals, areas and cotangents of a triangle mesh."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import native
from .._runtime.checks import accumulation_dtype, at_least_float32, check_exact, check_option
from .._runtime.layout import contiguous, packed
from .._runtime.op import Op, Spec, Tensors
from ..prepared.topology import Topology, check_has_faces, check_on_topology
from ..reference.face_geometry import formula, unit_vectors
from .sparse_product import check_pattern, multiply

_QUANTITIES = ("half_cotangents", "normal", "area_vector", "area")


class _Arguments(NamedTuple):
    vertices: Tensor
    faces: Tensor
    corner_starts: Tensor
    corner_columns: Tensor
    quantity: str


class _FaceGeometry(Op[_Arguments]):
    name = "face_geometry"
    Arguments = _Arguments
    kernel = native.Kernel(name, family=name)
    differentiable = batched = ("vertices",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_exact("vertices", a.vertices, accumulation_dtype(a.vertices.dtype), ..., "V", 3)
        check_exact("faces", a.faces, torch.int32, "F", 3)
        check_pattern("corner_", a.corner_starts, a.corner_columns, a.vertices.shape[-2])
        check_option("quantity", a.quantity, _QUANTITIES)
        return (
            ((*a.vertices.shape[:-2], a.faces.shape[0], 1 if a.quantity == "area" else 3), a.vertices.dtype),
        )

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(a.vertices, a.faces), _QUANTITIES.index(a.quantity)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        given = *self.kernel_inputs(a), *contiguous(gradients[0], a.corner_starts, a.corner_columns)
        by_vertex = self.new_gradient("vertices", a.vertices)
        native.run(self.name, "face_geometry_backward", *given, by_vertex)
        return (by_vertex,)

    def formula(self, a: _Arguments, notes: Tensors) -> Tensors:
        return (formula(a.vertices, a.faces, a.quantity),)


class _Vectors(NamedTuple):
    vectors: Tensor


class _UnitVectors(Op[_Vectors]):
    name = "unit_vectors"
    Arguments = _Vectors
    kernel = native.Kernel(name, family="face_geometry")
    differentiable = batched = ("vectors",)

    def describe(self, a: _Vectors) -> Sequence[Spec]:
        check_exact("vectors", a.vectors, accumulation_dtype(a.vectors.dtype), ..., 3)
        return ((a.vectors.shape, a.vectors.dtype),)

    def kernel_inputs(self, a: _Vectors) -> Tensors:
        return packed(a.vectors), None

    def backward(self, a: _Vectors, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = (self.new_gradient("vectors", a.vectors),)
        self.kernel(contiguous(a.vectors, *gradients), found)
        return found

    def formula(self, a: _Vectors, notes: Tensors) -> Tensors:
        return (unit_vectors(a.vectors),)


_face_geometry, _unit_vectors = _FaceGeometry(), _UnitVectors()


def face_quantity(vertices: Tensor, topology: Topology, quantity: str, purpose: str) -> Tensor:
    check_on_topology("vertices", vertices, topology, 3)
    check_has_faces(purpose, topology)
    faces, corners = topology.triangles, topology.vertex_corners
    vertices = at_least_float32(vertices)
    return _face_geometry(vertices, faces, corners.starts, corners.columns, quantity)[0]


def face_normals(vertices: Tensor, topology: Topology) -> Tensor:
    """Unit normals (..., F, 3) of counter-clockwise faces; zero for a degenerate face."""
    return face_quantity(vertices, topology, "normal", "face_normals")


def face_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """The area of each face, (..., F)."""
    return face_quantity(vertices, topology, "area", "face_areas").squeeze(-1)


def vertex_normals(vertices: Tensor, topology: Topology) -> Tensor:
    """Area-weighted unit normals (..., V, 3); zero at a vertex in no face."""
    area_vectors = face_quantity(vertices, topology, "area_vector", "vertex_normals")
    return _unit_vectors(multiply(topology.vertex_faces, topology.face_vertices, area_vectors))[0]


def vertex_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """A third of the area of the faces around each vertex, (..., V)."""
    areas = face_quantity(vertices, topology, "area", "vertex_areas")
    return multiply(topology.vertex_faces, topology.face_vertices, areas).squeeze(-1) / 3
