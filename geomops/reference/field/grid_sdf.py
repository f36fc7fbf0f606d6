"""The specification of grid_sdf."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.interpolation import cubic_weights, is_cubic
from geomops.common.numerics import safe_norm
from geomops.prepared.grid import Grid


def _taps(position: Tensor, count: int, cubic: bool) -> tuple[Tensor, Tensor]:
    """The nodes along one axis, and their weights, as (..., taps, P), for positions in units of the spacing."""
    cell = position.detach().floor().clamp_max(max(count - 2, 0))
    t = position - cell
    lowest = cell.long().clamp(0, max(count - 2, 0))  # A NaN becomes an arbitrary integer.
    if not cubic:
        nodes = torch.stack([lowest, lowest + min(count - 1, 1)], dim=-2)
        return nodes, torch.stack([1 - t, t], dim=-2)
    first, second, third, fourth = cubic_weights(t, -0.5)
    # A node beyond the border is twice the border's node less its neighbour.
    before, after = first * (cell == 0), fourth * (cell >= count - 2)
    weights = first - before, second + 2 * before - after, third + 2 * after - before, fourth - after
    nodes = torch.stack([lowest + step for step in range(-1, 3)], dim=-2).clamp(0, count - 1)
    return nodes, torch.stack(weights, dim=-2)


def formula(
    points: Tensor, index: Tensor, values: Tensor, lower: Sequence[float], upper: Sequence[float], cubic: bool
) -> Tensor:
    """`values` is (items, *shape), and `index` says in which item each set of points is looked up."""
    nodes, weights, outside = index[..., None, None], points.new_ones(1, 1), []
    for coordinate, low, high, count in zip(
        points.unbind(-1), lower, upper, values.shape[-len(lower) :], strict=True
    ):
        inside = coordinate.clamp(low, high)
        outside.append(coordinate - inside)
        taps, axis_weights = _taps(
            (inside - low) * ((count - 1) / (high - low) if count > 1 else 0), count, cubic
        )
        nodes = (nodes.unsqueeze(-2) * count + taps.unsqueeze(-3)).flatten(-3, -2)
        weights = (weights.unsqueeze(-2) * axis_weights.unsqueeze(-3)).flatten(-3, -2)
    found = values.flatten().index_select(0, nodes.flatten()).view_as(nodes)
    return (found * weights).sum(-2) + safe_norm(torch.stack(outside), dim=0)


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
        is_cubic(mode),
    )
