"""Farthest point sampling."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.indices import as_count
from geomops._runtime.layout import contiguous, new_tensor
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.cloud import as_starts, check_sampling
from geomops.prepared.point_tree import PointTree, build_scratch, tree_words, unpack_cloud
from geomops.reference.cloud.farthest_points import farthest_index

from .common import check_searched


class _Arguments(NamedTuple):
    cloud: Tensor
    lengths: Tensor | None
    tree: Tensor | None
    starts: Tensor | None  # A first row for each cloud, which replaces `start`.
    start: int
    count: int  # type: ignore[assignment]


class _FarthestPoints(Op[_Arguments]):
    name = "farthest_points"
    Arguments = _Arguments
    exportable = False
    outputs = ("index",)
    batched = ("cloud", "lengths", "tree", "starts")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_searched("cloud", a.cloud, a.lengths, a.tree)
        batch = a.cloud.shape[:-2]
        check_exact("starts", a.starts, torch.int64, *batch)
        check_sampling(a.cloud, count=a.count, start=a.start)
        return (((*batch, a.count), torch.int64),)

    def forward(self, a: _Arguments, results: Tensors) -> None:
        # The kernel keeps a distance for each point and a maximum for each box, which fit in the tree's size.
        size = build_scratch(a.cloud, a.tree) + a.cloud.shape[:-2].numel() * tree_words(a.cloud) // 2
        inputs = contiguous(a.cloud, a.lengths, a.tree, a.starts)
        native.run_native(
            "farthest_points", *inputs, a.start, new_tensor(a.cloud, (size,), torch.int64), *results
        )

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (farthest_index(a.cloud, a.lengths, a.start if a.starts is None else a.starts, a.count),)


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
    points, lengths, tree = unpack_cloud("cloud", cloud, "lengths", lengths, fewest=max(count, 1))
    starts, start = (as_starts(start, points), 0) if isinstance(start, Tensor) else (None, start)
    (index,) = _op(points.detach(), lengths, tree, starts, as_count("start", start), count)
    return index
