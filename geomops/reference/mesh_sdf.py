"""The specification of mesh distance: every point against every face."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.checks import accumulation_dtype, broadcast_batches
from . import winding_number as winding
from .face_geometry import safe_inverse, safe_norm, unit_vectors

# The bits of a query's state; see csrc/mesh_sdf/closest.h.
INTERIOR, NEGATIVE, ON_SURFACE, AGAINST_NORMAL, UNDEFINED = 7, 8, 16, 32, 64
PAIRS_AT_ONCE = 2**20

MaxDistance = float | tuple[float, float] | None


class Closest(NamedTuple):
    distance: Tensor  # (..., P)
    face: Tensor  # (..., P) int64; -1 where max_distance clamps
    barycentric: Tensor  # (..., P, 3), the weights of that face's corners
    point: Tensor  # (..., P, 3)
    gradient: Tensor  # (..., P, 3), the unit gradient of the distance


def distance_limits(max_distance: MaxDistance, signed: bool) -> tuple[float, float]:
    """(inside, outside)."""
    if max_distance is None:
        return math.inf, math.inf
    is_pair = isinstance(max_distance, tuple | list)
    limits = list(max_distance) if isinstance(max_distance, tuple | list) else [max_distance] * 2
    if len(limits) != 2 or (is_pair and not signed):
        raise ValueError(
            f"max_distance must be a number, or (inside, outside) if signed; got {max_distance!r}"
        )
    inside, outside = (math.inf if limit is None else float(limit) for limit in limits)
    if not (inside >= 0 and outside >= 0):
        raise ValueError(f"max_distance must not be negative, got {max_distance!r}")
    return inside, outside


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _candidates(offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For corners relative to the query: the weights within the plane, the place along each side, and the normal."""
    size = offsets.detach().diff(dim=-2).abs().flatten(-2).amax(-1)
    scaled = offsets * safe_inverse(size)[..., None, None]
    starts = scaled.roll(-1, -2)
    sides = scaled.roll(1, -2) - starts
    squares = _dot(sides, sides)
    normal = torch.linalg.cross(sides[..., 1, :], sides[..., 2, :])
    solid = _dot(normal, normal) > torch.finfo(offsets.dtype).eps * squares.amax(-1).square()
    normal = normal * solid.unsqueeze(-1)
    in_plane = _dot(torch.linalg.cross(starts, sides), normal.unsqueeze(-2)) * safe_inverse(
        _dot(normal, normal)
    ).unsqueeze(-1)
    return in_plane, -_dot(starts, sides) * safe_inverse(squares), unit_vectors(normal)


def _feature_weights(in_plane: Tensor, along: Tensor, used: Tensor) -> Tensor:
    """The weights of the projection on the plane, side or corner whose corners are `used`."""
    count, along = used.sum(-1, keepdim=True), along * ~used
    on_side = along.roll(-1, -1) + ((1 - along) * ~used).roll(1, -1)
    return torch.where(count == 3, in_plane, torch.where(count == 2, on_side, used.to(along.dtype)))


def _used_corners(state: Tensor) -> Tensor:
    return torch.stack([state & 1, state & 2, state & 4], dim=-1) != 0


def formula(
    points: Tensor, corners: Tensor, state: Tensor, inside: float, outside: float
) -> tuple[Tensor, ...]:
    """The distance, weights, closest point and gradient, given each point's (..., 3, 3) face and its state."""
    offsets = corners - points.unsqueeze(-2)
    in_plane, along, normal = _candidates(offsets)
    weights = _feature_weights(in_plane, along, _used_corners(state))
    residual = -(offsets * weights.unsqueeze(-1)).sum(-2)
    negative, found = (state & NEGATIVE) != 0, (state & INTERIOR) != 0
    flat = ((state & INTERIOR) == INTERIOR) | ((state & ON_SURFACE) != 0)
    normal = torch.where(((state & AGAINST_NORMAL) != 0).unsqueeze(-1), -normal, normal)
    radial = unit_vectors(residual.masked_fill(flat.unsqueeze(-1), 0))
    gradient = torch.where(flat.unsqueeze(-1), normal, torch.where(negative.unsqueeze(-1), -radial, radial))
    clamped = torch.full_like(along[..., 0], outside).masked_fill(negative, -inside)
    distance = torch.where(found, _dot(gradient, residual), clamped).masked_fill(state == UNDEFINED, math.nan)
    return distance, weights, points - residual, gradient


