"""The specification of heatmap_moments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops.common.heatmap import HeatmapMoments
from geomops.prepared.coordinates import flatten_coords
from geomops.prepared.grid import Grid

from .common import Softmax, expectation, to_coordinates


def formula(
    logits: Tensor, ndim: int, beta: float | Tensor, coords: str, grid: Sequence[float]
) -> HeatmapMoments:
    maps = Softmax(logits, ndim, beta)
    weights = maps.exponents.exp()
    total = weights.sum(-1, keepdim=True)
    probabilities = weights / total
    positions = to_coordinates(maps.indices(), coords, grid, maps.sizes)
    mean = expectation(probabilities, positions)
    away = positions - mean.unsqueeze(-2)
    covariance = expectation(probabilities, (away.unsqueeze(-1) * away.unsqueeze(-2)).flatten(-2))
    top = torch.where(maps.saturated, maps.top.detach(), maps.size * maps.top.masked_fill(maps.saturated, 0))
    return HeatmapMoments(
        mean, covariance.unflatten(-1, (ndim, ndim)), 1 / total[..., 0], (top + total.log())[..., 0]
    )


def heatmap_moments(
    logits: Tensor, ndim: int, *, beta: float | Tensor = 1.0, coords: str | Grid = "pixel"
) -> HeatmapMoments:
    """`geomops.heatmap_moments` in plain PyTorch."""
    return formula(logits, ndim, beta, *flatten_coords(coords, logits.shape[-ndim:]))
