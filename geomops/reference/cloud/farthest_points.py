"""The specification of farthest point sampling."""

import math
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.indices import as_count
from geomops.common.cloud import as_starts, check_sampling, is_searchable, squared_length
from geomops.prepared.padded_clouds import valid_rows
from geomops.prepared.point_tree import PointTree, unpack_cloud


def farthest_index(cloud: Tensor, lengths: Tensor | None, start: int | Tensor, count: int) -> Tensor:
    cloud = cloud.detach()
    if not isinstance(start, Tensor):
        start = cloud.new_full(cloud.shape[:-2], start, dtype=torch.int64)
    valid = valid_rows(cloud, lengths)
    usable = is_searchable(cloud, valid, count) & (start >= 0) & (start < valid.sum(-1))
    nearest = torch.full_like(cloud[..., 0], math.inf)
    chosen = [torch.where(usable, start, 0)]
    for _ in range(count - 1):
        last = cloud.gather(-2, chosen[-1][..., None, None].expand(*usable.shape, 1, cloud.shape[-1]))
        nearest = torch.minimum(nearest, squared_length(cloud - last))
        chosen.append(torch.where(valid, nearest, -1).argmax(-1))
    return torch.where(usable[..., None], torch.stack(chosen, -1)[..., :count], -1)


def farthest_points(
    cloud: Tensor | PointTree, count: int, *, start: int | Tensor = 0, lengths: Any = None
) -> Tensor:
    count = as_count("count", count)
    cloud, lengths, _ = unpack_cloud("cloud", cloud, "lengths", lengths, fewest=max(count, 1))
    start = as_starts(start, cloud) if isinstance(start, Tensor) else as_count("start", start)
    check_sampling(cloud, count=count, start=0 if isinstance(start, Tensor) else start)
    return farthest_index(cloud, lengths, start, count)
