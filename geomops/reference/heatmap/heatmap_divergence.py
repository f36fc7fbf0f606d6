"""The specification of heatmap_divergence."""

import math

import torch
from torch import Tensor

from geomops.common.heatmap import DivergenceArguments, check_divergence, divergence_arguments
from geomops.prepared.grid import Grid

from .common import Softmax, axis_indices, pixel_axes


def _gaussian_exponents(a: DivergenceArguments, centers: Tensor, sigma: Tensor) -> Tensor:
    exponents = centers.new_zeros(())
    for index, (center, offset, scale) in zip(axis_indices(a), pixel_axes(a, centers), strict=True):
        pixel = (center - offset) * scale
        # This is -(index - pixel)², less a constant that would swamp the differences for a far centre.
        nearest = pixel.detach().round().clamp(0, len(index) - 1)
        exponents = exponents + (index - nearest) * (2 * (pixel - nearest) - (index - nearest))
    return exponents.flatten(-a.ndim) / (2 * sigma.unsqueeze(-1) ** 2)


def _relative_entropy(p: Tensor, log_p: Tensor, log_other: Tensor) -> Tensor:
    return (p * torch.where(p == 0, 0, log_p - log_other)).sum(-1)


def formula(a: DivergenceArguments) -> Tensor:
    maps, kind = Softmax(a), a.kind
    log_p = maps.exponents - maps.exponents.exp().sum(-1, keepdim=True).log()
    p = log_p.exp()
    if a.target is None:
        assert a.centers is not None and a.sigma is not None
        log_q = _gaussian_exponents(a, a.centers, a.sigma).log_softmax(-1)
        q = log_q.exp()
    else:
        q = a.target.flatten(-a.ndim).to(p.dtype)
        q = q.masked_fill(q.sum(-1, keepdim=True) == 0, 1)
        q = q if kind == "mse" else q.masked_fill(q == 0, 0)  # A logarithm has no derivative at zero.
        q = q / q.sum(-1, keepdim=True)
        log_q = q.masked_fill(q == 0, 1).log().masked_fill(q == 0, -math.inf)
    if kind == "mse":
        return (p - q).square().sum(-1)
    if kind == "kl":
        return _relative_entropy(p, log_p, log_q)
    log_mixture = ((p + q) / 2).clamp_min(torch.finfo(p.dtype).tiny).log()
    return (_relative_entropy(p, log_p, log_mixture) + _relative_entropy(q, log_q, log_mixture)) / 2


def heatmap_divergence(
    logits: Tensor,
    centers: Tensor | None = None,
    sigma: float | Tensor | None = None,
    *,
    coords: str | Grid | None = None,
    kind: str = "js",
    beta: float | Tensor = 1.0,
    target: Tensor | None = None,
    ndim: int | None = None,
) -> Tensor:
    """`geomops.heatmap_divergence` in plain PyTorch."""
    arguments = divergence_arguments(logits, centers, sigma, coords, kind, beta, target, ndim)
    check_divergence(arguments)
    return formula(arguments)
