"""The specification of per-face and per-vertex normals and areas."""

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops.common.numerics import safe_inverse, safe_norm, unit_vectors
from geomops.common.row_sums import sum_entries, take_rows
from geomops.prepared.topology import Topology, as_topology, check_has_faces


def formula(vertices: Tensor, faces: Tensor, quantity: str) -> Tensor:
    """The "half_cotangents", "normal" or "area_vector" of each face, (..., F, 3), or its "area", (..., F, 1)."""
    corners = take_rows(vertices.to(accumulation_dtype(vertices.dtype)), faces)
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
    owners = torch.arange(faces.numel(), device=faces.device) // 3
    return sum_entries(per_face, faces.flatten(), owners, None, count)


def normals_at_vertices(vertices: Tensor, faces: Tensor) -> Tensor:
    """A normal is zero where the faces cancel, which leaves a sum no larger than its rounding error."""
    vertices, count = at_least_float32(vertices), vertices.shape[-2]
    sums = _sum_around_vertices(2 * formula(vertices, faces, "area_vector"), faces, count)
    corners = take_rows(vertices.detach(), faces)
    lengths = (corners - corners.roll(1, -2)).abs().amax(-1)
    noise = _sum_around_vertices((lengths * lengths.roll(1, -1)).amin(-1, keepdim=True), faces, count)
    cancels = sums.detach().abs().amax(-1, keepdim=True) <= 8 * torch.finfo(sums.dtype).eps * noise
    return unit_vectors(sums.masked_fill(cancels, 0))


def face_normals(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """`geomops.face_normals` in plain PyTorch."""
    topology = as_topology(topology, vertices)
    check_has_faces("face_normals", topology)
    return formula(vertices, topology.faces, "normal")


def face_areas(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """`geomops.face_areas` in plain PyTorch."""
    topology = as_topology(topology, vertices)
    check_has_faces("face_areas", topology)
    return formula(vertices, topology.faces, "area")[..., 0]


def vertex_normals(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """`geomops.vertex_normals` in plain PyTorch."""
    topology = as_topology(topology, vertices)
    check_has_faces("vertex_normals", topology)
    return normals_at_vertices(vertices, topology.faces)


def vertex_areas(vertices: Tensor, topology: Topology | Tensor) -> Tensor:
    """`geomops.vertex_areas` in plain PyTorch."""
    topology = as_topology(topology, vertices)
    check_has_faces("vertex_areas", topology)
    areas = formula(vertices, topology.faces, "area")
    return _sum_around_vertices(areas, topology.faces, topology.num_vertices)[..., 0] / 3
