"""From a field to a mesh."""

import math

import torch
from torch import Tensor

from .._runtime.checks import as_count, at_least_float32
from .._runtime.torch_private import may_be_differentiated
from ..ops.marching_cubes import find_surface, place_vertices, values_at
from ..prepared.grid import Grid, NodePoints
from ..reference.marching_cubes import triangulate_cells
from .narrow_band import NarrowBand
from .sampling import CHUNK_SIZE, Field, evaluate, point_format, sample_grid, with_progress


def extract_surface(
    field: Field,
    grid: Grid,
    *,
    level: float = 0.0,
    lipschitz: float | None = None,
    chunk_size: int = CHUNK_SIZE,
    progress: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """`marching_cubes` of `sample_grid`: (V, 3) vertices and (F, 3) faces. Gradients reach the field.

    `lipschitz` promises that |f(a) - f(b)| ≤ lipschitz · |a - b|. The field is then sampled only near the
    surface, with no dense volume, and the mesh is the same. Samples that break the promise raise an error.
    """
    dtype, place = point_format(field, grid, dtype, device)
    chunk_size, level = as_count("chunk_size", chunk_size, 1), float(level)
    if grid.ndim != 3 or min(grid.shape) < 2 or math.prod(grid.shape) > 2**60:
        raise ValueError(
            f"grid must have 3 axes of at least 2 nodes, and under 2⁶⁰ in all; got shape {grid.shape}"
        )
    if not (math.isfinite(level) and (lipschitz is None or 0 < lipschitz < math.inf)):
        raise ValueError(f"level must be finite and lipschitz positive, got {level} and {lipschitz}")
    points_of = NodePoints(grid, dtype, place)

    def sample(nodes: Tensor) -> Tensor:
        # A field may answer on another device than that of its points.
        runs = with_progress(
            nodes.to(place).split(chunk_size), progress and len(nodes) > chunk_size, "sampling"
        )
        return torch.cat(
            [evaluate(field, points_of(run)) if len(run) else probe.detach()[:0] for run in runs]
        )

    probe = evaluate(field, points_of(range(2)))
    if probe.dim() != 1 or not probe.is_floating_point():
        raise ValueError(
            f"the field must return one floating value per point, got {probe.dtype} {tuple(probe.shape)} for 2"
        )
    with torch.no_grad():
        if lipschitz is None:
            values = sample_grid(
                field, grid, chunk_size=chunk_size, progress=progress, dtype=dtype, device=place
            )
            edges, nodes, faces = find_surface(at_least_float32(values), level)
            ends = values_at(values, nodes)
        else:
            band = NarrowBand(sample, grid, level, lipschitz, probe.device)
            edges, nodes, faces = triangulate_cells(*band.crossed_cells(), grid.shape)
            ends = band.values_at(nodes)
    if may_be_differentiated(probe):
        # Only these nodes move the vertices. The values that chose the faces stay, whatever rounding does.
        distinct, places = nodes.unique(return_inverse=True)
        again = (sample(distinct) if len(distinct) else probe[:0])[places]
        ends = ends.detach() + (again - again.detach()).nan_to_num(0)
    return place_vertices(ends, edges, grid, level), faces
