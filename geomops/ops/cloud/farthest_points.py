"""Farthest point sampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import expand_to
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import as_dtype
from geomops._runtime.indices import as_count, check_integer
from geomops._runtime.layout import contiguous, new_tensor
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.point_tree import PointTree, build_scratch, tree_words, unpack_cloud
from geomops.reference.cloud.neighbors import farthest_index

from . import common as common


class _Arguments(NamedTuple):
    cloud: Tensor
    lengths: Tensor | None
    tree: Tensor | None
    starts: Tensor | None  # One for each cloud, in place of `start`.
    start: int
    count: int  # type: ignore[assignment]


class _FarthestPoints(Op[_Arguments]):
    name = "farthest_points"
    Arguments = _Arguments
    outputs = ("index",)
    batched = ("cloud", "lengths", "tree", "starts")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        common.check_searched(("cloud", "lengths", "tree"), a.cloud, a.lengths, a.tree)
        *batch, rows, _ = a.cloud.shape
        check_exact("starts", a.starts, torch.int64, *batch)
        if not 0 <= a.count <= rows:
            raise ValueError(f"count must be from 0 to the {rows} points of the cloud, got {a.count}")
        if not 0 <= a.start < rows:
            raise ValueError(f"start must be one of the {rows} rows of the cloud, got {a.start}")
        return (((*batch, a.count), torch.int64),)

    def forward(self, a: _Arguments, results: Tensors) -> None:
        # The distances and the peak of each box take less room than the tree.
        size = build_scratch(a.cloud, a.tree) + a.cloud.shape[:-2].numel() * tree_words(a.cloud) // 2
        inputs = contiguous(a.cloud, a.lengths, a.tree, a.starts)
        native.run_native(
            "farthest_points", *inputs, a.start, new_tensor(a.cloud, (size,), torch.int64), *results
        )

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        starts = (
            a.cloud.new_full(a.cloud.shape[:-2], a.start, dtype=torch.int64) if a.starts is None else a.starts
        )
        return (farthest_index(a.cloud, a.lengths, starts, a.count),)


_op = _FarthestPoints()


def farthest_points(
    cloud: Tensor | PointTree, count: int, *, start: int | Tensor = 0, lengths: Any = None
) -> Tensor:
    """Rows that spread evenly over a cloud: each is the farthest from all before it, with ties by index.

    Once every distinct point is taken, all distances are zero, so row 0 follows. A cloud that is not finite
    gives -1 throughout. A CUDA graph needs `lengths` and a tensor `start` on the GPU.

    Args:
        cloud: (..., N, 3) or (..., N, 2), or a `PointTree`.
        count: at most the length of the shortest cloud.
        start: the first row, or (...,) integers that give it for each cloud.
        lengths: (...,) integers: how many leading rows of each cloud count.

    Returns:
        (..., count) int64.

    Example:
        >>> geomops.farthest_points(torch.tensor([[0.0, 0.0], [1.0, 0.0], [4.0, 0.0], [9.0, 0.0]]), 3)
        tensor([0, 3, 2])
    """
    count = as_count("count", count)
    points, lengths, tree = unpack_cloud("cloud", cloud, "lengths", lengths, max(count, 1))
    if not isinstance(start, Tensor):
        return _op(points.detach(), lengths, tree, None, as_count("start", start), count)[0]
    check_integer("start", start)
    starts = as_dtype(start, torch.int64).to(points.device, non_blocking=points.is_cuda)
    starts = expand_to("start", starts, points.shape[:-2])
    return _op(points.detach(), lengths, tree, starts, 0, count)[0]
