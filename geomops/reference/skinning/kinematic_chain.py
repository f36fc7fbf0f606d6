"""The specification of the kinematic chain."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from geomops._runtime.dtypes import accumulation_dtype
from geomops.prepared.skeleton import Skeleton, as_skeleton


def _product(first: Tensor, second: Tensor) -> Tensor:
    """A matrix product that TF32 cannot round, as it would a matmul."""
    return (first.unsqueeze(-1) * second.unsqueeze(-3)).sum(-2)


def formula(rotations: Tensor, joints: Tensor, links: Tensor) -> tuple[Tensor, Tensor]:
    """The posed joints and their transforms, for the `links` of a Skeleton."""
    count, column = links.shape[0], joints.unsqueeze(-1)
    offsets = column - _product(rotations, column)
    last_row = torch.eye(4, dtype=joints.dtype, device=joints.device)[3:].expand(*offsets.shape[:-2], 1, 4)
    transforms = torch.cat(
        [torch.cat([rotations.expand(*offsets.shape[:-1], 3), offsets], dim=-1), last_row], dim=-2
    )
    # Each round doubles the ancestors that a transform includes, so the rounds depend only on the joint count.
    above, covered = links[:, 1].long()[links[:, 0].argsort()], 1
    while covered < count:
        has_more = above >= 0
        transforms = torch.where(
            has_more[:, None, None], _product(transforms[..., above, :, :], transforms), transforms
        )
        above, covered = torch.where(has_more, above[above], above), 2 * covered
    return _product(transforms[..., :3, :], pad(column, (0, 0, 0, 1), value=1))[..., 0], transforms


def kinematic_chain(rotations: Tensor, joints: Tensor, skeleton: Skeleton | Any) -> tuple[Tensor, Tensor]:
    """`geomops.kinematic_chain` in plain PyTorch."""
    dtype = accumulation_dtype(joints.dtype)
    return formula(rotations.to(dtype), joints.to(dtype), as_skeleton(skeleton, joints.device).links)
