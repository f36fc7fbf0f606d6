"""The chamfer distance between two clouds."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous, new_tensor
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.cloud import check_reduction, paired_batch
from geomops.prepared.point_tree import LEAF_SIZE, PointTree, build_scratch, unpack_cloud
from geomops.reference.cloud.chamfer_distance import mean_distance, nearest_row, reduced

from .common import check_searched, summed_gradients


class _Arguments(NamedTuple):
    a: Tensor
    a_lengths: Tensor | None
    a_tree: Tensor | None
    b: Tensor
    b_lengths: Tensor | None
    b_tree: Tensor | None
    squared: bool
    reduction: str


class _ChamferDistance(Op[_Arguments]):
    name = "chamfer_distance"
    Arguments = _Arguments
    exportable = False
    intermediates = ("a_index", "b_index")
    differentiable = ("a", "b")
    forward_only = ("a_tree", "b_tree")

    def describe(self, x: _Arguments) -> Sequence[Spec]:
        check_searched("a", x.a, x.a_lengths, x.a_tree, prefix="a_")
        check_searched("b", x.b, x.b_lengths, x.b_tree, prefix="b_")
        check_reduction(x.reduction)
        batch = paired_batch("a", x.a, "b", x.b)
        indices = [((*batch, cloud.shape[-2]), torch.int64) for cloud in (x.a, x.b)]
        return (() if x.reduction == "mean" else batch, x.a.dtype), *indices

    def forward(self, x: _Arguments, results: Tensors) -> None:
        _, a_index, b_index = results
        # There is at most one partial sum for each lane of each leaf.
        sums = a_index.numel() + b_index.numel() + 2 * LEAF_SIZE * a_index.shape[:-1].numel()
        size = build_scratch(x.a, x.a_tree) + build_scratch(x.b, x.b_tree) + sums
        inputs = contiguous(x.a, x.a_lengths, x.a_tree, x.b, x.b_lengths, x.b_tree)
        native.run_native(
            "chamfer_distance", *inputs, x.squared, new_tensor(x.a, (size,), torch.int64), *results
        )

    def backward(self, x: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        _, a_index, b_index = results
        (gradient,) = gradients
        inputs = contiguous(x.a, x.a_lengths, x.b, x.b_lengths, a_index, b_index, gradient)
        run = partial(native.run_native, "chamfer_distance_backward", *inputs, x.squared)
        return summed_gradients((x.a, x.b), needs, a_index.numel() + b_index.numel(), run)

    def formula(self, x: _Arguments, intermediates: Tensors) -> Tensors:
        a_index, b_index = intermediates
        there = mean_distance(x.a, x.a_lengths, x.b, a_index, squared=x.squared)
        back = mean_distance(x.b, x.b_lengths, x.a, b_index, squared=x.squared)
        return (reduced(there + back, x.reduction),)

    def reference_intermediates(self, x: _Arguments) -> Tensors:
        return nearest_row(x.a, x.b, x.b_lengths), nearest_row(x.b, x.a, x.a_lengths)


_op = _ChamferDistance()


def chamfer_distance(
    a: Tensor | PointTree,
    b: Tensor | PointTree,
    *,
    squared: bool = True,
    a_lengths: Any = None,
    b_lengths: Any = None,
    reduction: str = "mean",
) -> Tensor:
    """meanᵢ minⱼ |aᵢ - bⱼ|² + meanⱼ minᵢ |aᵢ - bⱼ|², averaged over the batch: PyTorch3D's value.

    A pair of clouds with a point that is not finite gives NaN. A CUDA graph needs the lengths on the GPU.

    Args:
        a: (..., N, 3) or (..., N, 2), or a `PointTree`.
        b: (..., M, 3) or (..., M, 2), or a `PointTree`. The two batch shapes broadcast.
        squared: False averages the distances themselves, whose gradient is zero at zero distance.
        a_lengths, b_lengths: (...,) integers: how many leading rows of each cloud count.
        reduction: "mean" gives one number, and "none" one for each pair of clouds.

    Example:
        >>> geomops.chamfer_distance(torch.zeros(5, 3), torch.ones(7, 3))
        tensor(6.)
    """
    a, a_lengths, a_tree = unpack_cloud("a", a, "a_lengths", a_lengths)
    b, b_lengths, b_tree = unpack_cloud("b", b, "b_lengths", b_lengths)
    distance, _, _ = _op(a, a_lengths, a_tree, b, b_lengths, b_tree, bool(squared), reduction)
    return distance
