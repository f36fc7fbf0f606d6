"""The level set of a volume, as a mesh."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime import op as op_helper
from geomops._runtime.checks import check_option
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import as_contiguous
from geomops._runtime.torch_private import may_be_differentiated
from geomops.common.marching_cubes import Crossings, LevelSet, as_volume, check_volume
from geomops.prepared.grid import Grid
from geomops.reference.field import marching_cubes as reference

from .node_bits import STORED, NodeBits, crossing_specs
from .place_vertices import check_frame, frame_of, place_vertices


def _check(values: Tensor, level: float) -> None:
    check_option("the dtype of values", values.dtype, STORED)
    check_volume(values, level)


def _classified(values: Tensor, level_set: LevelSet) -> NodeBits:
    bits = NodeBits(values.shape, level_set, like=values)
    bits.classify(values)
    return bits


def _run_crossings(values: Tensor, level: float, above: bool = False, close: bool = False) -> Crossings:
    _check(values, level)
    return _classified(as_contiguous(values), LevelSet(level, above, close)).crossings()


def _fake_crossings(values: Tensor, level: float, above: bool = False, close: bool = False) -> Any:
    _check(values, level)
    sizes = torch.library.get_ctx()
    specs = crossing_specs(sizes.new_dynamic_size(), sizes.new_dynamic_size())
    return tuple(values.new_empty(shape, dtype=dtype) for shape, dtype in specs)


# This gives the connectivity, which has no derivative, and whose size depends on the data.
_crossings = op_helper.define_unbatched(
    "marching_cubes(Tensor values, float level, bool above=False, bool close=False) -> (Tensor, Tensor, Tensor)",
    _run_crossings,
    _fake_crossings,
)


def _check_constant(values: Tensor, level: float, lower: Sequence[float], spacing: Sequence[float]) -> None:
    _check(values, level)
    check_frame(lower, spacing)
    if values.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("geomops::constant_surface has no derivative by values; detach it")


def _run_mesh(
    values: Tensor, level: float, above: bool, close: bool, lower: list[float], spacing: list[float]
) -> tuple[Tensor, ...]:
    _check_constant(values, level, lower, spacing)
    values = as_contiguous(values)
    return _classified(values, LevelSet(level, above, close)).mesh(values, lower, spacing)


def _fake_mesh(
    values: Tensor, level: float, above: bool, close: bool, lower: list[float], spacing: list[float]
) -> tuple[Tensor, ...]:
    _check_constant(values, level, lower, spacing)
    sizes = torch.library.get_ctx()
    vertices = values.new_empty((sizes.new_dynamic_size(), 3), dtype=accumulation_dtype(values.dtype))
    return vertices, values.new_empty((sizes.new_dynamic_size(), 3), dtype=torch.int64)


# Values without a gradient need no record of the edges, which would take longer to write than the vertices.
_constant_surface = op_helper.define_unbatched(
    "constant_surface(Tensor values, float level, bool above, bool close, float[] lower, float[] spacing)"
    " -> (Tensor, Tensor)",
    _run_mesh,
    _fake_mesh,
)


def find_surface(values: Tensor, level: float, above: bool = False, close: bool = False) -> Crossings:
    """The surface of (X, Y, Z) float32 or float64 values, without its positions."""
    if values.device.type in op_helper.KERNEL_DEVICES:
        return Crossings(*_crossings(values.detach(), level, above, close))
    return reference.find_crossings(values.detach(), LevelSet(level, above, close))


def values_at(values: Tensor, nodes: Tensor) -> Tensor:
    """The values at indices in the flattened volume. Unlike `take`, it has a fast and repeatable backward."""
    return values.flatten().index_select(0, nodes.view(-1)).view(nodes.shape)


def marching_cubes(
    values: Any,
    grid: Grid | None = None,
    *,
    level: float | None = None,
    inside: str = "below",
    close: bool = False,
) -> tuple[Tensor, Tensor]:
    """The surface where a volume crosses a level, as a welded mesh with outward faces.

    A grid edge from a to b whose ends lie on different sides has a vertex at
    a + (b - a) · (level - f(a)) / (f(b) - f(a)), which is differentiable in the values. A cell with a NaN
    corner gives no faces.

    Args:
        values: an (X, Y, Z) tensor or NumPy array, floating or integer. In a boolean one, True is inside
            whatever `level` and `inside` say, and vertices lie halfway along their edges.
        grid: where the nodes lie. Without it, positions are indices.
        level: 0 by default. Integer values must be given one, such as 0.5 for a mask.
        inside: "below" for value < level, as in an SDF, or "above" for value > level, as in an occupancy or a
            CT scan.
        close: add flat caps where the inside meets the grid's border, so that the mesh is closed. Their
            vertices and faces come last.

    Returns:
        (V, 3) vertices, in float64 for float64 values and else in float32, and (F, 3) int64 faces.

    >>> mask = torch.zeros(4, 4, 4, dtype=torch.uint8)
    >>> mask[0, 0, 0] = 1
    >>> vertices, faces = geomops.marching_cubes(mask, level=0.5, inside="above", close=True)
    >>> vertices.tolist(), len(faces)
    ([[0.5, 0.0, 0.0], [0.0, 0.5, 0.0], [0.0, 0.0, 0.5], [0.0, 0.0, 0.0]], 4)
    """
    if isinstance(values, Tensor) and values.device.type not in op_helper.KERNEL_DEVICES:
        return reference.marching_cubes(values, grid, level=level, inside=inside, close=close)
    values, (level, above, close) = as_volume(values, grid, level, inside, close)
    if not (values.is_floating_point() and may_be_differentiated(values)):
        return _constant_surface(values, level, above, close, *frame_of(grid))
    edges, ends, faces = find_surface(values, level, above, close)
    return place_vertices(values_at(values, ends), edges, grid, level), faces
