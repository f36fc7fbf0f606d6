"""The differentiable half of marching cubes: the position of the vertex on each crossed edge."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import as_contiguous, contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.grid import Grid
from geomops.reference.field import marching_cubes as reference


class _Arguments(NamedTuple):
    values: Tensor  # (V, 2), at the ends of each edge.
    edges: Tensor
    lower: list[float]
    spacing: list[float]
    level: float


def check_frame(lower: Sequence[float], spacing: Sequence[float]) -> None:
    if len(lower) != 3 or len(spacing) != 3:
        raise ValueError(f"lower and spacing must have 3 entries, got {lower} and {spacing}")


def frame_of(grid: Grid | None) -> tuple[Sequence[float], Sequence[float]]:
    """The position of the first node and the spacing. Without a grid, positions are indices."""
    return ((0.0,) * 3, (1.0,) * 3) if grid is None else (grid.lower, grid.spacing)


class _PlaceVertices(Op[_Arguments]):
    name = "place_vertices"
    Arguments = _Arguments
    exportable = False
    kernel = native.Kernel(name)
    differentiable = ("values",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_exact("values", a.values, accumulation_dtype(a.values.dtype), "V", 2)
        check_exact("edges", a.edges, torch.int32, a.values.shape[0], 4)
        check_frame(a.lower, a.spacing)
        return (((a.values.shape[0], 3), a.values.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(a.values, a.edges), a.lower, a.spacing, a.level

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (by_vertices,), by_values = gradients, self.new_gradient("values", a.values)
        native.run_native(
            "place_vertices_backward", *self.kernel_inputs(a), as_contiguous(by_vertices), by_values
        )
        return (by_values,)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (reference.place_vertices(a.values, a.edges, a.lower, a.spacing, a.level),)


_place_vertices = _PlaceVertices()


def place_vertices(values: Tensor, edges: Tensor, grid: Grid | None, level: float) -> Tensor:
    """(V, 3) positions, from the `edges` of a `Crossings` and the (V, 2) values at its `ends`."""
    (vertices,) = _place_vertices(at_least_float32(values), edges, *frame_of(grid), level)
    return vertices
