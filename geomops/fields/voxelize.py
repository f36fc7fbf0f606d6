"""Occupancy grids of meshes."""

import math
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_finite_vertices, check_option
from geomops._runtime.native import run_native
from geomops.ops.mesh_query.arguments import as_items
from geomops.prepared.grid import Grid
from geomops.prepared.topology import as_faces

from .mesh_sdf import MeshSDF
from .sampling import check_grid_fits, fill_from_mesh


def voxelize(vertices: Any, faces: Any, grid: Grid, *, mode: str = "solid", progress: bool = False) -> Tensor:
    """The boolean occupancy (..., *grid.shape) of a mesh.

    Args:
        vertices: (..., V, 3).
        faces: (F, 3) indices, or a Topology.
        grid: a Grid of three axes.
        mode: "solid" marks the nodes where the signed distance is at most zero. "surface" marks each node whose
            cell, the box of one spacing centred on it, the surface touches.
        progress: show a progress bar while a solid is filled.

    >>> occupancy = geomops.voxelize(*geomops.icosphere(2), geomops.Grid(-1.6, 1.6, (5, 5, 5)))
    >>> occupancy[2, 2].tolist()
    [False, True, True, True, False]
    """
    check_option("mode", mode, ("solid", "surface"))
    vertices = as_tensor(vertices).detach()
    items = as_items(vertices)
    check_grid_fits(grid, len(items), 1, items.device)
    if grid.ndim != 3:
        raise ValueError(f"a mesh needs a grid of 3 axes, got shape {grid.shape}")
    if mode == "solid":
        # Only signs matter. Distances up to a cell let neighbouring nodes share theirs.
        sdf = MeshSDF(vertices, faces, max_distance=max(grid.spacing) or math.inf)
        axes = grid.axes(dtype=items.dtype, device=items.device)
        return fill_from_mesh(sdf, grid, axes, lambda distances: distances <= 0, progress)
    check_finite_vertices(items)
    if not items.is_cuda:
        items = items.cpu()  # The CPU kernel also serves the devices that have none.
    occupancy = items.new_zeros((len(items), *grid.shape), dtype=torch.bool)
    triangles = as_faces(faces, items.shape[1])[0].to(items.device)
    run_native("voxelize_surface", items.contiguous(), triangles, grid.lower, grid.spacing, occupancy)
    return occupancy.view(*vertices.shape[:-2], *grid.shape).to(vertices.device)
