"""The specification of marching cubes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime.dtypes import at_least_float32
from geomops.prepared.cube_cases import WIDTH, cube_cases
from geomops.prepared.grid import Grid


class Crossings(NamedTuple):
    """A surface without its positions: one vertex per crossed edge of the grid."""

    edges: Tensor  # (V, 4) int32: a node's (i, j, k) and an axis
    ends: Tensor  # (V, 2): both nodes, in the flattened grid
    faces: Tensor


def corner_offsets(shape: Sequence[int], device: torch.device) -> Tensor:
    """From a cell's first node to each of its eight, in the flattened grid."""
    return torch.tensor(
        [(c // 4 * shape[1] + c // 2 % 2) * shape[2] + c % 2 for c in range(8)], device=device
    )


def triangulate_cells(cells: Tensor, cases: Tensor, shape: Sequence[int]) -> Crossings:
    """For ascending cells given by their first nodes."""
    table = cube_cases(cells.device)[cases.long()]
    used = torch.arange(WIDTH - 1, device=cells.device) < 3 * table[:, :1]
    steps = (
        3 * corner_offsets(shape, cells.device).unsqueeze(1) + torch.arange(3, device=cells.device)
    ).flatten()
    keys = steps[table[:, 1:][used].int()] + (3 * cells).repeat_interleave(3 * table[:, 0].long())
    edges = keys.unique()
    places = (
        edges // (3 * shape[1] * shape[2]),
        edges // (3 * shape[2]) % shape[1],
        edges // 3 % shape[2],
        edges % 3,
    )
    first = edges // 3
    ends = torch.stack(
        [first, first + first.new_tensor([shape[1] * shape[2], shape[2], 1])[places[3]]], dim=1
    )
    return Crossings(
        torch.stack([x.int() for x in places], dim=1), ends, torch.searchsorted(edges, keys).view(-1, 3)
    )


def find_crossings(values: Tensor, level: float) -> Crossings:
    x, y, z = (n - 1 for n in values.shape)
    corners = [values[c // 4 :, c // 2 % 2 :, c % 2 :][:x, :y, :z] for c in range(8)]
    cases = torch.stack([(corner < level).to(torch.uint8) << c for c, corner in enumerate(corners)]).sum(
        0, dtype=torch.uint8
    )
    active = (cases != 0) & (cases != 255) & ~torch.stack([corner.isnan() for corner in corners]).any(0)
    i, j, k = active.nonzero().unbind(1)
    return triangulate_cells((i * values.shape[1] + j) * values.shape[2] + k, cases[active], values.shape)


def formula(
    values: Tensor, edges: Tensor, lower: Sequence[float], spacing: Sequence[float], level: float
) -> Tensor:
    """Where the (V, 2) values at the ends of each edge interpolate to the level. Infinity counts as very large."""
    huge = torch.finfo(values.dtype).max ** 0.5
    near, far = values.nan_to_num(math.nan, huge, -huge).unbind(1)
    share = (level - near) / (far - near)
    return torch.stack(
        [lower[k] + (edges[:, k] + share * (edges[:, 3] == k)) * spacing[k] for k in range(3)], dim=1
    )


def index_grid(shape: Sequence[int]) -> Grid:
    return Grid(0, [n - 1 for n in shape], tuple(shape))


def as_scalars(values: Tensor, level: float) -> tuple[Tensor, float]:
    """Occupancy becomes a field that is negative inside."""
    if values.dtype == torch.bool:
        return torch.where(values, -1.0, 1.0), 0.0
    return at_least_float32(values), level


def marching_cubes(values: Tensor, grid: Grid | None = None, *, level: float = 0.0) -> tuple[Tensor, Tensor]:
    """`geomops.marching_cubes` in plain PyTorch."""
    values, level = as_scalars(values, level)
    (edges, ends, faces), grid = find_crossings(values.detach(), level), grid or index_grid(values.shape)
    return formula(values.flatten()[ends], edges, grid.lower, grid.spacing, level), faces
