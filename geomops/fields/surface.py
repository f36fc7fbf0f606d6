"""From a field to a mesh."""

import math
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.dtypes import at_least_float32
from geomops._runtime.indices import as_count
from geomops._runtime.torch_private import may_be_differentiated
from geomops.ops.field.marching_cubes import find_surface, place_vertices, values_at
from geomops.prepared.grid import Grid, NodePoints
from geomops.reference.field.marching_cubes import triangulate_cells

from .mesh_sdf import MeshSDF
from .narrow_band import NarrowBand
from .sampling import CHUNK_SIZE, Field, evaluate, point_format, sample_grid, with_progress


class _Sampler:
    """Evaluates a field at nodes, and notes whether its values anywhere have a gradient."""

    def __init__(self, field: Field, points_of: NodePoints, chunk_size: int, progress: bool) -> None:
        self.field, self.points_of, self.chunk_size, self.progress = field, points_of, chunk_size, progress
        # No values, in the format of the field's; and the same in the graph of the first that had a gradient.
        self.empty = torch.empty(0)
        self.tracked: Tensor | None = None

    def attached(self, points: Tensor) -> Tensor:
        values = evaluate(self.field, points)
        if values.dim() != 1 or not values.is_floating_point():
            raise ValueError(
                "the field must return one floating value per point, "
                f"got {values.dtype} {tuple(values.shape)} for {len(points)}"
            )
        return values

    def detached(self, points: Tensor) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.tracked is None):
            values = self.attached(points)
            if self.tracked is None and may_be_differentiated(values):
                self.tracked = values[:0]
        self.empty = values.new_empty(0)
        return values.detach()

    def at(self, nodes: Tensor, attached: bool = False) -> Tensor:
        if len(nodes) == 0:
            return self.empty
        # A field may answer on another device than that of its points.
        runs = nodes.to(self.points_of.device).split(self.chunk_size)
        field = self.attached if attached else self.detached
        shown = self.progress and len(runs) > 1
        return torch.cat([field(self.points_of(run)) for run in with_progress(runs, shown, "sampling")])


def _check_repeated(first: Tensor, second: Tensor, grid: Grid, level: float) -> None:
    """Raises unless two evaluations at the (V, 2) ends of edges agree, but for the rounding of other batches."""
    kind = second.device.type
    # A GPU may multiply in TF32 at one batch size and not at another.
    precision = max(torch.finfo(second.dtype).eps, 2**-15 if second.is_cpu else 2**-11)
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        precision = max(precision, torch.finfo(torch.get_autocast_dtype(kind)).eps)
    first, second = at_least_float32(first), at_least_float32(second)
    # Values near the level are differences of terms as large as the field gets across the grid.
    size = (first[:, 0] - first[:, 1]).abs().median() * max(grid.shape) / 2 + abs(level)
    if torch.where(first == second, 0, (first - second).abs()).mean().le(precision * size).logical_not():
        raise RuntimeError(
            "the field gave other values when it was evaluated again for the gradient. For a field that is "
            "random, has state or depends on the batch, use marching_cubes(sample_grid(field, grid), grid)"
        )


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

    The nodes next to the surface are evaluated again for the gradient, which raises if their values differ.

    `lipschitz` promises that |f(a) - f(b)| ≤ lipschitz · |a - b|. The field is then sampled on a coarse lattice
    and near the surface, with no dense volume, and the mesh is the same. A broken promise raises an error.
    """
    dtype, place = point_format(field, grid, dtype, device)
    chunk_size, level = as_count("chunk_size", chunk_size, 1), float(level)
    if grid.ndim != 3 or min(grid.shape) < 2 or math.prod(grid.shape) > 2**60:
        raise ValueError(
            f"grid must have 3 axes of at least 2 nodes, and under 2⁶⁰ in all; got shape {grid.shape}"
        )
    if not (math.isfinite(level) and (lipschitz is None or 0 < lipschitz < math.inf)):
        raise ValueError(f"level must be finite and lipschitz positive, got {level} and {lipschitz}")
    sampler = _Sampler(field, NodePoints(grid, dtype, place), chunk_size, progress)
    if lipschitz is None:
        options: dict[str, Any] = {
            "chunk_size": chunk_size,
            "progress": progress,
            "dtype": dtype,
            "device": place,
        }
        if isinstance(field, MeshSDF):
            # A mesh has a faster path, and any point tells whether it has a gradient.
            sampler.detached(sampler.points_of(range(2)))
            with torch.no_grad():
                values = sample_grid(field, grid, **options)
        else:
            values = sample_grid(sampler.detached, grid, **options)
        edges, nodes, faces = find_surface(at_least_float32(values), level)
        ends = values_at(values, nodes).detach()
    else:
        band = NarrowBand(sampler.at, grid, level, lipschitz, dtype, place)
        edges, nodes, faces = triangulate_cells(*band.crossed_cells(), grid.shape)
        ends = band.values_at(nodes)
    if sampler.tracked is not None:
        # Only these nodes move the vertices. The values that chose the faces stay, whatever rounding does.
        distinct, places = nodes.unique(return_inverse=True)
        again = sampler.at(distinct, attached=True)[places]
        if len(distinct):
            _check_repeated(ends, again.detach(), grid, level)
        if not (len(distinct) and may_be_differentiated(again)):
            again = again + sampler.tracked.sum()  # The gradient is zero, and a backward still runs.
        ends = ends + (again - again.detach()).nan_to_num(0)
    return place_vertices(ends, edges, grid, level), faces
