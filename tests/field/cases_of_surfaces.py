import torch

import geomops
from geomops.ops.field.place_vertices import place_vertices
from geomops.reference.field import marching_cubes as reference
from tests.case import Case, uniform


def crossed_edges(api, edges, values):
    """Surface extraction is unbatched, so a batch becomes more edges."""
    flat, grid = values.reshape(-1, 2), geomops.Grid((0, 1, 2), (1, 3, 5), 9)
    edges = edges.expand(*values.shape[:-1], 4).reshape(-1, 4)
    vertices = (
        place_vertices(flat, edges, grid, 0.25)
        if api is geomops
        else reference.place_vertices(flat, edges, grid.lower, grid.spacing, 0.25)
    )
    return vertices.view(*values.shape[:-1], 3)


CASES = [
    Case(
        "place_vertices",
        "edges",
        lambda batch: [uniform(0.5, 2, *batch, 7, 2) * torch.tensor([-1, 1])],
        crossed_edges,
        lambda: torch.randint(4, (7, 4), dtype=torch.int32),
        cuda_module=True,
        main=True,
    ),
]
