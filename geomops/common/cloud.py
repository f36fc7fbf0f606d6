"""What the cloud ops share with their references: the result type, the checks of arguments, and small maths."""

from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime.broadcasting import broadcast_batches, expand_to
from geomops._runtime.checks import check_option
from geomops._runtime.dtypes import as_dtype
from geomops._runtime.indices import check_integer


class Neighbors(NamedTuple):
    """The k nearest points of a cloud to each query, nearest first.

    Attributes:
        distance: (..., P, k), not squared. NaN where a query has no answer.
        index: (..., P, k) int64 rows of the cloud. -1 where a query has no answer.
    """

    distance: Tensor
    index: Tensor  # type: ignore[assignment]


def paired_batch(name: str, cloud: Tensor, other_name: str, other: Tensor) -> tuple[int, ...]:
    """Checks that two clouds can be compared, and returns their common batch shape."""
    if cloud.dtype != other.dtype:
        raise TypeError(f"{name} is {cloud.dtype}, but {other_name} is {other.dtype}; convert one of them")
    if cloud.shape[-1] != other.shape[-1]:
        raise ValueError(f"{name} has {cloud.shape[-1]} coordinates, but {other_name} has {other.shape[-1]}")
    return broadcast_batches(**{name: cloud.shape[:-2], other_name: other.shape[:-2]})


def check_neighbor_count(k: int, cloud: Tensor) -> None:
    if not 1 <= k <= cloud.shape[-2]:
        raise ValueError(f"k must be from 1 to the {cloud.shape[-2]} points of the cloud, got {k}")


def check_reduction(reduction: str) -> None:
    check_option("reduction", reduction, ("mean", "none"))


def check_sampling(cloud: Tensor, *, count: int, start: int) -> None:
    rows = cloud.shape[-2]
    if not 0 <= count <= rows:
        raise ValueError(f"count must be from 0 to the {rows} points of the cloud, got {count}")
    if not 0 <= start < rows:
        raise ValueError(f"start must be one of the {rows} rows of the cloud, got {start}")


def as_starts(start: Tensor, cloud: Tensor) -> Tensor:
    """The first row of each cloud, as int64 in the cloud's batch shape and on its device."""
    check_integer("start", start)
    starts = as_dtype(start, torch.int64).to(cloud.device, non_blocking=cloud.is_cuda)
    return expand_to("start", starts, cloud.shape[:-2])


def is_searchable(cloud: Tensor, valid: Tensor, fewest: int) -> Tensor:
    """Whether each cloud has at least `fewest` valid rows, all of them finite."""
    return (cloud.isfinite().all(-1) | ~valid).all(-1) & (valid.sum(-1) >= fewest)


def squared_length(offset: Tensor) -> Tensor:
    """The squares are summed in the order of the axes, as the kernels sum them, so that both see the same ties."""
    x, y, *z = (offset * offset).unbind(-1)
    return x + y + z[0] if z else x + y
