"""The specification of ray casting: every ray against every face."""

import math

import torch
from torch import Tensor

from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.mesh_query import RayHits, distance_limits
from geomops.common.numerics import safe_inverse

from .mesh_sdf import PAIRS_AT_ONCE, select_faces


def _volumes(offsets: Tensor, directions: Tensor) -> Tensor:
    """For corners relative to the origin: the volume that the direction spans with the side facing each."""
    starts, ends = offsets.roll(-1, -2), offsets.roll(1, -2)
    # Reversing a side negates this exactly, so the two faces at a side never both miss.
    return (torch.linalg.cross(starts + ends, ends - starts) * directions.unsqueeze(-2)).sum(-1)


def _distance_and_weights(offsets: Tensor, directions: Tensor, volumes: Tensor) -> tuple[Tensor, Tensor]:
    weights = volumes * safe_inverse(volumes.sum(-1, keepdim=True))
    reached = (offsets * weights.unsqueeze(-1)).sum(-2)
    return (reached * directions).sum(-1) * safe_inverse(directions.square().sum(-1)), weights


def formula(origins: Tensor, directions: Tensor, corners: Tensor, face: Tensor) -> tuple[Tensor, Tensor]:
    """The distance and weights at which each ray meets the plane of its (..., 3, 3) face, unless that is -1."""
    missed, undefined = face < 0, ~(origins.isfinite() & directions.isfinite()).all(-1)
    offsets = (corners - origins.unsqueeze(-2)).masked_fill(missed[..., None, None], 0)
    directions = directions.masked_fill(missed.unsqueeze(-1), 0)
    distance, weights = _distance_and_weights(offsets, directions, _volumes(offsets, directions))
    return (
        distance.masked_fill(missed, math.inf).masked_fill(undefined, math.nan),
        weights.masked_fill(undefined.unsqueeze(-1), math.nan),
    )


def first_faces(origins: Tensor, directions: Tensor, corners: Tensor, max_distance: float) -> Tensor:
    """The first of the (..., F, 3, 3) faces that each (..., P, 3) ray meets, or -1."""
    step = max(PAIRS_AT_ONCE // max(origins.shape[:-2].numel() * corners.shape[-3], 1), 1)
    if origins.shape[-2] > step:
        parts = zip(origins.split(step, -2), directions.split(step, -2), strict=True)
        return torch.cat([first_faces(*rays, corners, max_distance) for rays in parts], -1)
    offsets = corners.detach().unsqueeze(-4) - origins.detach()[..., None, None, :]
    directions = directions.detach().unsqueeze(-2)
    volumes = _volumes(offsets, directions)
    distance, _ = _distance_and_weights(offsets, directions, volumes)
    within = (volumes >= 0).all(-1) != (volumes <= 0).all(-1)
    nearest, face = distance.where(within & (distance >= 0) & (distance <= max_distance), math.inf).min(-1)
    return face.masked_fill(nearest.isinf(), -1)


def cast_rays(
    origins: Tensor, directions: Tensor, vertices: Tensor, faces: Tensor, *, max_distance: float | None = None
) -> RayHits:
    """`geomops.MeshSDF(vertices, faces).cast_rays` in plain PyTorch."""
    vertices = vertices.to(accumulation_dtype(vertices.dtype))
    origins, directions = torch.broadcast_tensors(origins.to(vertices.dtype), directions.to(vertices.dtype))
    batch = broadcast_batches(rays=origins.shape[:-2], vertices=vertices.shape[:-2])
    origins, directions = origins.expand(*batch, -1, 3), directions.expand(*batch, -1, 3)
    corners = vertices[..., faces, :]
    _, limit = distance_limits(max_distance, signed=False)
    face = first_faces(origins, directions, corners, limit)
    distance, weights = formula(origins, directions, select_faces(corners, face), face)
    return RayHits(distance=distance, face=face, barycentric=weights)
