"""What the ops that take query points share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype


def same_precision(name: str, tensor: Tensor, other_name: str, other: Tensor) -> Tensor:
    """The tensor in the dtype that `other` is computed in. Only the 16-bit types are converted."""
    check_floating(name, tensor)
    dtype = accumulation_dtype(other.dtype)
    if tensor.dtype == dtype:
        return tensor
    if tensor.dtype.itemsize != 2:
        raise TypeError(f"{name} is {tensor.dtype}, but {other_name} is {other.dtype}; convert one of them")
    return tensor.to(dtype)


def as_points(points: Tensor, ndim: int, field_name: str, field: Tensor) -> Tensor:
    points = same_precision("points", points, field_name, field)
    if points.dim() < 2 or points.size(-1) != ndim:
        check_shape("points", points, ..., "P", ndim)
    return points


def pair_with_items(
    points: Tensor, name: str, batch: Sequence[int], index: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The points, and which item of a flattened batch each set of them meets, on their common batch shape."""
    if len(batch) > 0:
        count = 1
        for size in batch:
            count *= size
        index = torch.arange(count, device=points.device).view(batch)
    if index is None:
        return points, None
    common = broadcast_batches(**{"points": points.shape[:-2], name: index.shape})
    return points.expand(*common, -1, -1), index.expand(common)
