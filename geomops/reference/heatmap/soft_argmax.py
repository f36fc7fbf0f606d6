"""The specification of soft_argmax."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from geomops.prepared.coordinates import flatten_coords
from geomops.prepared.grid import Grid

from .common import Softmax, expectation, to_coordinates


def formula(
    logits: Tensor,
    ndim: int,
    beta: float | Tensor,
    coords: str,
    grid: Sequence[float],
    from_logits: bool,
    debias: bool,
    window: int,
) -> Tensor:
    maps = Softmax(logits, ndim, beta)
    empty = maps.top == (-math.inf if from_logits else 0)
    frozen = empty | maps.saturated
    weights = maps.exponents.exp() if from_logits else torch.where(frozen, 0, maps.values)
    if debias:
        finite = (~maps.masked).sum(-1, keepdim=True)
        gap = -maps.shifted.sum(-1, keepdim=True) / finite / 2
        excess = torch.relu(maps.shifted + gap)
        cut = -weights * torch.expm1(-maps.size * excess) if from_logits else excess
        weights = torch.where(maps.size == 0, weights, cut)
        frozen = frozen | ((gap == 0) & (maps.size != 0))
    weights = torch.where(frozen, (maps.values == maps.top).to(weights.dtype), weights)
    indices = maps.indices()
    if window:
        reach = (indices - indices[maps.first]).abs().amax(-1)
        weights = weights * ((reach <= window // 2) | empty)
    return expectation(
        weights / weights.sum(-1, keepdim=True), to_coordinates(indices, coords, grid, maps.sizes)
    )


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
    return formula(
        logits, ndim, beta, *flatten_coords(coords, logits.shape[-ndim:]), from_logits, debias, window or 0
    )
