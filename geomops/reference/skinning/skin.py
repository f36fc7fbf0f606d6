"""The specification of skinning."""

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.numerics import safe_inverse
from geomops.common.skinning import check_method
from geomops.prepared.sparse_matrix import SparseMatrix

from .convert_joints import dual_quaternions


def formula(vertices: Tensor, poses: Tensor, weights: Tensor) -> Tensor:
    """Poses are (..., J, 4, 4) matrices or (..., J, 2, 4) dual quaternions, and weights are dense."""
    if poses.shape[-2] == 4:
        blend = (weights @ poses[..., :3, :].flatten(-2)).unflatten(-1, (3, 4))
        return (blend[..., :3] * vertices.unsqueeze(-2)).sum(-1) + blend[..., 3]
    # q and -q are the same motion, so each joint takes the sign that agrees with the vertex's heaviest joint.
    rotations = poses[..., 0, :].detach()
    opposite = (rotations @ rotations.mT)[..., weights.argmax(1), :] < 0
    blend = torch.where(opposite, -weights, weights) @ poses.flatten(-2)
    w, real, dual_w, dual, vertices = torch.broadcast_tensors(*blend.split([1, 3, 1, 3], dim=-1), vertices)
    inner = torch.linalg.cross(real, vertices) + w * vertices + dual
    shift = torch.linalg.cross(real, inner) + w * dual - dual_w * real
    return vertices + 2 * shift * safe_inverse(blend[..., :4].square().sum(-1, keepdim=True))


def skin(
    vertices: Tensor, transforms: Tensor, weights: Tensor | SparseMatrix, *, method: str = "linear"
) -> Tensor:
    """`geomops.skin` in plain PyTorch."""
    check_method(method)
    vertices = vertices.to(accumulation_dtype(vertices.dtype))
    if isinstance(weights, SparseMatrix):
        weights = weights.to_sparse_coo().to_dense()
    transforms = transforms.to(vertices.dtype)
    poses = transforms if method == "linear" else dual_quaternions(transforms)
    return formula(vertices, poses, weights.to(vertices.dtype))
