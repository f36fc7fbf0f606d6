"""The specification of the Laplacians and their loss."""

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.numerics import safe_inverse, safe_norm
from geomops.common.row_sums import sum_entries
from geomops.common.sparse import needs_vertices, required_vertices
from geomops.common.surface import inverse_areas
from geomops.prepared.topology import Topology, as_topology, check_has_faces
from geomops.reference.surface import face_geometry


def formula(x: Tensor, rows: Tensor, columns: Tensor, weights: Tensor | None, scale: Tensor | None) -> Tensor:
    """scale_i Σ weights (x_i - x_j) over the entries (i, j), in at least float32."""
    total = sum_entries(
        x.to(accumulation_dtype(x.dtype)), rows, columns, weights, x.shape[-2], differences=True
    )
    return total if scale is None else total * scale.unsqueeze(-1)


def residual_sizes(residuals: Tensor, squared: bool) -> Tensor:
    return residuals.square().sum(-1) if squared else safe_norm(residuals)


def _apply(
    x: Tensor, topology: Topology, weights: str, normalize: str | None, vertices: Tensor | None
) -> Tensor:
    mesh = required_vertices(vertices, weights, normalize) if needs_vertices(weights, normalize) else x
    if weights == "uniform":
        pairs = topology.edges
        values = torch.ones(pairs.shape[0], dtype=accumulation_dtype(x.dtype), device=x.device)
    else:
        check_has_faces("weights='cotangent'", topology)
        pairs = torch.stack([topology.faces.roll(1, 1), topology.faces.roll(-1, 1)], dim=-1).flatten(0, 1)
        values = face_geometry.formula(mesh, topology.faces, "half_cotangents").flatten(-2)
    rows, columns = torch.cat([pairs, pairs.flip(1)]).unbind(1)
    values = torch.cat([values, values], dim=-1)
    if normalize is None:
        return formula(x, rows, columns, values, None)
    if normalize == "area":
        scale = inverse_areas(mesh, lambda v: face_geometry.vertex_areas(v, topology))
    else:
        degrees = values.new_zeros((*values.shape[:-1], topology.num_vertices)).scatter_add(
            -1, rows.long().expand_as(values), values
        )
        scale = safe_inverse(degrees)
    return formula(x, rows, columns, values, scale)


def laplacian(
    x: Tensor,
    topology: Topology | Tensor,
    *,
    weights: str = "uniform",
    normalize: str | None = "degree",
    vertices: Tensor | None = None,
) -> Tensor:
    """`geomops.laplacian` in plain PyTorch."""
    topology = as_topology(topology, x)
    return _apply(x, topology, weights, normalize, vertices).to(x.dtype)


def laplacian_loss(
    vertices: Tensor,
    topology: Topology | Tensor,
    *,
    target: Tensor | None = None,
    weights: str = "uniform",
    normalize: str | None = "degree",
    squared: bool = False,
    detach_weights: bool | None = None,
) -> Tensor:
    """`geomops.laplacian_loss` in plain PyTorch."""
    topology = as_topology(topology, vertices)
    if detach_weights is None:
        detach_weights = target is None

    def of(mesh: Tensor) -> Tensor:
        return _apply(mesh, topology, weights, normalize, mesh.detach() if detach_weights else mesh)

    sizes = residual_sizes(of(vertices) if target is None else of(vertices) - of(target), squared)
    per_mesh = torch.stack(
        [part.sum(-1) / max(part.shape[-1], 1) for part in sizes.split(list(topology.sizes), -1)]
    )
    return per_mesh.sum() / max(per_mesh.numel(), 1)
