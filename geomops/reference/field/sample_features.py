"""The specification of sample_features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.interpolation import cubic_weights, is_cubic, pads_with_zeros
from geomops.prepared.coordinates import axis_affine, flatten_coords
from geomops.prepared.grid import Grid


def _taps(position: Tensor, count: int, cubic: bool, zeros: bool) -> tuple[Tensor, Tensor]:
    """The nodes along one axis, some of which may be padding, and their weights."""
    # As in grid_sample, linear lookup with border padding clamps the point, and the other modes pad the nodes.
    # Their result is constant from three nodes out, so clamping there only keeps the indices small.
    margin = 3 if cubic or zeros else 0
    low, high = -margin, count - 1 + margin
    position = torch.where((position > low) & (position < high), position, position.detach().clamp(low, high))
    cell = position.detach().nan_to_num(0).floor()
    t = position - cell
    weights = torch.stack(cubic_weights(t, -0.75) if cubic else (1 - t, t), dim=-1)
    steps = torch.arange(-1, 3, device=t.device) if cubic else torch.arange(2, device=t.device)
    return cell.long().unsqueeze(-1) + steps, weights


def formula(
    points: Tensor,
    index: Tensor,
    features: Tensor,
    coords: str,
    grid: Sequence[float],
    cubic: bool,
    zeros: bool,
) -> Tensor:
    """`features` is (items, C, *sizes), and `index` says in which item each set of points is looked up."""
    ndim = points.shape[-1]
    sizes = features.shape[-ndim:]
    affine = axis_affine(coords, grid, sizes)
    coordinates = points.unbind(-1) if coords == "grid" else points.unbind(-1)[::-1]
    nodes, weights = index[..., None, None], torch.ones_like(points[..., :1])
    present = torch.ones_like(weights, dtype=torch.bool)
    for coordinate, count, scale, offset in zip(
        coordinates, sizes, affine[-2::-2], affine[::-2], strict=True
    ):
        taps, axis_weights = _taps((coordinate - offset) * (1 / scale if scale else 0), count, cubic, zeros)
        inside = taps.clamp(0, count - 1)
        nodes = (nodes.unsqueeze(-1) * count + inside.unsqueeze(-2)).flatten(-2)
        weights = (weights.unsqueeze(-1) * axis_weights.unsqueeze(-2)).flatten(-2)
        present = (present.unsqueeze(-1) & (taps == inside).unsqueeze(-2)).flatten(-2)
    values = features.movedim(-ndim - 1, -1).flatten(0, -2).to(points.dtype)[nodes]
    if zeros:
        values = torch.where(present.unsqueeze(-1), values, 0)
    return (values * weights.unsqueeze(-1)).sum(-2).to(features.dtype)


def sample_features(
    features: Tensor, points: Tensor, *, coords: str | Grid, mode: str = "linear", outside: str = "border"
) -> Tensor:
    """`geomops.sample_features` in plain PyTorch."""
    ndim = points.shape[-1]
    batch = features.shape[: -ndim - 1]
    index = torch.arange(math.prod(batch), device=features.device).view(batch)
    return formula(
        points.to(accumulation_dtype(features.dtype)),
        index,
        features,
        *flatten_coords(coords, features.shape[-ndim:]),
        cubic=is_cubic(mode),
        zeros=pads_with_zeros(outside),
    )
