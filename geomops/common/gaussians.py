"""The ways to give a Gaussian's shape, and the factor A with Σ⁻¹ = AᵀA that each stands for."""

import torch
from torch import Tensor


def check_shape_options(covariances: Tensor | None, scales: Tensor | None, rotations: Tensor | None) -> None:
    if (covariances is None) == (scales is None) or (scales is None and rotations is not None):
        raise TypeError("gaussian_field takes either covariances, or scales with optional rotations")


def _inverse_cholesky(covariances: Tensor) -> Tensor:
    """Written out, since torch.linalg would wait for the GPU. It is not finite unless Σ is positive definite."""
    c = ((covariances + covariances.mT) / 2).flatten(-2).unbind(-1)
    n = covariances.shape[-1]
    a, zero = c[0].rsqrt(), torch.zeros_like(c[0])
    below = c[n] * a
    b = (c[n + 1] - below * below).rsqrt()
    rows = [[a, zero, zero], [-below * a * b, b, zero]]
    if n == 3:
        first = c[6] * a
        second = (c[7] - first * below) * b
        last = (c[8] - first * first - second * second).rsqrt()
        rows.append([-(first * a + second * rows[1][0]) * last, -second * b * last, last])
    return torch.stack([entry for row in rows for entry in row[:n]], dim=-1).unflatten(-1, (n, n))


def _inverse_rotations(rotations: Tensor, ndim: int) -> Tensor:
    """Rᵀ, for angles or for wxyz quaternions of any length."""
    if ndim == 2:
        cosine, sine = rotations.cos(), rotations.sin()
        return torch.stack([cosine, sine, -sine, cosine], dim=-1).unflatten(-1, (2, 2))
    unit = rotations / rotations.norm(dim=-1, keepdim=True)
    w, axis = unit[..., :1, None], unit[..., None, 1:]
    identity, axis = torch.broadcast_tensors(torch.eye(3, dtype=unit.dtype, device=unit.device), axis)
    # Row i of Rᵀ is the rotated unit vector eᵢ + 2w (axis × eᵢ) + 2 axis × (axis × eᵢ).
    crossed = torch.linalg.cross(axis, identity)
    return identity + 2 * (w * crossed + torch.linalg.cross(axis, crossed))


def factors_of(
    ndim: int, covariances: Tensor | None, scales: Tensor | None, rotations: Tensor | None
) -> Tensor:
    """(..., G, ndim, ndim) matrices A with AᵀA = Σ⁻¹."""
    if covariances is not None:
        return _inverse_cholesky(covariances)
    assert scales is not None
    if rotations is None:
        return torch.diag_embed(1 / scales)
    return _inverse_rotations(rotations, ndim) / scales.unsqueeze(-1)
