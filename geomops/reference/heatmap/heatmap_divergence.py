"""The specification of heatmap_divergence."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from geomops.prepared.coordinates import axis_affine, flatten_coords
from geomops.prepared.grid import Grid

from .common import Softmax


def _gaussian_exponents(
    maps: Softmax, centers: Tensor, sigma: Tensor, coords: str, grid: Sequence[float]
) -> Tensor:
    affine = axis_affine(coords, grid, maps.sizes)
    centers = centers.to(maps.values.dtype)
    exponents = torch.zeros_like(maps.values)
    for axis, index in enumerate(maps.indices().unbind(-1)):
        scale, offset = affine[2 * axis], affine[2 * axis + 1]
        pixel = (centers[..., -1 - axis if coords == "grid" else axis, None] - offset) * (
            1 / scale if scale else 0
        )
        # -(index - pixel)², less a constant that would swamp the differences for a far centre.
        nearest = pixel.detach().round().clamp(0, maps.sizes[-1 - axis] - 1)
        exponents = exponents + (index - nearest) * (2 * (pixel - nearest) - (index - nearest))
    return exponents / (2 * sigma.unsqueeze(-1) ** 2)


def _relative_entropy(p: Tensor, log_p: Tensor, log_other: Tensor) -> Tensor:
    return (p * torch.where(p == 0, 0, log_p - log_other)).sum(-1)


def formula(
    logits: Tensor,
    ndim: int,
    beta: float | Tensor,
    coords: str,
    grid: Sequence[float],
    centers: Tensor | None,
    sigma: Tensor | None,
    target: Tensor | None,
    kind: str,
) -> Tensor:
    maps = Softmax(logits, ndim, beta)
    log_p = maps.exponents - maps.exponents.exp().sum(-1, keepdim=True).log()
    p = log_p.exp()
    if target is None:
        assert centers is not None and sigma is not None
        log_q = _gaussian_exponents(maps, centers, sigma, coords, grid).log_softmax(-1)
        q = log_q.exp()
    else:
        q = target.flatten(-ndim).to(p.dtype)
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
    if centers is None:
        assert ndim is not None
        return formula(logits, ndim, beta, "pixel", [], None, None, target, kind)
    assert coords is not None and sigma is not None
    ndim = centers.shape[-1]
    width = sigma if isinstance(sigma, Tensor) else centers.new_full((), sigma, dtype=torch.float64)
    width = width.to(torch.promote_types(logits.dtype, torch.float32))
    return formula(
        logits, ndim, beta, *flatten_coords(coords, logits.shape[-ndim:]), centers, width, None, kind
    )
