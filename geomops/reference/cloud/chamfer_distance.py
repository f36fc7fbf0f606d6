"""The specification of the chamfer distance."""

from typing import Any

import torch
from torch import Tensor

from geomops.common.cloud import check_reduction, paired_batch
from geomops.prepared.padded_clouds import valid_rows
from geomops.prepared.point_tree import PointTree, unpack_cloud

from .nearest_points import distances_to, nearest_index


def nearest_row(points: Tensor, cloud: Tensor, lengths: Tensor | None) -> Tensor:
    return nearest_index(points, cloud, lengths, k=1).squeeze(-1)


def mean_distance(
    points: Tensor, lengths: Tensor | None, cloud: Tensor, index: Tensor, *, squared: bool
) -> Tensor:
    """One direction of the distance: the mean over the valid points, each measured to its row of the cloud."""
    valid = valid_rows(points, lengths)
    distances = distances_to(points, cloud, torch.where(valid, index, -1).unsqueeze(-1), squared=squared)
    return torch.where(valid, distances.squeeze(-1), 0).sum(-1) / valid.sum(-1)


def reduced(values: Tensor, reduction: str) -> Tensor:
    """The mean of an empty batch is zero."""
    return values.sum() / max(values.numel(), 1) if reduction == "mean" else values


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
    check_reduction(reduction)
    paired_batch("a", a, "b", b)
    there = mean_distance(a, a_lengths, b, nearest_row(a, b, b_lengths), squared=squared)
    back = mean_distance(b, b_lengths, a, nearest_row(b, a, a_lengths), squared=squared)
    return reduced(there + back, reduction)
