"""Feature maps, looked up at points."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating, check_option, check_shape, check_tensor
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import as_contiguous, contiguous, new_tensor
from geomops._runtime.op import Spec, Tensors
from geomops.common.interpolation import is_cubic, pads_with_zeros
from geomops.common.point_queries import as_points, pair_with_items
from geomops.prepared.coordinates import CONVENTIONS, axis_affine, flatten_coords
from geomops.prepared.grid import Grid
from geomops.reference.field.sample_features import formula

from .interpolation import MOST_NODES_PER_AXIS, InterpolationOp, Pass

# Maps whose channels are not adjacent are transposed when the points read each node this often on average.
_READS_WORTH_TRANSPOSING = 3


class _Arguments(NamedTuple):
    points: Tensor
    index: Tensor | None  # type: ignore[assignment]  # Without it, the points' last batch axis counts the items.
    features: Tensor  # (items, C, *sizes), or one item without that axis.
    coords: str
    grid: list[float]
    cubic: bool
    zeros: bool


def _channel_axis(a: _Arguments) -> int:
    return -1 - a.points.shape[-1]


def _should_transpose(a: _Arguments) -> bool:
    axis = _channel_axis(a)
    channels = a.features.shape[axis]
    if a.features.stride(axis) == 1 or channels < 4:
        return False
    ndim = a.points.shape[-1]
    reads = a.points.numel() // ndim * (4 if a.cubic else 2) ** ndim
    return reads * channels >= _READS_WORTH_TRANSPOSING * a.features.numel()


def _channels_last(a: _Arguments) -> Tensor:
    axis = _channel_axis(a)
    return as_contiguous(a.features.movedim(axis, -1)).movedim(-1, axis)


def _inputs(a: _Arguments, features: Tensor | None) -> Tensors:
    affine = axis_affine(a.coords, a.grid, a.features.shape[-a.points.shape[-1] :])
    return *contiguous(a.points, a.index), features, affine, a.coords != "grid", a.cubic, a.zeros


class _SampleFeatures(InterpolationOp[_Arguments]):
    name = "sample_features"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    differentiable = ("points", "features")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_floating("features", a.features)
        ndim = _point_size(a.points)
        check_exact("points", a.points, accumulation_dtype(a.features.dtype), ..., "P", ndim)
        has_items = a.features.dim() > ndim + 1
        check_shape("features", a.features, *["items"] * has_items, "C", *"DHW"[-ndim:])
        check_exact("index", a.index, torch.int64, *a.points.shape[:-2])
        if a.coords != "grid" or len(a.grid) != 2 * ndim:
            check_option("coords", a.coords, CONVENTIONS)
        if not all(0 < size <= MOST_NODES_PER_AXIS for size in a.features.shape[-ndim:]):
            raise ValueError(f"features needs 1 to 2²⁴ nodes per axis, got shape {tuple(a.features.shape)}")
        if has_items and a.index is None:
            check_shape("points", a.points, ..., a.features.shape[0], "P", ndim)
        if has_items and a.features.shape[0] == 0 and a.points.numel() > 0:
            raise ValueError("features is an empty batch, but there are points to look up")
        return (((*a.points.shape[:-1], a.features.shape[-ndim - 1]), a.features.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return _inputs(a, _channels_last(a) if _should_transpose(a) else a.features)

    def new_gradient(self, name: str, tensor: Tensor) -> Tensor:
        """The gradient of channels-last maps is channels-last."""
        return torch.empty_like(tensor) if name == "features" else super().new_gradient(name, tensor)

    def pull_back(self, a: _Arguments, arrays: Pass, *, by_nodes: bool, linear_part: bool) -> Tensor | None:
        axis, transposes, dtype = _channel_axis(a), _should_transpose(a), a.points.dtype
        features = grad_maps = None
        if arrays.out is not None or arrays.grad_points is not None:
            features = _channels_last(a) if transposes else a.features
        if by_nodes and transposes:
            grad_maps = new_tensor(a.points, a.features.movedim(axis, -1).shape, dtype).movedim(-1, axis)
        elif by_nodes:
            grad_maps = torch.empty_like(a.features, dtype=dtype)
            # The kernel takes one set of strides, and those of a slice have gaps.
            if features is not None and features.stride() != grad_maps.stride():
                features = torch.empty_like(a.features).copy_(features)
        if features is None and grad_maps is None:
            return None
        self.run_backward_kernel(
            a, _inputs(a, features), arrays, grad_maps, 0 if grad_maps is None else grad_maps.stride(axis)
        )
        if grad_maps is None or not (transposes or a.features.dtype != dtype):
            return grad_maps
        gradient = self.new_gradient("features", a.features)
        if gradient.is_cpu and gradient.is_contiguous() and gradient.dtype == dtype:
            native.run_cpu("transpose", grad_maps, gradient)  # torch transposes one element at a time.
            return gradient
        return gradient.copy_(grad_maps)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(a.points, a.index, a.features, a.coords, a.grid, a.cubic, a.zeros),)


_sample_features = _SampleFeatures()


def _point_size(points: Tensor) -> int:
    if points.dim() < 2 or points.shape[-1] not in (2, 3):
        raise ValueError(f"points must have shape (..., P, 2 or 3), got {tuple(points.shape)}")
    return 2 if points.shape[-1] == 2 else 3


def sample_features(
    features: Tensor, points: Tensor, *, coords: str | Grid, mode: str = "linear", outside: str = "border"
) -> Tensor:
    """Σ weight(node, point) · features[:, node] over the nodes around each point, as `grid_sample` has it.

    Args:
        features: (..., C, H, W) or (..., C, D, H, W). Channels-last maps are the fastest.
        points: (..., P, 2 or 3), ordered x, y, z. x runs along W, or along a Grid's first axis. The two batch
            shapes broadcast. A NaN point gives NaN.
        coords: where index i of n lies: "pixel" at i, "corners" at 2i/(n − 1) − 1 (`align_corners=True`),
            "centers" at (2i + 1)/n − 1 (`align_corners=False`), "unit" at i/n, or at its node of a Grid.
        mode: "linear", or "cubic", the filter of Keys with a = −0.75.
        outside: "border" repeats the nearest node beyond the maps, and "zeros" pads them with zeros.

    Returns:
        (..., P, C), in the dtype of the features.

    Example:
        >>> image = torch.tensor([[[0.0, 1.0], [10.0, 11.0]]])
        >>> geomops.sample_features(image, torch.tensor([[0.5, 0.25]]), coords="pixel")
        tensor([[3.]])
        >>> geomops.sample_features(torch.randn(4, 32, 64, 48), torch.rand(4, 100, 2), coords="unit").shape
        torch.Size([4, 100, 32])
    """
    cubic, zeros = is_cubic(mode), pads_with_zeros(outside)
    check_floating("features", features)
    check_tensor("points", points)
    ndim, index = _point_size(points), None
    points, batch = as_points(points, ndim, "features", features), features.shape[: -ndim - 1]
    if features.dim() <= ndim:
        check_shape("features", features, ..., "C", *"DHW"[-ndim:])
    name, grid = flatten_coords(coords, features.shape[-ndim:])
    if len(batch) > 0 and batch != points.shape[-3:-2]:
        points, index = pair_with_items(points, "features", batch)
        features = features.flatten(0, len(batch) - 1)
    (sampled,) = _sample_features(points, index, features, name, grid, cubic, zeros)
    return sampled
