"""A closed, manifold mesh around any triangle soup."""

import math
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_finite_vertices, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.indices import as_count
from geomops._runtime.memory import check_memory
from geomops.ops.field.marching_cubes import find_surface, values_at
from geomops.ops.field.place_vertices import place_vertices
from geomops.prepared.grid import Grid
from geomops.prepared.topology import as_faces

from .mesh_sdf import MeshSDF
from .sampling import sample_grid

# These lengths are in cells. No point is over √3/2 from a node, so no part of the input slips through the grid.
_OFFSET = 0.9
_PADDING = 2
_LEAST_MARGIN = 0.01  # A value on the level would put several vertices on one node.
_BYTES_PER_NODE = 8


def _components(count: int, first: Tensor, second: Tensor) -> Tensor:
    """The lowest member of the component of each of `count` items, of which first[i] and second[i] are joined."""
    lowest = torch.arange(count, device=first.device)
    while len(first):
        lowest.scatter_reduce_(0, torch.maximum(first, second), torch.minimum(first, second), "amin")
        while not torch.equal(jumped := lowest.index_select(0, lowest), lowest):
            lowest = jumped
        first, second = lowest.index_select(0, first), lowest.index_select(0, second)
        apart = (first != second).nonzero()[:, 0]
        first, second = first[apart], second[apart]
    return lowest


def enclosed_nodes(free: Tensor) -> Tensor:
    """Those of the (X, Y, Z) free nodes that no path along the axes joins to the border, which must be free.

    It joins runs of consecutive free nodes, whose number grows with the area of the walls and not the volume.
    """
    flat, (_, rows, length) = free.flatten(), free.shape
    changes = flat[1:] != flat[:-1]
    # The border is free, so a run that reaches the end of a row goes on into the next.
    bounds = torch.nn.functional.pad(changes.nonzero()[:, 0] + 1, (1, 0))
    starts, stops = bounds[::2].contiguous(), bounds[1::2]
    # Where two runs lie side by side, one of them starts beside the other.
    steps = length, -length, rows * length, -rows * length
    beside = torch.cat([starts + step for step in steps]).clamp_(0, len(flat) - 1)
    joined = flat[beside].nonzero()[:, 0]
    neighbours = torch.searchsorted(starts, beside[joined], right=True) - 1
    enclosed = (_components(len(starts), joined % len(starts), neighbours) != 0).nonzero()[:, 0]
    marks = torch.zeros_like(flat, dtype=torch.int8)
    marks.index_fill_(0, starts[enclosed], 1).index_fill_(0, stops[enclosed], -1)
    return marks.cumsum_(0).view(torch.bool).view(free.shape)


def make_watertight(vertices: Any, faces: Any, resolution: int = 256) -> tuple[Tensor, Tensor]:
    """A closed, manifold, outward mesh around any triangles: the outer surface at 0.9 cells from them.

    It covers the whole input, sheets included, and lies within two cells of it. Whatever cannot be reached from
    outside is filled, so buried faces and cavities go. The input's winding and connectivity do not matter.

    Args:
        vertices: (V, 3). Those that no face uses are ignored.
        faces: (F, 3) indices, or a Topology.
        resolution: the number of cells along the longest side of the mesh's box.

    Returns:
        (V', 3) vertices and (F', 3) int64 faces, on the device of `vertices` and without a gradient.

    >>> triangle = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
    >>> vertices, faces = geomops.make_watertight(triangle, [[0, 1, 2]], resolution=16)
    >>> geomops.MeshSDF(vertices, faces).is_closed
    True
    """
    vertices, resolution = as_tensor(vertices).detach(), as_count("resolution", resolution, 1)
    check_floating("vertices", vertices)
    check_shape("vertices", vertices, "V", 3)
    check_finite_vertices(vertices)
    faces = as_faces(faces, len(vertices))[0].cpu()
    if len(faces) == 0:
        raise ValueError("faces is empty: there is no surface to make watertight")
    points = vertices.cpu().double()
    corners = points.index_select(0, faces.flatten())
    low, high = corners.amin(0), corners.amax(0)
    cell = float((high - low).max()) / resolution
    if not 0 < cell < math.inf:
        raise ValueError(f"the faces must span a finite, positive length, got {cell * resolution:g}")
    shape = [math.ceil(side / cell) + 2 * _PADDING + 1 for side in (high - low).tolist()]
    check_memory(f"a resolution of {resolution}", math.prod(shape) * _BYTES_PER_NODE, vertices.device)
    nodes = Grid(0, [count - 1 for count in shape], shape)
    lower = (low + high - cell * low.new_tensor(nodes.upper)) / 2
    # Measured in cells, a mesh of any size and place loses nothing to float32.
    in_cells = ((points.clamp(low, high) - lower) / cell).to(vertices.device, torch.float32)
    # No sign is read, and this one takes the least to prepare.
    field = MeshSDF(in_cells, faces, signed=False, sign="normal", max_distance=_OFFSET + 1)
    distances = sample_grid(field, nodes)
    distances.masked_fill_(enclosed_nodes(distances >= _OFFSET), 0)
    edges, ends, new_faces = find_surface(distances, _OFFSET)
    margins = (values_at(distances, ends) - _OFFSET).to(accumulation_dtype(vertices.dtype))
    margins = margins.abs().clamp_min_(_LEAST_MARGIN).copysign_(margins)
    grid = Grid(lower, lower + cell * low.new_tensor(nodes.upper), shape)
    return place_vertices(margins, edges, grid, 0.0), new_faces
