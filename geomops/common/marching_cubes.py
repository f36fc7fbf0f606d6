"""The options of marching cubes, and the triangulation of given cells in plain PyTorch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from geomops._runtime.checks import check_option, check_shape, check_tensor, check_type
from geomops._runtime.dtypes import FLOATING, at_least_float32
from geomops.prepared.cube_cases import WIDTH, cube_cases
from geomops.prepared.grid import Grid

ON_NODE = 3  # In place of an axis, for the vertex of a cap.
# The kernels read these as they are. Every other integer type becomes one that holds it.
_WIDENED = {torch.int8: torch.int16, torch.uint32: torch.int64, torch.uint64: torch.int64}
_INTEGERS = (torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, *_WIDENED)


class LevelSet(NamedTuple):
    """Inside is below `level`, or above it. With `close`, caps cover the inside where it meets the border."""

    level: float
    above: bool = False
    close: bool = False

    def margins(self, values: Tensor) -> Tensor:
        """How far each floating value lies from the level: negative inside, and zero or positive outside."""
        return self.level - at_least_float32(values) if self.above else at_least_float32(values) - self.level


class Crossings(NamedTuple):
    """A surface without its positions: one vertex per crossed edge of the grid, and then those of the caps.

    `edges` is (V, 4) int32, a node's (i, j, k) and an axis or ON_NODE. `ends` is (V, 2), the edge's two nodes in
    the flattened grid. `faces` is (F, 3).
    """

    edges: Tensor
    ends: Tensor
    faces: Tensor

    def crossed_ends(self, close: bool) -> Tensor:
        """The ends of all but the caps' vertices, which depend on no value."""
        return self.ends[: int((self.edges[:, 3] != ON_NODE).sum())] if close else self.ends


def as_level_set(level: float, inside: str, close: bool) -> LevelSet:
    check_option("inside", inside, ("below", "above"))
    check_option("close", close, (False, True))
    if not math.isfinite(level := float(level)):
        raise ValueError(f"level must be finite, got {level}")
    return LevelSet(level, above=inside == "above", close=bool(close))


def check_volume(values: Tensor, level: float) -> None:
    check_shape("values", values, "X", "Y", "Z")
    if any(not 2 <= count < 2**31 for count in values.shape):
        raise ValueError(f"values needs 2 nodes per axis, and under 2³¹; got shape {tuple(values.shape)}")
    # Beyond this limit, float64 could not interpolate between neighbouring integers.
    if not abs(level) < (math.inf if values.is_floating_point() else 2**52):
        raise ValueError(f"level must be finite, and under 2⁵² for integer values; got {level}")


def as_volume(
    values: Any, grid: Grid | None, level: float | None, inside: str, close: bool
) -> tuple[Tensor, LevelSet]:
    """Checks the arguments of `marching_cubes`, and gives the values in a dtype that the kernels read."""
    if isinstance(values, np.ndarray):
        # This copies only what torch cannot share: another byte order, reversed axes or read-only memory.
        values = torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ("C", "A", "W")))
    check_tensor("values", values)
    level_set = as_level_set(0 if level is None else level, inside, close)
    if values.dtype in FLOATING:
        values = at_least_float32(values)
    elif values.dtype == torch.bool:
        values, level_set = values.view(torch.uint8), level_set._replace(level=0.5, above=True)
    elif values.dtype not in _INTEGERS:
        raise TypeError(f"values must be floating, integer or boolean, got {values.dtype}")
    elif level is None:
        raise ValueError(
            f'values of {values.dtype} need a level. For a mask of 0 and 1, pass level=0.5, inside="above"'
        )
    elif values.dtype in _WIDENED:
        widened = values.to(_WIDENED[values.dtype])
        if values.dtype == torch.uint64 and (widened < 0).any():
            raise ValueError("values must be under 2⁶³")
        values = widened
    if grid is not None:
        check_type("grid", grid, Grid)
        check_shape("values", values, *grid.shape)
    check_volume(values, level_set.level)
    return values, level_set


def _strides(shape: Sequence[int]) -> tuple[int, int, int]:
    return shape[1] * shape[2], shape[2], 1


def triangulate_cells(cells: Tensor, cases: Tensor, shape: Sequence[int], close: bool) -> Crossings:
    """The surface in ascending cells, each given by its first node in the flattened grid and by its case."""
    strides, total, rows = _strides(shape), math.prod(shape), cases.long()
    if close:
        places = [cells // stride % count for stride, count in zip(strides, shape, strict=True)]
        on_sides = [
            place == end for place, count in zip(places, shape, strict=True) for end in (0, count - 2)
        ]
        capped, sides = torch.stack(on_sides, dim=1).nonzero().unbind(1)
        cells, rows = torch.cat([cells, cells[capped]]), torch.cat([rows, 256 * (1 + sides) + rows[capped]])
    table = cube_cases(cells.device).index_select(0, rows)
    used = torch.arange(WIDTH - 1, device=cells.device) < 3 * table[:, :1]
    owners, slots = used.nonzero().unbind(1)
    # The key of an edge is 3 · node + axis, and that of a cap's vertex is 3 · (total + node).
    corners = [c // 4 * strides[0] + c // 2 % 2 * strides[1] + c % 2 for c in range(8)]
    steps = cells.new_tensor(
        [3 * c + a for c in corners for a in range(3)] + [3 * (total + c) for c in corners]
    )
    numbers = table.view(-1).index_select(0, owners * WIDTH + slots + 1)
    keys = (3 * cells).index_select(0, owners) + steps.index_select(0, numbers.int())
    keys, faces = keys.unique(return_inverse=True)
    nodes, axes = keys // 3 % total, torch.where(keys < 3 * total, keys % 3, ON_NODE)
    places = [nodes // stride % count for stride, count in zip(strides, shape, strict=True)]
    return Crossings(
        edges=torch.stack([*places, axes], dim=1).int(),
        ends=torch.stack([nodes, nodes + nodes.new_tensor([*strides, 0])[axes]], dim=1),
        faces=faces.view(-1, 3),
    )
