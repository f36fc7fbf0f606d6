"""From a field to a mesh."""

import math

import torch
from torch import Tensor

from geomops._runtime.dtypes import at_least_float32
from geomops._runtime.indices import as_count
from geomops._runtime.torch_private import may_be_differentiated
from geomops.common.marching_cubes import as_level_set
from geomops.ops.field.marching_cubes import find_surface, marching_cubes, values_at
from geomops.ops.field.place_vertices import place_vertices
from geomops.prepared.grid import Grid, NodePoints

from .following import Following, coarse_shape
from .mesh_sdf import MeshSDF
from .narrow_band import NarrowBand
from .node_samples import NodeSamples
from .sampling import CHUNK_SIZE, Field, evaluate, point_format, sample_grid, with_progress


class _Sampler:
    """Evaluates a field at nodes, and records whether its values anywhere have a gradient."""

    def __init__(self, field: Field, points_of: NodePoints, chunk_size: int, progress: bool) -> None:
        self.field, self.points_of, self.chunk_size, self.progress = field, points_of, chunk_size, progress
        # Both are empty. One has the dtype and device of the field's values, and the other is part of the graph
        # of the first values that had a gradient.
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

    def everywhere(self) -> Tensor:
        points_of = self.points_of
        field: Field = self.detached
        if isinstance(self.field, MeshSDF):
            # A mesh has a faster path, and any point tells whether it has a gradient.
            self.detached(points_of(range(2)))
            field = self.field
        with torch.set_grad_enabled(torch.is_grad_enabled() and field is not self.field):
            return sample_grid(
                field,
                points_of.grid,
                chunk_size=self.chunk_size,
                progress=self.progress,
                dtype=points_of.dtype,
                device=points_of.device,
            )

    def with_gradient(self, values: Tensor, ends: Tensor, level: float) -> Tensor:
        """The (V, 2) values at the ends of edges, which stay as they are, with the gradient of a new evaluation."""
        if self.tracked is None:
            return values
        distinct, places = ends.unique(return_inverse=True)
        again = values_at(self.at(distinct, attached=True), places)
        if len(distinct):
            _check_repeated(values, again.detach(), self.points_of.grid, level)
        if not (len(distinct) and may_be_differentiated(again)):
            again = again + self.tracked.sum()  # The gradient is zero, and a backward still runs.
        return values + (again - again.detach()).nan_to_num(0)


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
    inside: str = "below",
    close: bool = False,
    lipschitz: float | None = None,
    coarse: int | None = None,
    chunk_size: int = CHUNK_SIZE,
    progress: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """The mesh of `marching_cubes(sample_grid(field, grid), grid)`, from fewer evaluations if you allow it.

    Gradients reach whatever the field depends on. For them the nodes next to the surface are evaluated a second
    time, which raises if their values differ.

    Args:
        field: any callable from (P, 3) points to (P,) or (P, 1) floating values.
        grid: the nodes, at least two along each of three axes.
        level, inside, close: as in `marching_cubes`.
        lipschitz: a promise that |f(a) - f(b)| ≤ lipschitz · |a - b|. The field is then sampled on a coarse
            lattice and near the surface, and the mesh is the same. If any two samples break the promise, it
            raises.
        coarse: for a field with no such bound, the number of nodes along the longest side of a first lattice.
            The surface is followed from where it crosses that lattice, so each part found is whole. A part that
            lies between the lattice's nodes can be missed.
        chunk_size, progress, dtype, device: as in `sample_grid`.

    Returns:
        (V, 3) vertices and (F, 3) int64 faces, on the device of the field's values.

    >>> def occupancy(points):
    ...     return torch.sigmoid(50 * (0.5 - points.norm(dim=-1)))
    >>> grid = geomops.Grid(-1, 1, (65, 65, 65))
    >>> vertices, faces = geomops.extract_surface(occupancy, grid, level=0.5, inside="above", coarse=9)
    >>> round(vertices.norm(dim=1).mean().item(), 2), len(vertices) - len(faces) // 2
    (0.5, 2)
    """
    dtype, place = point_format(field, grid, dtype, device)
    level_set = as_level_set(level, inside, close)
    if grid.ndim != 3 or not all(2 <= n < 2**31 for n in grid.shape) or math.prod(grid.shape) > 2**60:
        raise ValueError(
            f"grid must have 3 axes of at least 2 nodes and under 2³¹, and under 2⁶⁰ in all; got shape {grid.shape}"
        )
    if lipschitz is not None and coarse is not None:
        raise ValueError("give lipschitz or coarse, not both")
    if lipschitz is not None and not 0 < lipschitz < math.inf:
        raise ValueError(f"lipschitz must be positive and finite, got {lipschitz}")
    lattice = grid.shape if coarse is None else coarse_shape(grid, as_count("coarse", coarse, 2))
    sampler = _Sampler(field, NodePoints(grid, dtype, place), as_count("chunk_size", chunk_size, 1), progress)
    samples = NodeSamples(sampler.at)
    if lipschitz is not None:
        crossings, values = NarrowBand(samples, grid, level_set, float(lipschitz), dtype, place).surface()
        ends = crossings.ends[: len(values)]
    elif lattice != grid.shape:
        crossings = Following(samples, grid, level_set).surface(lattice, place)
        ends = crossings.crossed_ends(close)
        values = samples.at(ends)
    else:
        volume = sampler.everywhere().detach()
        if sampler.tracked is None:
            return marching_cubes(volume, grid, level=level, inside=inside, close=close)
        crossings = find_surface(at_least_float32(volume), *level_set)
        ends = crossings.crossed_ends(close)
        values = values_at(volume, ends)
        del volume
    del samples  # The activations of the second evaluation need the room.
    values = sampler.with_gradient(values, ends, level_set.level)
    if close:
        values = torch.nn.functional.pad(values, (0, 0, 0, len(crossings.edges) - len(values)))
    return place_vertices(values, crossings.edges, grid, level_set.level), crossings.faces
