"""The specification of what a body model does per joint."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import kinematic_chain
from .convert_joints import axis_angle_to_matrix


def _shifts(coefficients: Tensor, directions: Tensor) -> Tensor:
    return (coefficients[..., None, None] * directions[: coefficients.shape[-1]]).sum(-3)


def body_skeleton(
    betas: Tensor,
    expression: Tensor | None,
    pose: Tensor | None,
    rotations: Tensor | None,
    translation: Tensor | None,
    pose_mean: Tensor | None,
    joint_template: Tensor,
    joint_basis: Tensor,
    links: Tensor,
    expression_start: int,
    pose_features: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of a body's blend shapes, its posed joints, and its transforms."""
    if pose is not None:
        pose = pose if pose_mean is None else pose + pose_mean
        rotations = axis_angle_to_matrix(pose.unflatten(-1, (links.shape[0], 3)))
    assert rotations is not None
    rest, features = joint_template + _shifts(betas, joint_basis), []
    if expression is not None:
        rest = rest + _shifts(expression, joint_basis[expression_start:])
        features.append(expression.flip(-1))
    if pose_features:
        identity = torch.eye(3, dtype=betas.dtype, device=betas.device)
        features.append((rotations[..., 1:, :, :] - identity).flatten(-3))
    posed, transforms = kinematic_chain.formula(rotations, rest, links)
    if translation is not None:
        shift = translation.unsqueeze(-2)
        posed, transforms = posed + shift, transforms + pad(shift.unsqueeze(-1), (3, 0, 0, 1))
    return torch.cat([*features, betas], dim=-1), posed, transforms
