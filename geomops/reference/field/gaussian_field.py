"""The specification of gaussian_field, and the factors A with Σ⁻¹ = AᵀA that it works on."""

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype


def inverse_cholesky(covariances: Tensor) -> Tensor:
    """Written out, since torch.linalg would wait for the GPU. Not positive definite gives NaN or infinity."""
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


def inverse_rotations(rotations: Tensor, ndim: int) -> Tensor:
    """Rᵀ, for angles or for wxyz quaternions of any length."""
    if ndim == 2:
        cosine, sine = rotations.cos(), rotations.sin()
        return torch.stack([cosine, sine, -sine, cosine], dim=-1).unflatten(-1, (2, 2))
    unit = rotations / rotations.norm(dim=-1, keepdim=True)
    w, axis = unit[..., :1, None], unit[..., None, 1:]
    identity, axis = torch.broadcast_tensors(torch.eye(3, dtype=unit.dtype, device=unit.device), axis)
    turned = torch.linalg.cross(axis, identity)  # Row i is about to become R eᵢ.
    return identity + 2 * (w * turned + torch.linalg.cross(axis, turned))


def factors_of(
    ndim: int, covariances: Tensor | None, scales: Tensor | None, rotations: Tensor | None
) -> Tensor:
    if covariances is not None:
        return inverse_cholesky(covariances)
    assert scales is not None
    if rotations is None:
        return torch.diag_embed(1 / scales)
    return inverse_rotations(rotations, ndim) / scales.unsqueeze(-1)


def formula(points: Tensor, means: Tensor, factors: Tensor, weights: Tensor) -> Tensor:
    offsets = points.unsqueeze(-2) - means.unsqueeze(-3)  # (..., P, G, D)
    whitened = (factors.unsqueeze(-4) * offsets.unsqueeze(-2)).sum(-1)
    return (weights.unsqueeze(-2) * torch.exp(-whitened.square().sum(-1) / 2)).sum(-1)


def gaussian_field(
    points: Tensor,
    means: Tensor,
    *,
    covariances: Tensor | None = None,
    scales: Tensor | None = None,
    rotations: Tensor | None = None,
    weights: Tensor | None = None,
    cull: bool = True,
) -> Tensor:
    """`geomops.gaussian_field` in plain PyTorch. No Gaussian is left out, whatever `cull` is."""
    dtype = accumulation_dtype(means.dtype)
    factors = factors_of(
        means.shape[-1], *(x if x is None else x.to(dtype) for x in (covariances, scales, rotations))
    )
    weights = torch.ones_like(means[..., 0]) if weights is None else weights
    return formula(points.to(dtype), means.to(dtype), factors, weights.to(dtype))
