"""The specification of the winding number, and of the repair that comes before it."""

import math

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.numerics import safe_norm
from geomops.reference.surface.face_geometry import formula as face_formula


def repaired_orientation(vertices: Tensor, faces: Tensor) -> Tensor:
    """1 or -1 per face: weld equal vertices, spread orientation across two-face edges, keep each patch's majority."""
    welded = (vertices + 0).unique(dim=0, return_inverse=True)[1][faces]
    proper = (welded != welded.roll(1, 1)).all(1).nonzero()[:, 0]
    starts, ends, owners = (
        welded[proper].flatten(),
        welded[proper].roll(-1, 1).flatten(),
        proper.repeat_interleave(3),
    )
    edges, order = (starts.minimum(ends) * len(vertices) + starts.maximum(ends)).sort(stable=True)
    counts = edges.unique_consecutive(return_counts=True)[1]
    first, second = order[(counts == 2).repeat_interleave(counts)].view(-1, 2).unbind(1)
    agree = torch.where(starts[first] == starts[second], -1, 1).repeat(2)
    source, target = owners[torch.cat([first, second])], owners[torch.cat([second, first])]
    # Each face takes the lowest face of its patch as its label, with its orientation relative to that face.
    patch, orientation = (
        torch.arange(len(faces), device=faces.device),
        torch.ones_like(faces[:, 0], dtype=torch.int64),
    )
    while True:
        offers = 2 * patch[source] + (orientation[source] * agree < 0)
        best = (2 * patch).scatter_reduce(0, target, offers, "amin")
        if not (best < 2 * patch).any():
            break
        orientation, patch = torch.where(best < 2 * patch, 1 - 2 * (best % 2), orientation), best // 2
    areas = face_formula(vertices, faces, "area")[:, 0]
    balance = torch.zeros_like(areas).index_add(0, patch, areas * orientation)
    return torch.where(balance[patch] < 0, -orientation, orientation)


def formula(points: Tensor, corners: Tensor, orientation: Tensor) -> Tensor:
    """The solid angle of (..., F, 3, 3) corners with (..., F) orientations, at (..., P, 3) points, over 4π."""
    a, b, c = (corners.unsqueeze(-4) - points[..., None, None, :]).unbind(-2)
    to_a, to_b, to_c = safe_norm(a), safe_norm(b), safe_norm(c)
    sine = (a * torch.linalg.cross(b - a, c - a)).sum(-1)
    cosine = to_a * to_b * to_c + (a * b).sum(-1) * to_c + (b * c).sum(-1) * to_a + (c * a).sum(-1) * to_b
    size = (to_a * to_b * to_c).detach()
    size = size.masked_fill(size == 0, 1)
    angles = torch.atan2(sine / size, (cosine / size).masked_fill((sine == 0) & (cosine == 0), 1))
    return (angles * orientation.unsqueeze(-2)).sum(-1) / (2 * math.pi)


def first_mesh_orientation(vertices: Tensor, faces: Tensor) -> Tensor:
    if vertices.numel() == 0:
        return torch.ones_like(faces[:, 0])
    return repaired_orientation(vertices.detach().reshape(-1, *vertices.shape[-2:])[0], faces)


def winding_number(points: Tensor, vertices: Tensor, faces: Tensor) -> Tensor:
    """`geomops.winding_number` in plain PyTorch."""
    vertices = vertices.to(accumulation_dtype(vertices.dtype))
    return formula(
        points.to(vertices.dtype), vertices[..., faces, :], first_mesh_orientation(vertices, faces)
    )
