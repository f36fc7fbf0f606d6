"""The specification of marching cubes. An edge of the grid is a row (i, j, k, axis)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.checks import accumulation_dtype
from ..prepared.cube_cases import WIDTH, cube_cases
from ..prepared.grid import Grid


def corner_offsets(shape: Sequence[int], device: torch.device) -> Tensor:
    """From a cell's first node to each of its eight, in the flattened grid."""
    return torch.tensor(
        [(c // 4 * shape[1] + c // 2 % 2) * shape[2] + c % 2 for c in range(8)], device=device
    )


def triangulate_cells(cells: Tensor, cases: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The crossed edges and the faces over them, for ascending cells given by their first nodes."""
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
    return torch.stack(places, dim=1).int(), torch.searchsorted(edges, keys).view(-1, 3)


def edges_and_faces(values: Tensor, level: float) -> tuple[Tensor, Tensor]:
    x, y, z = (n - 1 for n in values.shape)
    corners = [values[c // 4 :, c // 2 % 2 :, c % 2 :][:x, :y, :z] for c in range(8)]
    cases = torch.stack([(corner < level).to(torch.uint8) << c for c, corner in enumerate(corners)]).sum(
        0, dtype=torch.uint8
    )
    active = (cases != 0) & (cases != 255) & ~torch.stack([corner.isnan() for corner in corners]).any(0)
    i, j, k = active.nonzero().unbind(1)
    return triangulate_cells((i * values.shape[1] + j) * values.shape[2] + k, cases[active], values.shape)


def edge_nodes(edges: Tensor, shape: Sequence[int]) -> Tensor:
    """(2, V): both ends of each edge, in the flattened grid."""
    i, j, k, axis = edges.unbind(1)
    first = (i.long() * shape[1] + j) * shape[2] + k
    return torch.stack(
        [first, first + first.new_tensor([shape[1] * shape[2], shape[2], 1]).index_select(0, axis)]
    )


def place_vertices(edges: Tensor, ends: Tensor, grid: Grid, level: float) -> Tensor:
    """Where the values at the (2, V) ends of each edge interpolate to the level. Infinity counts as very large."""
    near, far = ends.to(accumulation_dtype(ends.dtype)).unbind()
    huge = torch.finfo(near.dtype).max ** 0.5
    near, far = near.nan_to_num(posinf=huge, neginf=-huge), far.nan_to_num(posinf=huge, neginf=-huge)
    share = ((level - near) / (far - near)).unsqueeze(1)
    indices = edges[:, :3].to(near.dtype).scatter_add(1, edges[:, 3:].long(), share)
    return torch.addcmul(near.new_tensor(grid.lower), indices, near.new_tensor(grid.spacing))


def index_grid(shape: Sequence[int]) -> Grid:
    return Grid(0, [n - 1 for n in shape], tuple(shape))


def as_scalars(values: Tensor, level: float) -> tuple[Tensor, float]:
    """Occupancy becomes a field that is negative inside."""
    if values.dtype == torch.bool:
        return torch.where(values, -1.0, 1.0), 0.0
    return values.to(accumulation_dtype(values.dtype)), level


def marching_cubes(values: Tensor, grid: Grid | None = None, *, level: float = 0.0) -> tuple[Tensor, Tensor]:
    """`geomops.marching_cubes` in plain PyTorch."""
    values, level = as_scalars(values, level)
    edges, faces = edges_and_faces(values.detach(), level)
    return place_vertices(
        edges, values.flatten()[edge_nodes(edges, values.shape)], grid or index_grid(values.shape), level
    ), faces
