"""The specification of skinning."""

import torch
from torch import Tensor

from geomops._runtime.checks import check_option
from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.numerics import safe_inverse
from geomops.prepared.sparse_matrix import SparseMatrix, entry_rows

from .kinematics import dual_quaternions

METHODS = "linear", "dual_quaternion"


def dense_weights(starts: Tensor, columns: Tensor, values: Tensor, joints: int) -> Tensor:
    places = entry_rows(starts, columns.shape[0]).long() * joints + columns
    return values.new_zeros((starts.shape[0] - 1) * joints).index_add(0, places, values).view(-1, joints)


def formula(vertices: Tensor, poses: Tensor, weights: Tensor) -> Tensor:
    """Poses are (..., J, 16) matrices or (..., J, 8) dual quaternions."""
    if poses.shape[-1] == 16:
        blend = (weights @ poses[..., :12]).unflatten(-1, (3, 4))
        return (blend[..., :3] * vertices.unsqueeze(-2)).sum(-1) + blend[..., 3]
    rotations = poses[..., :4].detach()
    opposite = (rotations @ rotations.mT)[..., weights.argmax(1), :] < 0
    blend = torch.where(opposite, -weights, weights) @ poses
    w, real, dual_w, dual, vertices = torch.broadcast_tensors(*blend.split([1, 3, 1, 3], dim=-1), vertices)
    inner = torch.linalg.cross(real, vertices) + w * vertices + dual
    shift = torch.linalg.cross(real, inner) + w * dual - dual_w * real
    return vertices + 2 * shift * safe_inverse(blend[..., :4].square().sum(-1, keepdim=True))


def skin(
    vertices: Tensor, transforms: Tensor, weights: Tensor | SparseMatrix, *, method: str = "linear"
) -> Tensor:
    """`geomops.skin` in plain PyTorch."""
    check_option("method", method, METHODS)
    vertices = vertices.to(accumulation_dtype(vertices.dtype))
    if isinstance(weights, SparseMatrix):
        weights = weights.to_sparse_coo().to_dense()
    poses = transforms.to(vertices.dtype).flatten(-2)
    return formula(
        vertices, poses if method == "linear" else dual_quaternions(poses), weights.to(vertices.dtype)
    )
