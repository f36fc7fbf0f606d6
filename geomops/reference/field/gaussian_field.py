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
    offsets = points.to(dtype).unsqueeze(-2) - means.to(dtype).unsqueeze(-3)  # (..., P, G, D)
    whitened = (factors.unsqueeze(-4) * offsets.unsqueeze(-2)).sum(-1)
    densities = torch.exp(-whitened.square().sum(-1) / 2)
    return (densities if weights is None else weights.to(dtype).unsqueeze(-2) * densities).sum(-1)
