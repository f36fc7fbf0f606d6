"""The specification of gaussian_field."""

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.gaussians import check_shape_options, factors_of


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
    check_shape_options(covariances, scales, rotations)
    dtype = accumulation_dtype(means.dtype)
    covariances, scales, rotations = (
        x if x is None else x.to(dtype) for x in (covariances, scales, rotations)
    )
    factors = factors_of(means.shape[-1], covariances, scales, rotations)
    # The points come last, as (..., G, D, P), since a last axis of two or three is slow in exported models.
    offsets = points.to(dtype).mT.unsqueeze(-3) - means.to(dtype).unsqueeze(-1)
    whitened = sum(factors[..., axis, None] * offsets[..., axis, None, :] for axis in range(means.shape[-1]))
    densities = torch.exp(torch.as_tensor(whitened).square().sum(-2) / -2)
    return (densities if weights is None else weights.to(dtype).unsqueeze(-1) * densities).sum(-2)
