"""The specification of per-face and per-vertex normals and areas."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops.common.numerics import safe_inverse, safe_norm, unit_vectors
from geomops.prepared.topology import Topology


def formula(vertices: Tensor, faces: Tensor, quantity: str) -> Tensor:
    """(..., F, 3), or (..., F, 1) for "area"."""
    corners = vertices.to(accumulation_dtype(vertices.dtype))[..., faces, :]
    sides = corners.roll(1, -2) - corners.roll(-1, -2)
    if quantity == "area_vector":
        return torch.linalg.cross(sides[..., 1, :], sides[..., 2, :]) / 2
    size = sides.detach().abs().flatten(-2).amax(-1, keepdim=True)
    sides = sides * safe_inverse(size).unsqueeze(-1)
    cross = torch.linalg.cross(sides[..., 1, :], sides[..., 2, :])
    doubled = safe_norm(cross).unsqueeze(-1)
    longest = sides.square().sum(-1).amax(-1, keepdim=True)
    doubled = doubled.masked_fill(doubled <= 4 * torch.finfo(doubled.dtype).eps * longest, 0)
    if quantity == "area":
        return doubled * size * size / 2
    if quantity == "normal":
        return cross * safe_inverse(doubled)
    return -(sides.roll(1, -2) * sides.roll(-1, -2)).sum(-1) * safe_inverse(doubled) / 2


def _sum_around_vertices(per_face: Tensor, faces: Tensor, count: int) -> Tensor:
    total = per_face.new_zeros((*per_face.shape[:-2], count, per_face.shape[-1]))
    return total.index_add(-2, faces.flatten().long(), per_face.repeat_interleave(3, dim=-2))


def normals_at_vertices(vertices: Tensor, faces: Tensor) -> Tensor:
    """Zero where the faces cancel, and leave a sum no larger than its rounding error."""
    vertices, count = at_least_float32(vertices), vertices.shape[-2]
    sums = _sum_around_vertices(2 * formula(vertices, faces, "area_vector"), faces, count)
    corners = vertices.detach()[..., faces, :]
    lengths = (corners - corners.roll(1, -2)).abs().amax(-1)
    noise = _sum_around_vertices((lengths * lengths.roll(1, -1)).amin(-1, keepdim=True), faces, count)
    cancels = sums.detach().abs().amax(-1, keepdim=True) <= 8 * torch.finfo(sums.dtype).eps * noise
    return unit_vectors(sums.masked_fill(cancels, 0))


def face_normals(vertices: Tensor, topology: Topology) -> Tensor:
    """`geomops.face_normals` in plain PyTorch."""
    return formula(vertices, topology.faces, "normal")


def face_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """`geomops.face_areas` in plain PyTorch."""
    return formula(vertices, topology.faces, "area")[..., 0]


def vertex_normals(vertices: Tensor, topology: Topology) -> Tensor:
    """`geomops.vertex_normals` in plain PyTorch."""
    return normals_at_vertices(vertices, topology.faces)


def vertex_areas(vertices: Tensor, topology: Topology) -> Tensor:
    """`geomops.vertex_areas` in plain PyTorch."""
    return (
        _sum_around_vertices(
            formula(vertices, topology.faces, "area"), topology.faces, topology.num_vertices
        )[..., 0]
        / 3
    )


def inverse_areas(vertices: Tensor, areas_of: Callable[[Tensor], Tensor]) -> Tensor:
    """1 / areas_of(vertices), or zero, with derivatives that stay in range at any scale.

    A second derivative by a tiny area overflows long before that by the vertices does. So the areas are those
    of a copy that an exact power of two has scaled to a size of about a thousand.
    """
    vertices = at_least_float32(vertices)
    size = pad(vertices.detach().flatten(-2).nan_to_num(0, 0, 0).abs(), (0, 1), value=2.0**-40).amax(-1, True)
    factor = (10 - size.log2().round()).exp2()
    return safe_inverse(areas_of(vertices * factor.unsqueeze(-1))) * factor.square()
