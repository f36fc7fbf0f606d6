"""The specification of heatmap_moments."""

import torch
from torch import Tensor

from geomops.common.heatmap import HeatmapMoments, Heatmaps, check_heatmaps, heatmap_arguments
from geomops.prepared.grid import Grid

from .common import Softmax, expectation, to_coordinates


def formula(a: Heatmaps) -> HeatmapMoments:
    maps = Softmax(a)
    weights = maps.exponents.exp()
    total = weights.sum(-1, keepdim=True)
    probabilities = weights / total
    positions = to_coordinates(a, maps.indices())
    mean = expectation(probabilities, positions)
    away = positions - mean.unsqueeze(-2)
    covariance = expectation(probabilities, (away.unsqueeze(-1) * away.unsqueeze(-2)).flatten(-2))
    top = torch.where(maps.saturated, maps.top.detach(), maps.size * maps.top.masked_fill(maps.saturated, 0))
    return HeatmapMoments(
        mean, covariance.unflatten(-1, (a.ndim, a.ndim)), 1 / total[..., 0], (top + total.log())[..., 0]
    )


def heatmap_moments(
    logits: Tensor, ndim: int, *, beta: float | Tensor = 1.0, coords: str | Grid = "pixel"
) -> HeatmapMoments:
    """`geomops.heatmap_moments` in plain PyTorch."""
    arguments = heatmap_arguments(logits, ndim, beta, coords)
    check_heatmaps(arguments)
    return formula(arguments)
