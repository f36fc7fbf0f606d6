"""The specification of nearest points, by comparing all pairs."""

import math
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.indices import as_count
from geomops.common.cloud import Neighbors, check_neighbor_count, is_searchable, paired_batch, squared_length
from geomops.common.point_queries import same_precision
from geomops.prepared.padded_clouds import check_cloud, valid_rows
from geomops.prepared.point_tree import PointTree, unpack_cloud

_PAIRS_AT_ONCE = 2**24


def nearest_index(points: Tensor, cloud: Tensor, lengths: Tensor | None, k: int) -> Tensor:
    """The (..., P, k) nearest rows of the cloud, with ties by index, or -1 where a query has no answer."""
    points, cloud = points.detach(), cloud.detach()
    valid, parts = valid_rows(cloud, lengths), []
    pairs = math.prod(paired_batch("points", points, "cloud", cloud)) * cloud.shape[-2]
    for some in points.split(max(_PAIRS_AT_ONCE // max(pairs, 1), 1), -2):
        squares = squared_length(some[..., :, None, :] - cloud[..., None, :, :])
        squares = torch.where(valid[..., None, :], squares, math.inf)
        parts.append(
            squares.argmin(-1, keepdim=True) if k == 1 else squares.argsort(stable=True)[..., :k].clone()
        )
    answerable = points.isfinite().all(-1) & is_searchable(cloud, valid, k)[..., None]
    return torch.where(answerable[..., None], torch.cat(parts, -2), -1)


def distances_to(points: Tensor, cloud: Tensor, index: Tensor, *, squared: bool = False) -> Tensor:
    """The distances from (..., P, ndim) points to their (..., P, k) rows of the cloud, or NaN at row -1."""
    rows = index.clamp_min(0).flatten(-2)[..., None].expand(*index.shape[:-2], -1, cloud.shape[-1])
    chosen = cloud.expand(*index.shape[:-2], -1, -1).gather(-2, rows).unflatten(-2, index.shape[-2:])
    found = index >= 0
    squares = squared_length(torch.where(found[..., None], points[..., None, :] - chosen, 0))
    if not squared:
        squares = torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())
    return torch.where(found, squares, math.nan)


def nearest_points(
    points: Tensor, cloud: Tensor | PointTree, k: int = 1, *, lengths: Any = None
) -> Neighbors:
    k = as_count("k", k, 1)
    cloud, lengths, _ = unpack_cloud("cloud", cloud, "lengths", lengths, fewest=k)
    points = same_precision("points", points, "cloud", cloud)
    check_cloud("points", points, may_be_empty=True)
    check_neighbor_count(k, cloud)
    index = nearest_index(points, cloud, lengths, k)
    return Neighbors(distance=distances_to(points, cloud, index), index=index)
