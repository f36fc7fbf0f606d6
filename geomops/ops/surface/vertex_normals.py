"""The normals at a mesh's vertices."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.topology import Topology, as_topology
from geomops.reference.surface.face_geometry import normals_at_vertices

from .face_geometry import check_mesh, mesh_arguments


class _Arguments(NamedTuple):
    vertices: Tensor
    faces: Tensor
    corner_starts: Tensor
    corner_columns: Tensor


class _VertexNormals(Op[_Arguments]):
    name = "vertex_normals"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="surface.face_geometry")
    intermediates = ("sums",)  # The normals before they are scaled to unit length.
    differentiable = batched = ("vertices",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_mesh(a)
        return [(a.vertices.shape, a.vertices.dtype)] * 2

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return contiguous(a.vertices, a.faces, a.corner_starts, a.corner_columns)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (_, sums), (upstream,) = results, gradients
        by_sums, by_vertices = (self.new_gradient("vertices", a.vertices) for _ in range(2))
        given = *self.kernel_inputs(a), *contiguous(sums, upstream)
        native.run("surface.face_geometry", "vertex_normals_backward", *given, by_sums, by_vertices)
        return (by_vertices,)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (normals_at_vertices(a.vertices, a.faces),)


_vertex_normals = _VertexNormals()


def vertex_normals(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """The unit vector along Σ area · normal over the faces around each vertex.

    It is zero at a vertex that is in no face, and where its faces cancel.

    Args:
        vertices: (..., V, 3).
        topology: a `Topology` of V vertices, built from faces, or bare (F, 3) faces.

    Returns:
        (..., V, 3), in at least float32.

    Example:
        >>> sphere, faces = geomops.icosphere(3)
        >>> torch.allclose(geomops.vertex_normals(sphere, geomops.Topology(faces)), sphere, atol=0.02)
        True
    """
    topology = as_topology(topology, vertices)
    normals, _ = _vertex_normals(*mesh_arguments(vertices, topology, "vertex_normals"))
    return normals
