"""A search tree over a fixed cloud, and the memory that the kernels need to build one."""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import all_finite
from geomops._runtime.dtypes import at_least_float32
from geomops._runtime.layout import contiguous, new_tensor
from geomops._runtime.op import KERNEL_DEVICES

from .base import Prepared, builder
from .padded_clouds import as_lengths, check_cloud, check_length_values, valid_rows

LEAF_SIZE = 32  # A leaf has this many points and a node this many children, as in csrc/cloud/tree.h.


def tree_words(cloud: Tensor) -> int:
    """The int32 entries of each cloud's tree."""
    count = (cloud.shape[-2] + LEAF_SIZE - 1) // LEAF_SIZE
    numbers = 4 * LEAF_SIZE * count
    while True:
        count = (count + LEAF_SIZE - 1) // LEAF_SIZE
        numbers += 7 * LEAF_SIZE * count
        if count <= 1:
            return numbers * (cloud.dtype.itemsize // 4)


def _sort_scratch(cloud: Tensor) -> int:
    """The int64 entries that sorting a batch of clouds takes, with room to align what follows."""
    return 2 * (cloud.numel() // cloud.shape[-1]) + 16


def build_scratch(cloud: Tensor, tree: Tensor | None) -> int:
    """The int64 entries that a kernel needs in order to build a missing tree."""
    if tree is not None:
        return 0
    return _sort_scratch(cloud) + cloud.shape[:-2].numel() * tree_words(cloud) // 2


def find_nearest(
    points: Tensor,
    cloud: Tensor,
    lengths: Tensor | None,
    tree: Tensor | None,
    distance: Tensor,
    index: Tensor,
) -> None:
    """Fills the (..., P, k) distances and indices, for arguments that have passed their checks."""
    scratch = new_tensor(points, (build_scratch(points, None) + build_scratch(cloud, tree),), torch.int64)
    native.run_native("nearest_points", *contiguous(points, cloud, lengths, tree), scratch, distance, index)


class PointTree(Prepared):
    """A cloud with its search tree. It stands in for the cloud in every cloud op, which then builds none.

    It keeps a copy of the points, so later changes in place do not reach it. Gradients still reach `cloud`.

    Args:
        cloud: (..., N, 3) or (..., N, 2), finite in the rows that count.
        lengths: (...,) integers: how many leading rows of each cloud count. By default all do.

    Attributes:
        points: the copy, in at least float32.
        lengths: int64 in the batch shape, or None.

    Example:
        >>> tree = geomops.PointTree(torch.tensor([[0.0, 0.0], [3.0, 4.0], [5.0, 5.0]]), lengths=2)
        >>> geomops.nearest_points(torch.tensor([[6.0, 8.0]]), tree)
        Neighbors(distance=tensor([[5.]]), index=tensor([[1]]))
    """

    points: Tensor
    lengths: Tensor | None
    tree: Tensor | None

    def __init__(self, cloud: Tensor, *, lengths: Any = None) -> None:
        self._rebuild(cloud, lengths)

    @builder
    def _rebuild(self, points: Tensor, lengths: Any) -> None:
        check_cloud("cloud", points)
        points = at_least_float32(points).clone(memory_format=torch.contiguous_format)
        if lengths is not None:
            lengths = as_lengths("lengths", lengths, points).clone(memory_format=torch.contiguous_format)
            check_length_values("lengths", lengths, points.shape[-2])
        _check_finite(points.detach(), lengths)
        tree = None
        if points.device.type in KERNEL_DEVICES:
            tree = new_tensor(points, (*points.shape[:-2], tree_words(points)), torch.int32)
            scratch = new_tensor(points, (_sort_scratch(points),), torch.int64)
            native.run_native("point_tree", points, lengths, tree, scratch)
        self._set(points=points, lengths=lengths, tree=tree)

    def _sources(self) -> dict[str, Any]:
        return {"points": self.points, "lengths": self.lengths}

    def to(self, device: torch.device | str | int) -> "PointTree":
        """The same object on another device."""
        moved = super().to(device)
        # A device without float64 rounds the points, which the tree must follow.
        return (
            moved
            if moved.points.dtype == self.points.dtype
            else PointTree(moved.points, lengths=moved.lengths)
        )

    def __repr__(self) -> str:
        return f"PointTree(shape={tuple(self.points.shape)}, dtype={self.points.dtype}, device={self.device})"


def _check_finite(points: Tensor, lengths: Tensor | None) -> None:
    if all_finite(points):
        return
    bad = ~points.isfinite().all(-1) & valid_rows(points, lengths)
    if bad.any():
        place = tuple(bad.nonzero()[0].tolist())
        raise ValueError(f"cloud must be finite, but point {place[-1]} is {points[place].tolist()}")


def unpack_cloud(
    name: str, cloud: Tensor | PointTree, lengths_name: str, lengths: Any, *, fewest: int = 1
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The points in at least float32, their lengths, and their tree if they have one."""
    if isinstance(cloud, PointTree):
        if lengths is not None:
            raise ValueError(f"{name} is a PointTree, which has its own lengths; leave out {lengths_name}")
        return cloud.points, cloud.lengths, cloud.tree
    check_cloud(name, cloud)
    if lengths is not None:
        lengths = as_lengths(lengths_name, lengths, cloud, fewest)
    return at_least_float32(cloud), lengths, None
