"""The specification of grid_sdf."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.numerics import safe_norm
from geomops.prepared.grid import Grid


def cubic_weights(t: Tensor, a: float) -> tuple[Tensor, ...]:
    """The filter of Keys at the nodes -1, 0, 1 and 2, for t from 0 to 1. With a = -0.5 it is Catmull-Rom."""
    s = 1 - t
    return a * s * s * t, 1 + t * t * ((a + 2) * t - a - 3), 1 + s * s * ((a + 2) * s - a - 3), a * t * t * s


def _taps(position: Tensor, count: int, cubic: bool) -> tuple[Tensor, Tensor]:
    """The nodes along one axis, and their weights, for positions in units of the spacing."""
    cell = position.detach().nan_to_num(0).floor().clamp(0, max(count - 2, 0))
    t = position - cell
    if not cubic:
        return torch.stack([cell, cell + 1], dim=-1).long().clamp_max(count - 1), torch.stack(
            [1 - t, t], dim=-1
        )
    first, second, third, fourth = cubic_weights(t, -0.5)
    # A node beyond the border is twice the border's node less its neighbour.
    before, after = first * (cell == 0), fourth * (cell >= count - 2)
    weights = first - before, second + 2 * before - after, third + 2 * after - before, fourth - after
    return torch.stack([cell - 1, cell, cell + 1, cell + 2], dim=-1).long().clamp(0, count - 1), torch.stack(
        weights, dim=-1
    )


def formula(
    points: Tensor, index: Tensor, values: Tensor, lower: Sequence[float], upper: Sequence[float], cubic: bool
) -> Tensor:
    """`values` is (items, *shape), and `index` says which item each set of points meets."""
    nodes, weights, outside = index[..., None, None], torch.ones_like(points[..., :1]), []
    for coordinate, low, high, count in zip(
        points.unbind(-1), lower, upper, values.shape[-len(lower) :], strict=True
    ):
        inside = coordinate.clamp(low, high)
        outside.append(coordinate - inside)
        taps, shares = _taps((inside - low) * ((count - 1) / (high - low) if count > 1 else 0), count, cubic)
        nodes = (nodes.unsqueeze(-1) * count + taps.unsqueeze(-2)).flatten(-2)
        weights = (weights.unsqueeze(-1) * shares.unsqueeze(-2)).flatten(-2)
    return (values.flatten()[nodes] * weights).sum(-1) + safe_norm(torch.stack(outside, dim=-1))


def grid_sdf(points: Tensor, values: Tensor, grid: Grid, *, mode: str = "linear") -> Tensor:
    """`geomops.grid_sdf` in plain PyTorch."""
    batch, dtype = values.shape[: -grid.ndim], accumulation_dtype(values.dtype)
    index = torch.arange(math.prod(batch), device=values.device).view(batch)
    return formula(
        points.to(dtype),
        index,
        values.to(dtype).reshape(-1, *grid.shape),
        grid.lower,
        grid.upper,
        mode == "cubic",
    )
