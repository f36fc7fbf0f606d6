"""The normals, areas and cotangents of a mesh's faces."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_option
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops._runtime.torch_private import may_be_differentiated
from geomops.common.numerics import safe_inverse
from geomops.common.surface import QUANTITIES, inverse_areas
from geomops.ops.sparse.sparse_product import check_pattern, multiply
from geomops.prepared.topology import Topology, as_topology, as_vertices, check_has_faces, check_on_topology
from geomops.reference.surface.face_geometry import formula


def mesh_arguments(vertices: Tensor, topology: Topology, purpose: str) -> Tensors:
    """The vertices, faces, corner_starts and corner_columns of an op. An error names the `purpose`."""
    vertices = as_vertices("vertices", vertices, topology)
    check_has_faces(purpose, topology)
    return vertices, topology.triangles, topology.vertex_corners.starts, topology.vertex_corners.columns


def check_mesh(a: Any) -> None:
    """Checks the arguments that `mesh_arguments` gives."""
    check_exact("vertices", a.vertices, accumulation_dtype(a.vertices.dtype), ..., "V", 3)
    check_exact("faces", a.faces, torch.int32, "F", 3)
    check_pattern("corner_", a.corner_starts, a.corner_columns, a.vertices.shape[-2])


class _Arguments(NamedTuple):
    vertices: Tensor
    faces: Tensor
    corner_starts: Tensor
    corner_columns: Tensor
    quantity: str


class _FaceGeometry(Op[_Arguments]):
    name = "face_geometry"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="surface.face_geometry")
    differentiable = batched = ("vertices",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_mesh(a)
        check_option("quantity", a.quantity, QUANTITIES)
        width = 1 if a.quantity == "area" else 3
        return (((*a.vertices.shape[:-2], a.faces.shape[0], width), a.vertices.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(a.vertices, a.faces), QUANTITIES.index(a.quantity)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (upstream,), by_vertices = gradients, self.new_gradient("vertices", a.vertices)
        given = *self.kernel_inputs(a), *contiguous(upstream, a.corner_starts, a.corner_columns)
        native.run("surface.face_geometry", "face_geometry_backward", *given, by_vertices)
        return (by_vertices,)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(a.vertices, a.faces, a.quantity),)


_face_geometry = _FaceGeometry()


def face_quantity(vertices: Tensor, topology: Topology, quantity: str, purpose: str) -> Tensor:
    """One of QUANTITIES for each face: (..., F, 3), or (..., F, 1) for the area."""
    (values,) = _face_geometry(*mesh_arguments(vertices, topology, purpose), quantity)
    return values


def face_normals(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """The unit vector along (b - a) × (c - a) for each face (a, b, c), or zero for a degenerate face.

    Args:
        vertices: (..., V, 3).
        topology: a `Topology` of V vertices and F faces, or bare (F, 3) faces.

    Returns:
        (..., F, 3), in at least float32.

    Example:
        >>> triangle = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1]])
        >>> geomops.face_normals(triangle, geomops.Topology([[0, 1, 2]]))
        tensor([[0.5774, 0.5774, 0.5774]])
    """
    topology = as_topology(topology, vertices)
    return face_quantity(vertices, topology, "normal", "face_normals")


def face_areas(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """|(b - a) × (c - a)| / 2 for each face (a, b, c).

    Args:
        vertices: (..., V, 3).
        topology: a `Topology` of V vertices and F faces, or bare (F, 3) faces.

    Returns:
        (..., F), in at least float32.

    Example:
        >>> triangle = torch.tensor([[0.0, 0, 0], [3, 0, 0], [0, 4, 0]])
        >>> geomops.face_areas(triangle, geomops.Topology([[0, 1, 2]]))
        tensor([6.])
    """
    topology = as_topology(topology, vertices)
    return face_quantity(vertices, topology, "area", "face_areas").squeeze(-1)


def vertex_areas(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """A third of the area of the faces around each vertex.

    Args:
        vertices: (..., V, 3).
        topology: a `Topology` of V vertices, built from faces, or bare (F, 3) faces.

    Returns:
        (..., V), in at least float32.

    Example:
        >>> triangle = torch.tensor([[0.0, 0, 0], [3, 0, 0], [0, 4, 0]])
        >>> geomops.vertex_areas(triangle, geomops.Topology([[0, 1, 2]]))
        tensor([2., 2., 2.])
    """
    topology = as_topology(topology, vertices)
    areas = face_quantity(vertices, topology, "area", "vertex_areas")
    return multiply(topology.vertex_faces, topology.face_vertices, areas).squeeze(-1) / 3


def inverse_vertex_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """1 / `vertex_areas`, or zero."""
    check_on_topology("vertices", vertices, topology, 3)
    if not may_be_differentiated(vertices):
        return safe_inverse(vertex_areas(vertices, topology))
    return inverse_areas(vertices, lambda scaled: vertex_areas(scaled, topology))
