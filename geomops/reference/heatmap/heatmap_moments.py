"""The specification of heatmap_moments."""

import torch
from torch import Tensor

from geomops.common.heatmap import HeatmapMoments, Heatmaps, check_heatmaps, heatmap_arguments
from geomops.prepared.grid import Grid

from .common import (
    Softmax,
    axis_indices,
    coordinate_axes,
    expectation,
    mean_indices,
    over_maps,
    to_coordinates,
)


def formula(a: Heatmaps) -> HeatmapMoments:
    maps = Softmax(a)
    weights = maps.exponents.exp()
    total = weights.sum(-1, keepdim=True)
    p, axes = (weights / total).view_as(a.logits), coordinate_axes(a)
    means = mean_indices(a, p)
    away = [index - over_maps(a, mean) for index, mean in zip(axis_indices(a), means, strict=True)]
    products = {
        (i, j): expectation(a, p, away[i] * away[j], i, j) for i in range(a.ndim) for j in range(i + 1)
    }
    entries = [
        products[max(i, j), min(i, j)] * (first * second) for i, first, _ in axes for j, second, _ in axes
    ]
    mean, covariance = to_coordinates(a, means), torch.stack(entries, dim=-1)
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
