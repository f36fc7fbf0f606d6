"""The specification of rotations and of the kinematic chain."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomops._runtime.dtypes import accumulation_dtype
from geomops.prepared.skeleton import Skeleton


def axis_angle_to_matrix(axis_angle: Tensor) -> Tensor:
    """`geomops.axis_angle_to_matrix` in plain PyTorch."""
    vector = axis_angle.to(accumulation_dtype(axis_angle.dtype)).unsqueeze(-2)
    square = vector.square().sum(-1, keepdim=True)
    small = square < 0.25
    near, angle = square.masked_fill(~small, 0), square.masked_fill(small, 1).sqrt()
    sine = versine = torch.zeros_like(square)
    for n in range(7, 0, -1):
        sine, versine = (
            1 - near * sine / (2 * n * (2 * n + 1)),
            1 - near * versine / ((2 * n + 1) * (2 * n + 2)),
        )
    sine, versine = (
        torch.where(small, sine, angle.sin() / angle),
        torch.where(small, versine / 2, (1 - angle.cos()) / angle**2),
    )
    identity, vector = torch.broadcast_tensors(torch.eye(3, dtype=vector.dtype, device=vector.device), vector)
    skew = torch.linalg.cross(identity, vector)
    return identity + sine * skew + versine * torch.linalg.cross(skew, vector)


def dual_quaternions(transforms: Tensor) -> Tensor:
    """(..., 16) rigid matrices to (..., 8): wxyz of the real part, then of the dual part."""
    m = transforms.unbind(-1)
    wx, wy, wz, xy, xz, yz = m[9] - m[6], m[2] - m[8], m[4] - m[1], m[1] + m[4], m[2] + m[8], m[6] + m[9]
    ww, xx = 1 + m[0] + m[5] + m[10], 1 + m[0] - m[5] - m[10]
    yy, zz = 1 - m[0] + m[5] - m[10], 1 - m[0] - m[5] + m[10]
    rows = torch.stack([ww, wx, wy, wz, wx, xx, xy, xz, wy, xy, yy, yz, wz, xz, yz, zz], dim=-1).unflatten(
        -1, (4, 4)
    )
    real = rows.take_along_dim(torch.stack([ww, xx, yy, zz], dim=-1).argmax(-1)[..., None, None], dim=-2)[
        ..., 0, :
    ]
    real = real / real.norm(dim=-1, keepdim=True)
    half, w, axis = transforms[..., 3:12:4] / 2, real[..., :1], real[..., 1:]
    return torch.cat(
        [real, -(half * axis).sum(-1, keepdim=True), half * w + torch.linalg.cross(half, axis)], dim=-1
    )


def _compose(first: Tensor, second: Tensor) -> Tensor:
    return (first.unsqueeze(-1) * second.unsqueeze(-3)).sum(-2)  # Not a matmul, which TF32 would round.


def chain_formula(rotations: Tensor, joints: Tensor, links: Tensor) -> tuple[Tensor, Tensor]:
    """Each round doubles the number of ancestors that a joint's transform includes."""
    count, column = links.shape[0], joints.unsqueeze(-1)
    offsets = column - _compose(rotations, column)
    last_row = torch.eye(4, dtype=joints.dtype, device=joints.device)[3:].expand(*offsets.shape[:-2], 1, 4)
    transforms = torch.cat(
        [torch.cat([rotations.expand(*offsets.shape[:-1], 3), offsets], dim=-1), last_row], dim=-2
    )
    above, covered = links[:, 1].long()[links[:, 0].argsort()], 1
    while covered < count:
        has_more = above >= 0
        transforms = torch.where(
            has_more[:, None, None], _compose(transforms[..., above, :, :], transforms), transforms
        )
        above, covered = torch.where(has_more, above[above], above), 2 * covered
    return _compose(transforms[..., :3, :], pad(column, (0, 0, 0, 1), value=1))[..., 0], transforms


def kinematic_chain(rotations: Tensor, joints: Tensor, skeleton: Skeleton) -> tuple[Tensor, Tensor]:
    """`geomops.kinematic_chain` in plain PyTorch."""
    dtype = accumulation_dtype(joints.dtype)
    return chain_formula(rotations.to(dtype), joints.to(dtype), skeleton.links)


def body_skeleton(
    pose: Tensor,
    betas: Tensor,
    translation: Tensor | None,
    joint_template: Tensor,
    joint_basis: Tensor,
    links: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of a body's blend shapes, its posed joints, and its transforms."""
    rotations = axis_angle_to_matrix(pose.unflatten(-1, (links.shape[0], 3)))
    bends = rotations[..., 1:, :, :] - torch.eye(3, dtype=pose.dtype, device=pose.device)
    rest = joint_template + (betas[..., None, None] * joint_basis[: betas.shape[-1]]).sum(-3)
    posed, transforms = chain_formula(rotations, rest, links)
    if translation is not None:
        shift = translation.unsqueeze(-2)
        posed, transforms = posed + shift, transforms + pad(shift.unsqueeze(-1), (3, 0, 0, 1))
    return torch.cat([bends.flatten(-3), betas], dim=-1), posed, transforms
