"""The specification of the losses on edge lengths and on angles between faces."""

import torch
from torch import Tensor

from geomops._runtime.dtypes import at_least_float32
from geomops.common.numerics import safe_inverse, safe_norm
from geomops.prepared.topology import Topology, as_topology, check_has_faces
from geomops.reference.sparse import sparse_product

from .face_geometry import face_normals


def formula(
    x: Tensor,
    starts: Tensor,
    columns: Tensor,
    signs: Tensor,
    row_weights: Tensor | None,
    zero_costs: Tensor | None,
    target: float | Tensor,
) -> Tensor:
    sums = sparse_product.formula(x, starts, columns, signs)
    # Without a target there is no root, which has no second derivative at zero.
    errors = (
        (safe_norm(sums) - target).square() if isinstance(target, Tensor) or target else sums.square().sum(-1)
    )
    total = (errors / max(errors.shape[-1], 1) if row_weights is None else errors * row_weights).sum(-1)
    return total if zero_costs is None else total + ((x == 0).all(-1) * zero_costs).sum(-1)


def _mean_per_mesh(values: Tensor, vertices: Tensor, topology: Topology) -> Tensor:
    """The mean within each mesh, and then over meshes. Value i belongs to the mesh of `vertices[i]`."""
    meshes = len(topology.sizes)
    mesh = torch.zeros_like(vertices) if topology.vertex_meshes is None else topology.vertex_meshes[vertices]
    row_weights = safe_inverse(mesh.bincount(minlength=meshes).to(values.dtype))[mesh]
    return (values * row_weights).sum() / max(values.shape[:-1].numel() * meshes, 1)


def edge_length_loss(
    vertices: Tensor, topology: Topology | Tensor, *, target_length: float | Tensor = 0.0
) -> Tensor:
    """`geomops.edge_length_loss` in plain PyTorch."""
    topology = as_topology(topology, vertices)
    vertices, (first, second) = at_least_float32(vertices), topology.edges.unbind(1)
    lengths = safe_norm(vertices[..., first, :] - vertices[..., second, :])
    return _mean_per_mesh((lengths - target_length).square(), first, topology)


def normal_consistency_loss(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """`geomops.normal_consistency_loss` in plain PyTorch. It compares every side of a face with every other."""
    topology = as_topology(topology, vertices)
    check_has_faces("normal_consistency_loss", topology)
    start, end = topology.faces.flatten(), topology.faces.roll(-1, 1).flatten()
    edge = start.minimum(end) * topology.num_vertices + start.maximum(end)
    first, second = ((edge[:, None] == edge) & (start != end)).triu(1).nonzero().unbind(1)
    # Two faces that are wound alike run along their edge in opposite directions.
    alike, normals = torch.where(start[first] == start[second], -1, 1), face_normals(vertices, topology)
    cosines = alike * (normals[..., first // 3, :] * normals[..., second // 3, :]).sum(-1)
    return _mean_per_mesh(1 - cosines, start[first], topology)
