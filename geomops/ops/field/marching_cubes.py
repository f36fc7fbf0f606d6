"""The level set of a volume, as a mesh."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime import op as op_helper
from geomops._runtime import torch_private as private
from geomops._runtime.checks import check_exact, check_floating, check_shape, check_tensor, check_type
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import as_contiguous, contiguous, new_tensor
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.cube_cases import cube_cases
from geomops.prepared.grid import Grid
from geomops.reference.field.marching_cubes import Crossings, as_scalars, find_crossings, formula


def _check(values: Tensor, level: float) -> None:
    check_exact("values", values, accumulation_dtype(values.dtype), "X", "Y", "Z")
    if min(values.shape) < 2 or not math.isfinite(level):
        raise ValueError(
            f"values needs 2 nodes per axis and level must be finite, got {tuple(values.shape)} and {level}"
        )


def _crossing_specs(vertices: Any, faces: Any) -> Sequence[Spec]:
    return ((vertices, 4), torch.int32), ((vertices, 2), torch.int64), ((faces, 3), torch.int64)


def _run(values: Tensor, level: float) -> tuple[Tensor, ...]:
    _check(values, level)
    values, cases, (x, y, z) = as_contiguous(values), cube_cases(values.device), values.shape
    words = -(-z // 64)
    bits = new_tensor(values, (x + 2, y + 2, words + 1, 2), torch.int64).zero_()
    # A GPU thread takes one word of a row, and a CPU thread all of them.
    tasks = x * y * (words if values.is_cuda else 1)
    counts = new_tensor(values, (1 + 2 * tasks,), torch.int64)
    native.run_native("count_surface", values, level, cases, bits, counts)
    undefined, with_vertices, with_faces = counts.cumsum_(0)[::tasks].tolist()
    vertex_count, face_count = with_vertices - undefined, with_faces - with_vertices
    edges, ends, faces = [new_tensor(values, *spec) for spec in _crossing_specs(vertex_count, face_count)]
    native.run_native("emit_surface", values, cases, bits, counts, edges, ends, faces)
    if undefined:  # A crossed edge has no face if all cells around it hold a NaN.
        used, faces = faces.unique(return_inverse=True)
        edges, ends = edges[used], ends[used]
    return edges, ends, faces


def _fake(values: Tensor, level: float) -> tuple[Tensor, ...]:
    _check(values, level)
    sizes = torch.library.get_ctx()
    specs = _crossing_specs(sizes.new_dynamic_size(), sizes.new_dynamic_size())
    return tuple(values.new_empty(shape, dtype=dtype) for shape, dtype in specs)


# This gives the connectivity, which has no derivative, and whose size depends on the data.
_connect = op_helper.define_unbatched(
    "marching_cubes(Tensor values, float level) -> (Tensor, Tensor, Tensor)", _run, _fake
)


class _Arguments(NamedTuple):
    values: Tensor  # (V, 2), at the ends of each edge.
    edges: Tensor
    lower: list[float]
    spacing: list[float]
    level: float


class _PlaceVertices(Op[_Arguments]):
    name = "place_vertices"
    Arguments = _Arguments
    exportable = False
    kernel = native.Kernel(name)
    differentiable = ("values",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_exact("values", a.values, accumulation_dtype(a.values.dtype), "V", 2)
        check_exact("edges", a.edges, torch.int32, a.values.shape[0], 4)
        if len(a.lower) != 3 or len(a.spacing) != 3:
            raise ValueError(f"lower and spacing must have 3 entries, got {a.lower} and {a.spacing}")
        return (((a.values.shape[0], 3), a.values.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(a.values, a.edges), *a[2:], None

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradient("values", a.values)
        self.kernel((*self.kernel_inputs(a)[:-1], as_contiguous(gradients[0])), (found,))
        return (found,)

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(*a),)


_place_vertices = _PlaceVertices()


def find_surface(values: Tensor, level: float) -> Crossings:
    if private.is_plain_eager() and native.signature((values,)):
        return Crossings(*_run(values, level))
    find = _connect if values.device.type in op_helper.KERNEL_DEVICES else find_crossings
    return Crossings(*find(values.detach(), level))


def values_at(values: Tensor, nodes: Tensor) -> Tensor:
    if values.is_cpu and not private.may_be_differentiated(values):
        return values.take(nodes)  # One call, but its backward is slow and not repeatable.
    return values.flatten().index_select(0, nodes.view(-1)).view(nodes.shape)


def place_vertices(values: Tensor, edges: Tensor, grid: Grid | None, level: float) -> Tensor:
    values = at_least_float32(values)
    frame = ((0.0,) * 3, (1.0,) * 3) if grid is None else (grid.lower, grid.spacing)
    return _place_vertices(values, edges, *frame, level)[0]


def marching_cubes(values: Tensor, grid: Grid | None = None, *, level: float = 0.0) -> tuple[Tensor, Tensor]:
    """The surface where (X, Y, Z) values cross `level`, as (V, 3) vertices and (F, 3) faces.

    Inside is value < level, and faces point towards larger values. Boolean values are occupancy: True is
    inside, and `level` is not used. Vertices are differentiable in the values, and lie in the grid's
    coordinates, or in indices without one. Cells with a NaN corner give no faces.
    """
    check_tensor("values", values)
    if values.dtype != torch.bool:
        check_floating("values", values)
    if grid is not None:
        check_type("grid", grid, Grid)
        check_shape("values", values, *grid.shape)
    values, level = as_scalars(values, float(level))
    edges, ends, faces = find_surface(values, level)
    return place_vertices(values_at(values, ends), edges, grid, level), faces
