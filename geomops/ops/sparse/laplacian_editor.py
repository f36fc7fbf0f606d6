"""Deformation by handles."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from geomops._runtime.checks import check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.indices import as_count
from geomops._runtime.optional import optional_module
from geomops.ops.surface.face_geometry import face_quantity
from geomops.prepared.base import Prepared, builder
from geomops.prepared.factorization import Factorization, SingularError
from geomops.prepared.sparse_matrix import SparseMatrix
from geomops.prepared.topology import Topology, as_topology

from . import laplacian_systems as systems
from .factored_solve import factored_solve
from .laplacian import make_factors
from .nearest_rotation import nearest_rotation
from .sparse_product import multiply, sparse_product


def _ring_covariances(vertices: Tensor, topology: Topology) -> Any:
    """The (3V, V) matrix that takes positions to Σ weight · (side at rest) (side now)ᵀ, around each vertex.

    The sum is over all sides of the vertex's faces. Unlike one over its own edges, it suits obtuse triangles.
    """
    faces, count = topology.faces, topology.num_vertices
    corners = vertices[faces]
    halves = face_quantity(vertices, topology, "half_cotangents", "LaplacianEditor")
    sides = halves.unsqueeze(-1) * (corners.roll(1, 1) - corners.roll(-1, 1))
    by_corner = sides.roll(-1, 1) - sides.roll(1, 1)
    # The axes are the face, the centre of the ring, the corner that moves, and the coordinate at rest.
    parts = torch.broadcast_tensors(
        by_corner[:, None], 3 * faces[..., None, None] + torch.arange(3), faces[:, None, :, None]
    )
    entries, rows, columns = (x.flatten().numpy() for x in parts)
    return systems.scipy_sparse().csr_array((entries, (rows, columns)), (3 * count, count))


class LaplacianEditor(Prepared):
    """Moves the handles of a mesh to given positions, and the rest with them. It needs the package qdldl.

    The displacement d is the one with the least bending, dᵀ L M⁻¹ L d, for the cotangent Laplacian L and the vertex
    areas M. A part of the mesh without a handle stays where it is. The editor is on the device of `vertices`.

    Args:
        vertices: (V, 3), the shape at rest. It is constant.
        topology: a `Topology`, or (F, 3) faces.
        handles: H distinct vertex indices. Include those that must not move.

    Example:
        >>> vertices, faces = geomops.icosphere(2)
        >>> editor = geomops.LaplacianEditor(vertices, faces, handles=[0, 3])
        >>> editor(vertices[[0, 3]] * 1.5, rigid_iterations=5).shape
        torch.Size([162, 3])
    """

    vertices: Tensor
    topology: Topology
    handles: Tensor

    # Each system has its factors, and the matrix that takes the handles' displacements to its right-hand side.
    bending: Factorization
    bending_side: SparseMatrix
    stretching: Factorization
    stretching_side: SparseMatrix
    covariances: SparseMatrix
    # (V, 1): 1/3, since a face rotations by the mean of its corners' rotations, and 0 where a vertex is held.
    rotation_weights: Tensor

    def __init__(self, vertices: Tensor, topology: Topology | Tensor, handles: Any) -> None:
        self._rebuild(vertices=vertices, topology=as_topology(topology, vertices), handles=handles)

    def _sources(self) -> dict[str, Any]:
        return {"vertices": self.vertices, "topology": self.topology, "handles": self.handles}

    @builder
    def _rebuild(self, vertices: Tensor, topology: Topology, handles: Any) -> None:
        self._set(
            vertices=systems.as_constant_vertices(vertices, topology),
            topology=topology.to("cpu"),
            handles=systems.as_vertex_indices("handles", handles, topology),
        )
        repeated = (self.handles.bincount() > 1).nonzero()
        if len(repeated):
            raise ValueError(f"handles must be distinct, but vertex {int(repeated[0])} is repeated")
        try:
            self._factor()
        except SingularError as error:
            raise ValueError(
                f"the system is singular in float64, as {error}: the faces around it are too thin"
            ) from None
        self._settle_on(vertices.device)

    def _factor(self) -> None:
        vertices, topology, handles = self.vertices, self.topology, self.handles.numpy()
        cotangents, _ = make_factors(topology, "cotangent", None, vertices, vertices)
        laplacian = systems.laplacian_of(topology, cotangents)
        graphs = optional_module("scipy.sparse.csgraph", "LaplacianEditor")
        _, parts = graphs.connected_components(laplacian != 0, directed=False)
        free = torch.from_numpy(np.isin(parts, parts[handles]))
        free[handles] = False
        inverse_mass = systems.diagonal_matrix(1 / systems.relative_areas(vertices, topology))
        bending, bending_side = systems.factor_where_free(laplacian @ inverse_mass @ laplacian, free)
        stretching, stretching_side = systems.factor_where_free(laplacian, free)
        self._set(
            bending=bending,
            bending_side=SparseMatrix(bending_side[:, handles]),
            stretching=stretching,
            stretching_side=SparseMatrix(stretching_side[:, handles]),
            covariances=SparseMatrix(_ring_covariances(vertices, topology)),
            rotation_weights=free.double().unsqueeze(1) / 3,
        )

    def __call__(self, positions: Tensor, *, rigid_iterations: int = 0) -> Tensor:
        """The vertices (..., V, 3), in at least float32, for the handles' positions (..., H, 3).

        Each of `rigid_iterations` is an as-rigid-as-possible step: it fits a rotation around each vertex, and
        solves for the mesh that best follows them. Without those, a limb that is turned shears and shrinks.
        """
        check_floating("positions", positions)
        check_shape("positions", positions, ..., len(self.handles), 3)
        systems.check_device("positions", positions, self.vertices.device, "editor")
        steps, rest = as_count("rigid_iterations", rigid_iterations), self.vertices
        # The bending system's condition grows with V², which is beyond float32.
        moves = positions.to(rest.dtype) - rest.index_select(0, self.handles)
        x = rest + factored_solve(sparse_product(moves, self.bending_side), self.bending)
        if steps:
            held = sparse_product(moves, self.stretching_side)
            identity = torch.eye(3, dtype=rest.dtype, device=rest.device)
        for _ in range(steps):
            rotations = (
                nearest_rotation(sparse_product(x, self.covariances).unflatten(-2, (-1, 3))) - identity
            )
            forces = multiply(self.covariances.columns, self.covariances.rows, rotations.flatten(-3, -2))
            x = rest + factored_solve(held.addcmul(self.rotation_weights, forces), self.stretching)
        return x.to(accumulation_dtype(positions.dtype))

    def __repr__(self) -> str:
        return f"LaplacianEditor({self.topology.num_vertices} vertices, {len(self.handles)} handles)"
