"""Nearest points, chamfer distance and farthest points, by comparing all pairs."""

import math
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.dtypes import at_least_float32
from geomops.common.cloud import Neighbors
from geomops.prepared.point_tree import PointTree, counted_rows, unpack_cloud

_PAIRS_AT_ONCE = 2**24


def _squared_length(offset: Tensor) -> Tensor:
    """Summed in the order of the axes, as the kernels do, so that both see the same ties."""
    x, y, *z = (offset * offset).unbind(-1)
    return x + y + z[0] if z else x + y


def _is_usable(cloud: Tensor, counted: Tensor, fewest: int) -> Tensor:
    return (cloud.isfinite().all(-1) | ~counted).all(-1) & (counted.sum(-1) >= fewest)


def nearest_index(points: Tensor, cloud: Tensor, lengths: Tensor | None, k: int) -> Tensor:
    points, cloud = points.detach(), cloud.detach()
    counted, parts = counted_rows(cloud, lengths), []
    pairs = math.prod(broadcast_batches(points=points.shape[:-2], cloud=cloud.shape[:-2])) * cloud.shape[-2]
    for some in points.split(max(_PAIRS_AT_ONCE // max(pairs, 1), 1), -2):
        squares = _squared_length(some[..., :, None, :] - cloud[..., None, :, :])
        squares = torch.where(counted[..., None, :], squares, math.inf)
        parts.append(
            squares.argmin(-1, keepdim=True) if k == 1 else squares.argsort(stable=True)[..., :k].clone()
        )
    answerable = points.isfinite().all(-1) & _is_usable(cloud, counted, k)[..., None]
    return torch.where(answerable[..., None], torch.cat(parts, -2), -1)


def distances_to(points: Tensor, cloud: Tensor, index: Tensor, squared: bool = False) -> Tensor:
    """From (..., P, ndim) points to their (..., P, k) rows of the cloud."""
    rows = index.clamp_min(0).flatten(-2)[..., None].expand(*index.shape[:-2], -1, cloud.shape[-1])
    chosen = cloud.expand(*index.shape[:-2], -1, -1).gather(-2, rows).unflatten(-2, index.shape[-2:])
    found = index >= 0
    squares = _squared_length(torch.where(found[..., None], points[..., None, :] - chosen, 0))
    if not squared:
        squares = torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())
    return torch.where(found, squares, math.nan)


def mean_distance(
    points: Tensor, lengths: Tensor | None, cloud: Tensor, index: Tensor, squared: bool
) -> Tensor:
    counted = counted_rows(points, lengths)
    distances = distances_to(points, cloud, torch.where(counted, index, -1)[..., None], squared)[..., 0]
    return torch.where(counted, distances, 0).sum(-1) / counted.sum(-1)


def batch_mean(values: Tensor) -> Tensor:
    return values.sum() / max(values.numel(), 1)


def farthest_index(cloud: Tensor, lengths: Tensor | None, start: Tensor, count: int) -> Tensor:
    cloud = cloud.detach()
    counted = counted_rows(cloud, lengths)
    usable = _is_usable(cloud, counted, count) & (start >= 0) & (start < counted.sum(-1))
    nearest = torch.full_like(cloud[..., 0], math.inf)
    chosen = [torch.where(usable, start, 0)]
    for _ in range(count - 1):
        last = cloud.gather(-2, chosen[-1][..., None, None].expand(*usable.shape, 1, cloud.shape[-1]))
        nearest = torch.minimum(nearest, _squared_length(cloud - last))
        chosen.append(torch.where(counted, nearest, -1).argmax(-1))
    return torch.where(usable[..., None], torch.stack(chosen, -1)[..., :count], -1)


def nearest_points(
    points: Tensor, cloud: Tensor | PointTree, k: int = 1, *, lengths: Any = None
) -> Neighbors:
    cloud, lengths, _ = unpack_cloud("cloud", cloud, "lengths", lengths)
    points = at_least_float32(points)
    index = nearest_index(points, cloud, lengths, k)
    return Neighbors(distances_to(points, cloud, index), index)


def chamfer_distance(
    a: Tensor | PointTree,
    b: Tensor | PointTree,
    *,
    squared: bool = True,
    a_lengths: Any = None,
    b_lengths: Any = None,
    reduction: str = "mean",
) -> Tensor:
    a, a_lengths, _ = unpack_cloud("a", a, "a_lengths", a_lengths)
    b, b_lengths, _ = unpack_cloud("b", b, "b_lengths", b_lengths)
    there = mean_distance(a, a_lengths, b, nearest_index(a, b, b_lengths, 1)[..., 0], squared)
    back = mean_distance(b, b_lengths, a, nearest_index(b, a, a_lengths, 1)[..., 0], squared)
    return batch_mean(there + back) if reduction == "mean" else there + back


def farthest_points(
    cloud: Tensor | PointTree, count: int, *, start: int | Tensor = 0, lengths: Any = None
) -> Tensor:
    cloud, lengths, _ = unpack_cloud("cloud", cloud, "lengths", lengths)
    first = torch.as_tensor(start, dtype=torch.int64, device=cloud.device).expand(cloud.shape[:-2])
    return farthest_index(cloud, lengths, first, count)
