"""The specification of soft_argmax."""

import math

import torch
from torch import Tensor

from geomops.common.heatmap import (
    SoftArgmaxArguments,
    check_soft_argmax,
    heatmap_arguments,
    soft_argmax_arguments,
)
from geomops.prepared.grid import Grid

from .common import Softmax, axis_indices, mean_indices, over_maps, probabilities, to_coordinates


def _weights(a: SoftArgmaxArguments) -> Tensor:
    """Each entry's part of its map's weight, under any options."""
    maps, from_logits = Softmax(a), a.from_logits
    empty = maps.top == (-math.inf if from_logits else 0)
    frozen = empty | maps.saturated  # The maxima of such a map take all the weight, with no gradient.
    weights = maps.exponents.exp() if from_logits else torch.where(frozen, 0, maps.values)
    if a.debias:
        finite = (~maps.masked).sum(-1, keepdim=True)
        gap = -maps.shifted.sum(-1, keepdim=True) / finite / 2
        excess = torch.relu(maps.shifted + gap)
        cut = -weights * torch.expm1(-maps.size * excess) if from_logits else excess
        weights = torch.where(maps.size == 0, weights, cut)
        frozen = frozen | ((gap == 0) & (maps.size != 0))
    weights = torch.where(frozen, (maps.values == maps.top).to(weights.dtype), weights)
    if a.window:
        inside, rest = torch.ones((), dtype=torch.bool, device=weights.device), maps.first[..., 0]
        for index in axis_indices(a):
            inside = inside & ((index - over_maps(a, rest % len(index))).abs() <= a.window // 2)
            rest = rest // len(index)
        weights = weights * (inside.flatten(-a.ndim) | empty)
    return (weights / weights.sum(-1, keepdim=True)).view_as(a.logits)


def formula(a: SoftArgmaxArguments) -> Tensor:
    is_plain = a.from_logits and not a.debias and not a.window
    return to_coordinates(a, mean_indices(a, probabilities(a) if is_plain else _weights(a)))


def soft_argmax(
    logits: Tensor,
    ndim: int,
    *,
    beta: float | Tensor = 1.0,
    coords: str | Grid = "pixel",
    debias: bool = False,
    window: int | None = None,
    from_logits: bool = True,
) -> Tensor:
    """`geomops.soft_argmax` in plain PyTorch."""
    arguments = soft_argmax_arguments(
        heatmap_arguments(logits, ndim, beta, coords), from_logits, debias, window
    )
    check_soft_argmax(arguments)
    return formula(arguments)
