"""The specification of rotation matrices and of dual quaternions."""

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype


def axis_angle_to_matrix(axis_angle: Tensor) -> Tensor:
    """`geomops.axis_angle_to_matrix` in plain PyTorch."""
    vector = axis_angle.to(accumulation_dtype(axis_angle.dtype)).unsqueeze(-2)
    square = vector.square().sum(-1, keepdim=True)
    # sin θ / θ and (1 - cos θ) / θ² lose their digits and derivatives near zero, where Taylor series serve.
    # Each branch gets harmless input where the other is taken, so that no gradient is NaN.
    small = square < 0.25
    near, angle = square.masked_fill(~small, 0), square.masked_fill(small, 1).sqrt()
    sine = versine = torch.zeros_like(square)
    for n in range(7, 0, -1):
        sine = 1 - near * sine / (2 * n * (2 * n + 1))
        versine = 1 - near * versine / ((2 * n + 1) * (2 * n + 2))
    sine = torch.where(small, sine, angle.sin() / angle)
    versine = torch.where(small, versine / 2, (1 - angle.cos()) / angle**2)
    identity, vector = torch.broadcast_tensors(torch.eye(3, dtype=vector.dtype, device=vector.device), vector)
    skew = torch.linalg.cross(identity, vector)
    return identity + sine * skew + versine * torch.linalg.cross(skew, vector)


def dual_quaternions(transforms: Tensor) -> Tensor:
    """Rigid (..., 4, 4) matrices to (..., 2, 4): wxyz of the real part, then of the dual part."""
    m = transforms.flatten(-2).unbind(-1)
    wx, wy, wz, xy, xz, yz = m[9] - m[6], m[2] - m[8], m[4] - m[1], m[1] + m[4], m[2] + m[8], m[6] + m[9]
    ww, xx = 1 + m[0] + m[5] + m[10], 1 + m[0] - m[5] - m[10]
    yy, zz = 1 - m[0] + m[5] - m[10], 1 - m[0] - m[5] + m[10]
    # Row i is the quaternion times 4 qᵢ, so the row with the largest diagonal entry keeps the most digits.
    rows = torch.stack([ww, wx, wy, wz, wx, xx, xy, xz, wy, xy, yy, yz, wz, xz, yz, zz], dim=-1)
    largest = torch.stack([ww, xx, yy, zz], dim=-1).argmax(-1)
    real = rows.gather(-1, 4 * largest.unsqueeze(-1) + torch.arange(4, device=rows.device))
    real = real / real.norm(dim=-1, keepdim=True)
    half, w, axis = transforms[..., :3, 3] / 2, real[..., :1], real[..., 1:]
    dual = torch.cat([-(half * axis).sum(-1, keepdim=True), half * w + torch.linalg.cross(half, axis)], -1)
    return torch.stack([real, dual], dim=-2)
