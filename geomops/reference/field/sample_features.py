"""The specification of sample_features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.torch_private import is_exporting_to_onnx
from geomops.common.interpolation import cubic_weights, is_cubic, pads_with_zeros
from geomops.common.row_sums import take_rows
from geomops.prepared.coordinates import axis_affine, flatten_coords
from geomops.prepared.grid import Grid

# Below this, ONNX Runtime's own sampling operator is faster than gathering rows of channels.
_MANY_CHANNELS = 16


def _taps(position: Tensor, count: int, cubic: bool, zeros: bool) -> tuple[Tensor, Tensor]:
    """The nodes along one axis, some of which may be padding, and their weights, as (..., taps, P)."""
    # As in grid_sample, linear lookup with border padding clamps the point, and the other modes pad the nodes.
    # Their result is constant from three nodes out, so clamping there only keeps the indices small.
    margin = 3 if cubic or zeros else 0
    low, high = -margin, count - 1 + margin
    position = torch.where((position > low) & (position < high), position, position.detach().clamp(low, high))
    cell = position.detach().floor()
    t = position - cell
    weights = torch.stack(cubic_weights(t, -0.75) if cubic else (1 - t, t), dim=-2)
    steps = torch.arange(-1, 3, device=t.device) if cubic else torch.arange(2, device=t.device)
    return cell.long().unsqueeze(-2) + steps.unsqueeze(-1), weights


def _by_grid_sample(
    points: Tensor, positions: list[Tensor], features: Tensor, coords: str, zeros: bool
) -> Tensor:
    ndim = len(positions)
    if coords not in ("corners", "centers"):
        sizes = zip(positions, features.shape[-ndim:], strict=True)
        points = torch.stack([(2 * position + 1) / size - 1 for position, size in sizes][::-1], dim=-1)
    maps = features.reshape(-1, *features.shape[-ndim - 1 :]).to(points.dtype)
    found = functional.grid_sample(
        maps,
        points.reshape(maps.shape[0], *[1] * (ndim - 1), -1, ndim),
        padding_mode="zeros" if zeros else "border",
        align_corners=coords == "corners",
    )
    return found.flatten(2).mT.reshape(*points.shape[:-1], -1).to(features.dtype)


def formula(
    points: Tensor,
    index: Tensor | None,
    features: Tensor,
    coords: str,
    grid: Sequence[float],
    cubic: bool,
    zeros: bool,
) -> Tensor:
    """`features` is (items, C, *sizes), and `index` says in which item each set of points is looked up.

    Without an index, there is one map, or one for each entry of the points' last batch axis.
    """
    ndim = points.shape[-1]
    sizes = features.shape[-ndim:]
    affine = axis_affine(coords, grid, sizes)
    coordinates = points.unbind(-1) if coords == "grid" else points.unbind(-1)[::-1]
    positions = [
        (coordinate - offset) * (1 / scale if scale else 0)
        for coordinate, scale, offset in zip(coordinates, affine[-2::-2], affine[::-2], strict=True)
    ]
    if index is None:
        items, channels = features.shape[: -ndim - 1], features.shape[-ndim - 1]
        is_paired = not items or points.dim() == 3
        if is_exporting_to_onnx() and is_paired and not cubic and ndim > 1 and channels < _MANY_CHANNELS:
            return _by_grid_sample(points, positions, features, coords, zeros)
        index = torch.arange(math.prod(items), device=points.device).view(items)
    nodes, weights = index[..., None, None], points.new_ones(1, 1)
    present = torch.ones_like(weights, dtype=torch.bool)
    for position, count in zip(positions, sizes, strict=True):
        taps, axis_weights = _taps(position, count, cubic, zeros)
        inside = taps.clamp(0, count - 1)
        nodes = (nodes.unsqueeze(-2) * count + inside.unsqueeze(-3)).flatten(-3, -2)
        weights = (weights.unsqueeze(-2) * axis_weights.unsqueeze(-3)).flatten(-3, -2)
        present = (present.unsqueeze(-2) & (taps == inside).unsqueeze(-3)).flatten(-3, -2)
    values = take_rows(features.movedim(-ndim - 1, -1).flatten(0, -2).to(points.dtype), nodes)
    if zeros:
        values = torch.where(present.unsqueeze(-1), values, 0)
    return (values * weights.unsqueeze(-1)).sum(-3).to(features.dtype)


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
