"""The specification of marching cubes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype, as_dtype
from geomops.common.marching_cubes import ON_NODE, Crossings, LevelSet, as_volume, triangulate_cells
from geomops.prepared.grid import Grid, index_grid


def find_crossings(values: Tensor, level_set: LevelSet) -> Crossings:
    """The vertices' edges and the faces, for (X, Y, Z) floating values."""
    x, y, z = (n - 1 for n in values.shape)

    def at_corners(flags: Tensor) -> list[Tensor]:
        return [flags[c // 4 :, c // 2 % 2 :, c % 2 :][:x, :y, :z] for c in range(8)]

    inside = at_corners(values > level_set.level if level_set.above else values < level_set.level)
    cases = torch.stack([flag.to(torch.uint8) << c for c, flag in enumerate(inside)]).sum(
        0, dtype=torch.uint8
    )
    active = (cases != 0) & ~torch.stack(at_corners(values.isnan())).any(0)
    if not level_set.close:
        active &= cases != 255
    i, j, k = active.nonzero().unbind(1)
    cells = (i * values.shape[1] + j) * values.shape[2] + k
    return triangulate_cells(cells, cases[active], values.shape, level_set.close)


def place_vertices(
    values: Tensor, edges: Tensor, lower: Sequence[float], spacing: Sequence[float], level: float
) -> Tensor:
    """Where the (V, 2) values at the ends of each edge interpolate to the level. Infinity counts as very large."""
    huge, axes = torch.finfo(values.dtype).max ** 0.5, edges[:, 3]
    near, far = values.nan_to_num(math.nan, huge, -huge).unbind(1)
    # The two values of a cap's vertex are equal, and do not move it.
    along = (level - near) / torch.where(axes == ON_NODE, 1, far - near)
    coordinates = [lower[k] + (edges[:, k] + torch.where(axes == k, along, 0)) * spacing[k] for k in range(3)]
    return torch.stack(coordinates, dim=1)


def marching_cubes(
    values: Any,
    grid: Grid | None = None,
    *,
    level: float | None = None,
    inside: str = "below",
    close: bool = False,
) -> tuple[Tensor, Tensor]:
    """`geomops.marching_cubes` in plain PyTorch."""
    values, level_set = as_volume(values, grid, level, inside, close)
    dtype, grid = accumulation_dtype(values.dtype), grid or index_grid(values.shape)
    if not values.is_floating_point():
        values = values.to(torch.float32 if values.is_mps else torch.float64)  # MPS has no float64.
    edges, ends, faces = find_crossings(values.detach(), level_set)
    vertices = place_vertices(values.flatten()[ends], edges, grid.lower, grid.spacing, level_set.level)
    return as_dtype(vertices, dtype), faces
