"""The specification of mesh distance: every point against every face."""

import math

import torch
from torch import Tensor

from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.torch_private import first_unwrapped, outside_transforms
from geomops.common.mesh_query import (
    AGAINST_NORMAL,
    INTERIOR,
    NEGATIVE,
    ON_SURFACE,
    UNDEFINED,
    Closest,
    MaxDistance,
    query_options,
)
from geomops.common.numerics import safe_inverse, safe_norm, unit_vectors
from geomops.prepared.triangle_tree import TriangleTree, Weighting, weightings

from . import winding_number as winding

PAIRS_AT_ONCE = 2**20  # Queries are taken in runs, so that memory does not grow with queries × faces.


def _first_mesh_weighting(vertices: Tensor, faces: Tensor, sign: str) -> Weighting:
    """The weights of a sign are prepared data: a solid's come from rays that the build casts."""
    if sign == "none" or vertices.numel() == 0:
        return Weighting(weights=torch.ones_like(faces[:, 0]), is_one_sided=False)
    with outside_transforms():
        first = first_unwrapped(vertices).reshape(-1, *vertices.shape[-2:])[0]
        tree = TriangleTree([(first, first_unwrapped(faces))], sign)
        return weightings(tree.data, tree.sizes, len(faces))[0]


def _inner_sign(corners: Tensor, weights: Tensor) -> Tensor:
    """(..., 1): the sign of the volume, or 0 if the surface is too open to have one."""
    a, b, c = (corners - corners[..., :1, :1, :]).unbind(-2)
    areas = torch.linalg.cross(b - a, c - a) * weights.unsqueeze(-1)
    volume, uncertainty = _dot(a, areas).sum(-1), areas.sum(-2).abs().amax(-1) * safe_norm(a).amax(-1)
    return (volume.sign() * (volume.abs() > uncertainty)).unsqueeze(-1)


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
    """For each point and face: whether none is nearer, and the corner bits of the face's closest feature."""
    offsets = corners.unsqueeze(-4) - points[..., None, None, :]
    in_plane, along, normal = _candidates(offsets)
    starts, along = offsets.roll(-1, -2), along.clamp(0, 1)
    distance, side = safe_norm(starts + (offsets.roll(1, -2) - starts) * along.unsqueeze(-1)).min(-1)
    place = along.gather(-1, side.unsqueeze(-1))[..., 0]
    bits = (place < 1) * 2 ** ((side + 1) % 3) + (place > 0) * 2 ** ((side + 2) % 3)
    interior = (in_plane >= -8 * torch.finfo(points.dtype).eps).all(-1) & (normal != 0).any(-1)
    distance = torch.where(interior, _dot(normal, offsets[..., 0, :]).abs(), distance)
    rounding = 8 * torch.finfo(points.dtype).eps * offsets.abs().flatten(-2).amax(-1)
    return distance <= distance.amin(-1, keepdim=True) + rounding, bits.masked_fill(interior, INTERIOR)


def _pseudonormals(corners: Tensor, weights: Tensor, is_nearest: Tensor, bits: Tensor) -> Tensor:
    """(..., P, 3): the normals of the nearest faces, each times the angle that it covers at the closest point."""
    forward, backward = corners.roll(-1, -2) - corners, corners.roll(1, -2) - corners
    normals = torch.linalg.cross(forward, backward)
    angles = torch.atan2(safe_norm(normals), _dot(forward, backward)).unsqueeze(-3)
    used = _used_corners(bits)
    covered = torch.where(used.sum(-1) == 1, (angles * used).sum(-1), math.pi)
    return (covered * is_nearest * weights) @ unit_vectors(normals[..., 0, :])


def select_faces(corners: Tensor, face: Tensor) -> Tensor:
    """The (..., P, 3, 3) corners of each query's face. Face -1 gets those of face 0."""
    return corners.expand(*face.shape[:-1], -1, 3, 3).take_along_dim(
        face.clamp_min(0)[..., None, None], dim=-3
    )


