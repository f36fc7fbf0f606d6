"""The exact nearest neighbours of points in a cloud."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.indices import as_count
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.cloud import Neighbors, check_neighbor_count, paired_batch
from geomops.common.point_queries import same_precision
from geomops.prepared.padded_clouds import check_cloud
from geomops.prepared.point_tree import PointTree, find_nearest, unpack_cloud
from geomops.reference.cloud.nearest_points import distances_to, nearest_index

from .common import check_searched, summed_gradients


class _Arguments(NamedTuple):
    points: Tensor
    cloud: Tensor
    lengths: Tensor | None
    tree: Tensor | None
    k: int


class _NearestPoints(Op[_Arguments]):
    name = "nearest_points"
    Arguments = _Arguments
    exportable = False
    outputs = ("distance",)
    intermediates = ("index",)
    differentiable = ("points", "cloud")
    batched = ("points", "cloud", "lengths", "tree")
    forward_only = ("lengths", "tree")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_cloud("points", a.points, may_be_empty=True)
        check_searched("cloud", a.cloud, a.lengths, a.tree)
        batch = paired_batch("points", a.points, "cloud", a.cloud)
        check_neighbor_count(a.k, a.cloud)
        shape = (*batch, a.points.shape[-2], a.k)
        return (shape, a.points.dtype), (shape, torch.int64)

    def forward(self, a: _Arguments, results: Tensors) -> None:
        find_nearest(a.points, a.cloud, a.lengths, a.tree, *results)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (_, index), (gradient,) = results, gradients
        inputs = contiguous(a.points, a.cloud, index, gradient)
        run = partial(native.run_native, "nearest_points_backward", *inputs)
        return summed_gradients((a.points, a.cloud), needs, index.numel(), run)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        (index,) = intermediates
        return (distances_to(a.points, a.cloud, index),)

    def reference_intermediates(self, a: _Arguments) -> Tensors:
        return (nearest_index(a.points, a.cloud, a.lengths, a.k),)


_op = _NearestPoints()


def _with_axes(tensor: Tensor | None, extra: int) -> Any:
    return tensor if tensor is None or extra <= 0 else tensor[(None,) * extra]


def nearest_points(
    points: Tensor, cloud: Tensor | PointTree, k: int = 1, *, lengths: Any = None
) -> Neighbors:
    """The k points of the cloud that are nearest to each query, exactly: nearest first, and ties by index.

    Distances are differentiable in both clouds, with a zero gradient at zero distance. A query that is not
    finite gets NaN and index -1, and so does every query of a cloud that is not finite. A CUDA graph needs
    `lengths` on the GPU.

    Args:
        points: (..., P, 3) or (..., P, 2).
        cloud: (..., N, 3) or (..., N, 2), or a `PointTree`. The two batch shapes broadcast.
        k: from 1 to the length of the shortest cloud.
        lengths: (...,) integers: how many leading rows of each cloud count. The others may hold anything.

    Returns:
        `.distance` in at least float32 and `.index` in int64, both (..., P, k).

    Example:
        >>> cloud = torch.tensor([[0.0, 0.0], [3.0, 4.0], [1.0, 0.0]])
        >>> geomops.nearest_points(cloud[:1], cloud, 3).index
        tensor([[0, 2, 1]])
    """
    k = as_count("k", k, 1)
    cloud, lengths, tree = unpack_cloud("cloud", cloud, "lengths", lengths, fewest=k)
    points = same_precision("points", points, "cloud", cloud)
    # vmap puts its axis in front of both, which lines up only if they have equally many.
    extra = points.dim() - cloud.dim()
    if extra:
        check_cloud("points", points, may_be_empty=True)
        points, cloud = _with_axes(points, -extra), _with_axes(cloud, extra)
        lengths, tree = _with_axes(lengths, extra), _with_axes(tree, extra)
    return Neighbors(*_op(points, cloud, lengths, tree, k))
