"""A Laplacian whose weights are computed once."""

import torch
from torch import Tensor

from geomops.prepared.base import Prepared, builder
from geomops.prepared.sparse_matrix import entry_rows
from geomops.prepared.topology import Topology, as_topology, as_vertices, check_on_topology

from .laplacian import apply_factors, make_factors
from .laplacian_loss import loss_of_factors


class LaplacianMatrix(Prepared):
    """The matrix of `laplacian` for a fixed shape, or a batch of them.

    It keeps the gradient path to `vertices`. Detach them to use one matrix in many training steps.

    Args:
        topology: a `Topology` of V vertices, or bare (F, 3) faces.
        weights, normalize: as in `laplacian`.
        vertices: (..., V, 3), the shape that gives cotangents and areas.

    Example:
        >>> vertices, faces = geomops.icosphere(1)
        >>> matrix = geomops.LaplacianMatrix(geomops.Topology(faces), weights="cotangent", vertices=vertices)
        >>> matrix(torch.randn(5, 42, 8)).shape
        torch.Size([5, 42, 8])
    """

    topology: Topology
    weights: Tensor | None
    scale: Tensor | None

    @builder
    def __init__(
        self,
        topology: Topology | Tensor,
        *,
        weights: str = "uniform",
        normalize: str | None = "degree",
        vertices: Tensor | None = None,
    ) -> None:
        topology = as_topology(topology, vertices)
        values, scale = make_factors(topology, weights, normalize, vertices, topology.inverse_degrees.double)
        self._set(topology=topology, weights=values, scale=scale)

    def __call__(self, x: Tensor) -> Tensor:
        """L·x for x of shape (..., V, C)."""
        check_on_topology("x", x, self.topology)
        return apply_factors(x, self.topology, (self.weights, self.scale))

    def loss(self, vertices: Tensor, *, target: Tensor | None = None, squared: bool = False) -> Tensor:
        """`laplacian_loss` of (..., V, 3) vertices, with this matrix for them and for the target."""
        offset = None if target is None else self(as_vertices("target", target, self.topology))
        vertices = as_vertices("vertices", vertices, self.topology)
        return loss_of_factors(vertices, self.topology, (self.weights, self.scale), offset, squared)

    def to_sparse_csr(self, dtype: torch.dtype | None = None) -> Tensor:
        """The (..., V, V) matrix, with its diagonal. The default dtype is that of the cotangents, or torch's."""
        count, neighbors = self.topology.num_vertices, self.topology.neighbors
        dtype = dtype or (torch.get_default_dtype() if self.weights is None else self.weights.dtype)
        rows = entry_rows(neighbors.starts, len(neighbors.columns)).long()
        diagonal = torch.arange(count, device=rows.device)
        values = torch.ones_like(rows, dtype=dtype) if self.weights is None else self.weights.to(dtype)
        if self.scale is not None:
            values = values * self.scale.to(dtype)[..., rows]
        batch = values.shape[:-1]
        values = torch.cat([-values, values.new_zeros((*batch, count)).index_add(-1, rows, values)], dim=-1)
        columns = torch.cat([neighbors.columns, diagonal])
        order = (torch.cat([rows, diagonal]) * count + columns).argsort()
        starts = neighbors.starts + torch.arange(count + 1, device=rows.device)
        starts, columns = (indices.expand(*batch, -1).contiguous() for indices in (starts, columns[order]))
        return torch.sparse_csr_tensor(
            starts, columns, values[..., order], (*batch, count, count), check_invariants=False
        )
