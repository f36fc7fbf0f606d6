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

from .common import Softmax, expectation, to_coordinates


def formula(a: SoftArgmaxArguments) -> Tensor:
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
    indices = maps.indices()
    if a.window:
        reach = (indices - indices[maps.first]).abs().amax(-1)
        weights = weights * ((reach <= a.window // 2) | empty)
    return expectation(weights / weights.sum(-1, keepdim=True), to_coordinates(a, indices))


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
