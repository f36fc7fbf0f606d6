"""A signed distance field stored on a grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating, check_shape, check_type
from geomops._runtime.dtypes import accumulation_dtype, as_dtype, at_least_float32
from geomops._runtime.layout import as_contiguous, contiguous, new_tensor
from geomops._runtime.op import Spec, Tensors
from geomops.common.interpolation import is_cubic
from geomops.common.point_queries import as_points, pair_with_items
from geomops.prepared.grid import Grid
from geomops.reference.field.grid_sdf import formula

from .interpolation import MOST_NODES_PER_AXIS, InterpolationOp, Pass

# With fewer coordinates per node than this, a CPU reads strided and 16-bit values in place.
_COORDINATES_WORTH_A_COPY = 1.5


class _Arguments(NamedTuple):
    points: Tensor
    index: Tensor | None  # type: ignore[assignment]  # The item of each set of points, if there are several.
    values: Tensor  # (items, *shape), or one item without that axis.
    lower: list[float]
    upper: list[float]
    cubic: bool
    keeps_slopes: bool  # Whether the forward also finds the gradient by the points, to spare a second lookup.


def _dense_values(a: _Arguments) -> Tensor:
    return as_contiguous(at_least_float32(a.values))


def _inputs(a: _Arguments, values: Tensor) -> Tensors:
    return *contiguous(a.points, a.index), values, a.lower, a.upper, a.cubic


class _GridSDF(InterpolationOp[_Arguments]):
    name = "grid_sdf"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    intermediates = ("slopes",)
    differentiable = ("points", "values")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        ndim, dtype = len(a.lower), accumulation_dtype(a.values.dtype)
        if ndim not in (2, 3) or len(a.upper) != ndim:
            raise ValueError(f"grid must have 2 or 3 axes, got lower {a.lower} and upper {a.upper}")
        check_floating("values", a.values)
        check_shape("values", a.values, *["items"] * (a.values.dim() > ndim), *"XYZ"[:ndim])
        check_exact("points", a.points, dtype, ..., "P", ndim)
        check_exact("index", a.index, torch.int64, *a.points.shape[:-2])
        for low, high, count in zip(a.lower, a.upper, a.values.shape[-ndim:], strict=True):
            if not (
                0 < count <= MOST_NODES_PER_AXIS
                and (0 < high - low < math.inf or (count == 1 and low == high))
            ):
                raise ValueError(
                    f"values needs 1 to 2²⁴ nodes between ascending bounds, got {count} from {low} to {high}"
                )
        if a.values.shape[0] == 0 and a.points.numel() > 0:
            raise ValueError("values is an empty batch, but there are points to look up")
        return (a.points.shape[:-1], dtype), ((*a.points.shape[:-1], ndim if a.keeps_slopes else 0), dtype)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        is_sparse = a.points.is_cpu and a.points.numel() < _COORDINATES_WORTH_A_COPY * a.values.numel()
        return _inputs(a, a.values if is_sparse else _dense_values(a))

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (_, slopes), (upstream,), (needs_points, needs_values) = results, gradients, needs
        if not (a.keeps_slopes and needs_points):
            return super().backward(a, results, gradients, needs)
        slopes, upstream = contiguous(slopes, upstream)
        grad_points, grad_values = torch.empty_like(slopes), None
        native.run_native("scale_slopes", slopes, upstream, grad_points)
        if needs_values:
            _, grad_values = super().backward(a, results, (upstream,), (False, True))
        return grad_points, grad_values

    def pull_back(self, a: _Arguments, arrays: Pass, *, by_nodes: bool, linear_part: bool) -> Tensor | None:
        grad_values = new_tensor(a.values, a.values.shape, a.points.dtype) if by_nodes else None
        # The gradient by the values needs only their layout, which spares any copy of them.
        is_read = arrays.out is not None or arrays.grad_points is not None
        values, adds_distance = (
            _dense_values(a) if is_read or grad_values is None else grad_values,
            not linear_part,
        )
        self.run_backward_kernel(a, (*_inputs(a, values), adds_distance), arrays, grad_values)
        return None if grad_values is None else as_dtype(grad_values, a.values.dtype)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        index = torch.zeros((), dtype=torch.int64, device=a.points.device) if a.index is None else a.index
        return (formula(a.points, index, at_least_float32(a.values), a.lower, a.upper, a.cubic),)


_grid_sdf = _GridSDF()


def grid_sdf(points: Tensor, values: Tensor, grid: Grid, *, mode: str = "linear") -> Tensor:
    """f(x) = interpolate(values, c) + |x − c|, where c is the point of the grid's box that is nearest to x.

    So a signed distance that is stored on a grid keeps growing outside it. First and second derivatives by the
    points and the values are fused.

    Args:
        points: (..., P, 2 or 3).
        values: (..., *grid.shape). The two batch shapes broadcast.
        grid: a 2D or 3D Grid, which places the values.
        mode: "linear", or "cubic": Catmull-Rom with linearly extrapolated borders, whose gradient is
            continuous inside the box.

    Returns:
        (..., P), in at least float32.

    Example:
        >>> grid = geomops.Grid(-1, 1, (9, 9, 9))
        >>> ball = grid.points().norm(dim=-1) - 0.5
        >>> geomops.grid_sdf(torch.tensor([[0.125, 0, 0], [3, 0, 0]]), ball, grid)
        tensor([-0.3750,  2.5000])
    """
    check_type("grid", grid, Grid)
    check_floating("values", values)
    points, index = as_points(points, grid.ndim, "values", values), None
    if values.shape != grid.shape:
        check_shape("values", values, ..., *grid.shape)
        points, index = pair_with_items(points, "values", values.shape[: -grid.ndim])
        values = values.reshape(-1, *grid.shape)
    # On a GPU, the further launch and memory would cost about as much as the second lookup.
    keeps_slopes = points.requires_grad and points.is_cpu and torch.is_grad_enabled()
    distances, _ = _grid_sdf(points, index, values, grid.lower, grid.upper, is_cubic(mode), keeps_slopes)
    return distances
