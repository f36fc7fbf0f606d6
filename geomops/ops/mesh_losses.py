"""Regularisers of edge lengths and of angles between faces."""

import torch
from torch import Tensor

from ..prepared.topology import Topology
from ..reference.face_geometry import safe_inverse, safe_norm
from .face_geometry import face_quantity
from .laplacian_loss import widened
from .sparse_product import multiply


def _mean_per_mesh(values: Tensor, counts: Tensor, vertices: Tensor, topology: Topology) -> Tensor:
    """Each of `values` sums `counts` terms at one of `vertices`. Average the terms, then the meshes."""
    meshes = len(topology.sizes)
    if topology.vertex_meshes is None:
        total = values.sum() * safe_inverse(counts.sum())
    else:
        mesh = topology.vertex_meshes[vertices]
        total = (values * safe_inverse(counts.new_zeros(meshes).index_add(0, mesh, counts))[mesh]).sum()
    return total / max(values.shape[:-1].numel() * meshes, 1)


def edge_length_loss(vertices: Tensor, topology: Topology, *, target_length: float | Tensor = 0.0) -> Tensor:
    """The mean of (|vᵢ - vⱼ| - target_length)² over edges, then over meshes.

    A tensor of lengths broadcasts to (..., E), in the order of `topology.edges`.
    """
    vertices = widened("vertices", vertices, topology)
    first, second = topology.edges.unbind(1)
    lengths = safe_norm(vertices.index_select(-2, first) - vertices.index_select(-2, second))
    return _mean_per_mesh((lengths - target_length).square(), lengths.new_ones(first.shape), first, topology)


def normal_consistency_loss(vertices: Tensor, topology: Topology) -> Tensor:
    """The mean of 1 - cos(angle between normals) over the pairs of faces that share an edge, then over meshes.

    It does not depend on how the faces are wound.
    """
    normals = face_quantity(vertices, topology, "normal", "normal_consistency_loss")
    # Signed by the direction in which each face runs along an edge, the normals of a flat pair cancel.
    # So the sum over an edge's pairs of 1 + mᵃ·mᵇ follows from the sum of its m, without listing pairs.
    directions = (
        (topology.faces.roll(1, 1) - topology.faces.roll(-1, 1)).sign().unsqueeze(-1).to(normals.dtype)
    )
    signed = (normals.unsqueeze(-2) * directions).flatten(-3, -2)
    present = (signed.detach() != 0).any(-1, keepdim=True).to(normals.dtype)
    sums = multiply(topology.entry_sides, topology.side_entries, torch.cat([signed, present], dim=-1))
    sides = topology.entry_sides.starts.diff().to(normals.dtype)
    pairs = sides * (sides - 1) / 2
    values = ((pairs - sums[..., 3] / 2) + sums[..., :3].square().sum(-1) / 2) * (pairs > 0)
    return _mean_per_mesh(values, pairs, topology.neighbors.columns, topology)