def choose(
    points: Tensor, corners: Tensor, weighting: Weighting, sign: str, inside: float, outside: float
) -> tuple[Tensor, Tensor]:
    """The face and state of (..., P, 3) points, whose batch shape covers that of the (..., F, 3, 3) corners."""
    step = max(PAIRS_AT_ONCE // max(points.shape[:-2].numel() * corners.shape[-3], 1), 1)
    if points.shape[-2] > step:
        parts = [choose(part, corners, weighting, sign, inside, outside) for part in points.split(step, -2)]
        return torch.cat([face for face, _ in parts], -1), torch.cat([state for _, state in parts], -1)
    points, corners, weights = points.detach(), corners.detach(), weighting.weights
    is_nearest, all_bits = _nearest(points, corners)
    face = is_nearest.byte().argmax(-1)  # Of equally near faces, argmax takes the one with the lowest index.
    bits = all_bits.gather(-1, face.unsqueeze(-1))[..., 0]
    chosen, epsilon = select_faces(corners, face), torch.finfo(points.dtype).eps
    residual = points - formula(points, chosen, bits, inside, outside)[2]
    normal = _candidates(chosen - points.unsqueeze(-2))[2]
    distance, above = safe_norm(residual), _dot(residual, normal)
    on_surface = distance <= 8 * epsilon * (chosen - points.unsqueeze(-2)).abs().flatten(-2).amax(-1)
    negative, against = torch.zeros_like(on_surface), above < 0
    if sign == "normal":
        is_behind = _dot(residual, _pseudonormals(corners, weights, is_nearest, all_bits)) < 0
        is_inside = torch.where(on_surface, weights[face] < 0, is_behind)
    elif sign == "solid":
        # On the surface, what matters is whether the normal points inside, judged just off the face's centre.
        center = chosen.mean(-2)
        size = 2 * center.abs().amax(-1) + 32 * (chosen - center.unsqueeze(-2)).abs().flatten(-2).amax(-1)
        probes = torch.where(
            on_surface.unsqueeze(-1), center + normal * (epsilon * size).unsqueeze(-1), points
        )
        value = winding.formula(probes, corners, weights)
        is_inside = value.abs() > 0.5
        if weighting.is_one_sided:
            is_inside &= value * _inner_sign(corners, weights) >= 0
    if sign != "none":
        negative = torch.where(on_surface, torch.where(is_inside, above > 0, above < 0), is_inside)
        against = torch.where(on_surface, is_inside, against != negative)
    clamped = distance > torch.full_like(distance, outside).masked_fill(negative, inside)
    state = (bits + on_surface * ON_SURFACE + against * AGAINST_NORMAL) * ~clamped + negative * NEGATIVE
    undefined = ~points.isfinite().all(-1)
    return face.masked_fill(clamped | undefined, -1), state.masked_fill(undefined, UNDEFINED).to(torch.uint8)


def closest_points(
    points: Tensor,
    vertices: Tensor,
    faces: Tensor,
    *,
    signed: bool = True,
    sign: str = "solid",
    max_distance: MaxDistance = None,
) -> Closest:
    """`geomops.closest_points` in plain PyTorch."""
    vertices = vertices.to(accumulation_dtype(vertices.dtype))
    batch = broadcast_batches(points=points.shape[:-2], vertices=vertices.shape[:-2])
    points, corners = points.to(vertices.dtype).expand(*batch, -1, 3), vertices[..., faces, :]
    sign, *limits = query_options(signed, sign, max_distance)
    face, state = choose(points, corners, _first_mesh_weighting(vertices, faces, sign), sign, *limits)
    distance, *rest = formula(points, select_faces(corners, face), state, *limits)
    return Closest(distance, face, *rest)


def mesh_sdf(
    points: Tensor,
    vertices: Tensor,
    faces: Tensor,
    *,
    signed: bool = True,
    sign: str = "solid",
    max_distance: MaxDistance = None,
) -> Tensor:
    """`geomops.mesh_sdf` in plain PyTorch."""
    return closest_points(
        points, vertices, faces, signed=signed, sign=sign, max_distance=max_distance
    ).distance
