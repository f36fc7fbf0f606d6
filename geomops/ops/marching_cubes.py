"""The level set of a volume, as a mesh."""

import math

import torch
from torch import Tensor

from .._runtime import native
from .._runtime import op as op_helper
from .._runtime.checks import (
    accumulation_dtype,
    check_exact,
    check_floating,
    check_shape,
    check_tensor,
    check_type,
)
from ..prepared.cube_cases import cube_cases
from ..prepared.grid import Grid
from ..reference.marching_cubes import as_scalars, edge_nodes, edges_and_faces, index_grid, place_vertices


def _check(values: Tensor, level: float) -> None:
    check_exact("values", values, accumulation_dtype(values.dtype), "X", "Y", "Z")
    if min(values.shape) < 2 or not math.isfinite(level):
        raise ValueError(
            f"values needs 2 nodes per axis and level must be finite, got {tuple(values.shape)} and {level}"
        )


def _run(values: Tensor, level: float) -> tuple[Tensor, Tensor]:
    _check(values, level)
    values, cases = values.contiguous(), cube_cases(values.device)
    words = values.shape[0] * values.shape[1] * -(-values.shape[2] // 64)
    bits, counts = (values.new_empty((rows, words), dtype=torch.int64) for rows in (2, 3))
    native.run_native("count_surface", values, level, cases, bits, counts)
    for row in counts[:2]:
        row.cumsum_(0)  # One row at a time, which is the form that CUDA scans quickly.
    vertex_count, face_count, undefined = torch.cat([counts[:2, -1], counts[2].sum().view(1)]).tolist()
    edges, faces = bits.new_empty((vertex_count, 4), dtype=torch.int32), bits.new_empty((face_count, 3))
    native.run_native("emit_surface", values, cases, bits, counts, edges, faces)
    if undefined:  # A crossed edge has no face if all cells around it hold a NaN.
        used, faces = faces.unique(return_inverse=True)
        edges = edges[used]
    return edges, faces


def _fake(values: Tensor, level: float) -> tuple[Tensor, Tensor]:
    _check(values, level)
    sizes = torch.library.get_ctx()
    return values.new_empty((sizes.new_dynamic_size(), 4), dtype=torch.int32), values.new_empty(
        (sizes.new_dynamic_size(), 3), dtype=torch.int64
    )


# The op gives only the connectivity, which has no derivative. Its size depends on the data, so it is no Op.
_op = op_helper.define_unbatched(
    "marching_cubes(Tensor values, float level) -> (Tensor, Tensor)", _run, _fake
)


def find_surface(values: Tensor, level: float) -> tuple[Tensor, Tensor]:
    """The crossed edges (i, j, k, axis) and the faces over them."""
    find = _op if values.device.type in op_helper.KERNEL_DEVICES else edges_and_faces
    return find(values.detach(), level)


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
    edges, faces = find_surface(values, level)
    ends = values.flatten().index_select(0, edge_nodes(edges, values.shape).view(-1)).view(2, -1)
    return place_vertices(edges, ends, grid or index_grid(values.shape), level), faces
