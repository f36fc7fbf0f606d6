"""A signed distance field stored on a grid."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import native
from .._runtime.checks import (
    accumulation_dtype,
    at_least_float32,
    check_exact,
    check_floating,
    check_option,
    check_shape,
    check_type,
)
from .._runtime.layout import contiguous
from .._runtime.op import Op, Spec, Tensors
from ..prepared.grid import Grid
from ..reference.grid_sdf import formula
from .point_queries import as_points, pair_with_items

_MOST_NODES_PER_AXIS = 2**24  # float32 counts no further.


class _Arguments(NamedTuple):
    points: Tensor
    index: Tensor | None  # type: ignore[assignment]
    values: Tensor  # (items, *shape), or one item without that axis.
    lower: list[float]
    upper: list[float]
    cubic: bool


class _GridSDF(Op[_Arguments]):
    name = "grid_sdf"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    differentiable = ("points", "values")
    batched = ("points", "index")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        ndim, dtype = len(a.lower), accumulation_dtype(a.values.dtype)
        if ndim not in (2, 3) or len(a.upper) != ndim:
            raise ValueError(f"grid must have 2 or 3 axes, got lower {a.lower} and upper {a.upper}")
        check_exact("values", a.values, dtype, *["items"] * (a.values.dim() > ndim), *"XYZ"[:ndim])
        check_exact("points", a.points, dtype, ..., "P", ndim)
        check_exact("index", a.index, torch.int64, *a.points.shape[:-2])
        for low, high, count in zip(a.lower, a.upper, a.values.shape[-ndim:], strict=True):
            if not (
                0 < count <= _MOST_NODES_PER_AXIS
                and (0 < high - low < math.inf or (count == 1 and low == high))
            ):
                raise ValueError(
                    f"values needs 1 to 2²⁴ nodes between ascending bounds, got {count} from {low} to {high}"
                )
        if a.values.shape[0] == 0 and a.points.numel() > 0:
            raise ValueError("values is an empty batch, but there are points to look up")
        return ((a.points.shape[:-1], dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(*a[:3]), *a[3:]

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        by_points, by_values = self.new_gradients(a, needs)
        if by_values is not None and native.on_gpu(a.points):
            by_values.zero_()
        given = *self.kernel_inputs(a), gradients[0].contiguous(), by_points
        if by_values is None or not (
            native.on_gpu(a.points) and torch.are_deterministic_algorithms_enabled()
        ):
            native.run_native("grid_sdf_backward", *given, by_values, None)
            return by_points, by_values
        terms = a.points.new_empty(gradients[0].numel() * (4 if a.cubic else 2) ** len(a.lower))
        nodes = torch.empty_like(terms, dtype=torch.int64)
        native.run_native("grid_sdf_backward", *given, terms, nodes)
        by_values.view(-1).index_add_(0, nodes, terms)
        return by_points, by_values

    def formula(self, a: _Arguments, notes: Tensors) -> Tensors:
        index = torch.zeros((), dtype=torch.int64, device=a.points.device) if a.index is None else a.index
        return (formula(a.points, index, *a[2:]),)


_grid_sdf = _GridSDF()


def grid_sdf(points: Tensor, values: Tensor, grid: Grid, *, mode: str = "linear") -> Tensor:
    """The values interpolated at the nearest point of the grid's box, plus the distance to that point.

    Args:
        points: (..., P, 2 or 3).
        values: (..., *grid.shape). The two batch shapes broadcast.
        mode: "linear", or "cubic" (Catmull-Rom), whose gradient is continuous inside the box.

    Returns:
        (..., P), in at least float32.
    """
    check_type("grid", grid, Grid)
    check_option("mode", mode, ("linear", "cubic"))
    check_floating("values", values)
    points, values, index = as_points(points, grid.ndim, "values", values), at_least_float32(values), None
    if values.shape != grid.shape:
        check_shape("values", values, ..., *grid.shape)
        points, index = pair_with_items(points, "values", values.shape[: -grid.ndim])
        values = values.reshape(-1, *grid.shape)
    return _grid_sdf(points, index, values, grid.lower, grid.upper, mode == "cubic")[0]