def _nearest(points: Tensor, corners: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's nearest face, and the corner bits of the feature on it."""
    offsets = corners.unsqueeze(-4) - points[..., None, None, :]
    in_plane, along, normal = _candidates(offsets)
    starts, along = offsets.roll(-1, -2), along.clamp(0, 1)
    distance, side = safe_norm(starts + (offsets.roll(1, -2) - starts) * along.unsqueeze(-1)).min(-1)
    place = along.gather(-1, side.unsqueeze(-1))[..., 0]
    bits = (place < 1) * 2 ** ((side + 1) % 3) + (place > 0) * 2 ** ((side + 2) % 3)
    interior = (in_plane >= -8 * torch.finfo(points.dtype).eps).all(-1) & (normal != 0).any(-1)
    distance = torch.where(interior, _dot(normal, offsets[..., 0, :]).abs(), distance)
    rounding = 8 * torch.finfo(points.dtype).eps * offsets.abs().flatten(-2).amax(-1)
    face = (
        (distance <= distance.amin(-1, keepdim=True) + rounding).byte().argmax(-1, keepdim=True)
    )  # The lowest.
    return face[..., 0], bits.masked_fill(interior, INTERIOR).gather(-1, face)[..., 0]


def select_faces(corners: Tensor, face: Tensor) -> Tensor:
    return corners.expand(*face.shape[:-1], -1, 3, 3).take_along_dim(
        face.clamp_min(0)[..., None, None], dim=-3
    )


def choose(
    points: Tensor, corners: Tensor, orientation: Tensor, signed: bool, inside: float, outside: float
) -> tuple[Tensor, Tensor]:
    """The face and state of (..., P, 3) points, whose batch shape covers that of the (..., F, 3, 3) corners."""
    step = max(PAIRS_AT_ONCE // max(points.shape[:-2].numel() * corners.shape[-3], 1), 1)
    if points.shape[-2] > step:
        parts = [
            choose(part, corners, orientation, signed, inside, outside) for part in points.split(step, -2)
        ]
        return torch.cat([face for face, _ in parts], -1), torch.cat([state for _, state in parts], -1)
    points, corners = points.detach(), corners.detach()
    face, bits = _nearest(points, corners)
    chosen, epsilon = select_faces(corners, face), torch.finfo(points.dtype).eps
    residual = points - formula(points, chosen, bits, inside, outside)[2]
    normal = _candidates(chosen - points.unsqueeze(-2))[2]
    distance, above = safe_norm(residual), _dot(residual, normal)
    on_surface = distance <= 8 * epsilon * (chosen - points.unsqueeze(-2)).abs().flatten(-2).amax(-1)
    negative, against = torch.zeros_like(on_surface), above < 0
    if signed:
        # On the surface, what matters is whether the normal points inside, judged just off the face's centre.
        center = chosen.mean(-2)
        size = 2 * center.abs().amax(-1) + 32 * (chosen - center.unsqueeze(-2)).abs().flatten(-2).amax(-1)
        probes = torch.where(
            on_surface.unsqueeze(-1), center + normal * (epsilon * size).unsqueeze(-1), points
        )
        is_inside = winding.formula(probes, corners, orientation).abs() > 0.5
        negative = torch.where(on_surface, torch.where(is_inside, above > 0, above < 0), is_inside)
        against = torch.where(on_surface, is_inside, against != negative)
    clamped = distance > torch.full_like(distance, outside).masked_fill(negative, inside)
    state = (bits + on_surface * ON_SURFACE + against * AGAINST_NORMAL) * ~clamped + negative * NEGATIVE
    undefined = ~points.isfinite().all(-1)
    return face.masked_fill(clamped | undefined, -1), state.masked_fill(undefined, UNDEFINED).to(torch.uint8)


def closest_points(
    points: Tensor, vertices: Tensor, faces: Tensor, *, signed: bool = True, max_distance: MaxDistance = None
) -> Closest:
    """`geomops.closest_points` in plain PyTorch."""
    vertices = vertices.to(accumulation_dtype(vertices.dtype))
    batch = broadcast_batches(points=points.shape[:-2], vertices=vertices.shape[:-2])
    points, corners = points.to(vertices.dtype).expand(*batch, -1, 3), vertices[..., faces, :]
    limits = distance_limits(max_distance, signed)
    face, state = choose(points, corners, winding.first_mesh_orientation(vertices, faces), signed, *limits)
    distance, *rest = formula(points, select_faces(corners, face), state, *limits)
    return Closest(distance, face, *rest)


def mesh_sdf(
    points: Tensor, vertices: Tensor, faces: Tensor, *, signed: bool = True, max_distance: MaxDistance = None
) -> Tensor:
    """`geomops.mesh_sdf` in plain PyTorch."""
    return closest_points(points, vertices, faces, signed=signed, max_distance=max_distance).distance
