"""Evaluating a field at every node of a grid, in bounded memory."""

import functools
import itertools
import math
import resource
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime import torch_private as private
from geomops._runtime.checks import check_tensor, check_type
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.indices import as_count
from geomops._runtime.memory import check_memory, host_memory
from geomops._runtime.optional import optional_module
from geomops.prepared.grid import Grid, NodePoints

from .mesh_sdf import MeshSDF
from .recomputation import Recomputation, can_recompute

Field = Callable[[Tensor], Tensor]
CHUNK_SIZE = 2**16
_NODES_PER_RELEASE = 2**18  # With recompute=True, freed memory goes back to the system this often.
_LATTICE_NODES = 2**22  # A call on this many takes a fraction of a second, so Ctrl-C stays responsive.


def evaluate(field: Field, points: Tensor) -> Tensor:
    """field(points) as (..., P). A network's trailing channel of one is dropped."""
    values, count = field(points), points.shape[0]
    check_tensor("the field's result", values)
    if values.shape[-2:] == (count, 1):
        values = values.squeeze(-1)
    if values.shape[-1:] != (count,):
        raise ValueError(
            f"the field must return shape (..., {count}) or (..., {count}, 1) for points of shape "
            f"{tuple(points.shape)}, got {tuple(values.shape)}"
        )
    return values


def point_format(
    field: Field, grid: Grid, dtype: torch.dtype | None, device: Any
) -> tuple[torch.dtype, torch.device]:
    """The dtype and device of the points: by default those of the field's own tensors."""
    check_type("grid", grid, Grid)
    like: Tensor | None = None
    if isinstance(field, MeshSDF):
        like, dtype = field.vertices, dtype or accumulation_dtype(field.vertices.dtype)
    elif isinstance(field, torch.nn.Module):
        like = next(field.parameters(), None)
    if device is None:
        # A module's method, and a module that has only buffers, also say where they run.
        owner = getattr(field, "__self__", field)
        held = (
            itertools.chain(owner.parameters(), owner.buffers()) if isinstance(owner, torch.nn.Module) else ()
        )
        device = next((x.device for x in itertools.chain([like], held) if x is not None), grid.device)
    if like is None:
        like = torch.empty(0)
    return dtype or like.dtype, like.device if device is None else torch.device(device)


def with_progress(steps: Iterable[Any], shown: bool, description: str) -> Iterable[Any]:
    return optional_module("tqdm", "progress=True").tqdm(steps, desc=description) if shown else steps


def _peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _check_activations_fit(used: int, fraction_done: float) -> None:
    """Raises before the host runs out of memory and kills the process.

    Small growth may be another thread's, so it is not extrapolated.
    """
    if used > 2**27 and used > max(fraction_done, 1 / 8) * host_memory():
        raise MemoryError(
            f"the field's activations on this grid need about {used / fraction_done / 1e9:,.1f} GB, but cpu has "
            f"{host_memory() / 1e9:,.1f} GB in all. Pass recompute=True, or sample under torch.no_grad()"
        )


def fill_grid(
    grid: Grid,
    compute: Callable[[int, int], Tensor],
    step: int,
    progress: bool,
    device: torch.device,
    recompute: bool,
) -> Tensor:
    """Joins compute(begin, end), the (..., end - begin) values of each run of `step` nodes."""
    total, recompute = math.prod(grid.shape), recompute and can_recompute(device)
    if total <= step and not (progress or recompute):
        return torch.unflatten(compute(0, total), -1, grid.shape)
    pieces: list[Tensor] = []
    whole: Tensor | None = None
    peak_before = None
    for begin in with_progress(range(0, total, step), progress, "sampling"):
        end = min(begin + step, total)
        if recompute:
            releases = device.type == "cpu" and begin > 0 and begin % _NODES_PER_RELEASE < step
            piece = Recomputation(functools.partial(compute, begin, end), device, releases)()
        else:
            piece = compute(begin, end)
        tracked = private.may_be_differentiated(piece)
        if begin == 0:
            check_memory(
                f"a grid of shape {(*piece.shape[:-1], *grid.shape)}",
                piece[..., 0].numel() * total * piece.element_size(),
                piece.device,
            )
            whole = None if tracked else piece.new_empty((*piece.shape[:-1], total))
        elif whole is not None and (tracked or piece.dtype != whole.dtype):
            # The field was a constant so far. A backward through writes in place would copy the grid for each.
            pieces, whole = [whole[..., :begin]], None
        if tracked and not recompute and end < total and piece.is_cpu and not torch.compiler.is_compiling():
            # The first run's peak includes temporaries, which later runs use again.
            peak_before = peak_before or _peak_host_bytes()
            _check_activations_fit(_peak_host_bytes() - peak_before, end / total)
        if whole is None:
            pieces.append(piece)
        else:
            whole[..., begin:end] = piece
    return (torch.cat(pieces, dim=-1) if whole is None else whole).unflatten(-1, grid.shape)


def fill_from_mesh(
    sdf: MeshSDF, grid: Grid, axes: Sequence[Tensor], convert: Field, progress: bool, recompute: bool = False
) -> Tensor:
    if grid.ndim != 3:
        raise ValueError(f"a mesh needs a grid of 3 axes, got shape {grid.shape}")
    plane = grid.shape[1] * grid.shape[2]
    # Whole bricks of 8 planes keep the search efficient.
    planes = max(_LATTICE_NODES // (plane * max(math.prod(sdf.batch_shape), 1)) // 8, 1) * 8

    def slab(begin: int, end: int) -> Tensor:
        return convert(sdf.on_lattice(axes[0][begin // plane : end // plane], axes[1], axes[2]).flatten(-3))

    return fill_grid(grid, slab, planes * plane, progress, axes[0].device, recompute)


def check_grid_fits(grid: Grid, items: int, bytes_per_node: int, device: torch.device) -> None:
    check_type("grid", grid, Grid)
    check_memory(f"a grid of shape {grid.shape}", items * math.prod(grid.shape) * bytes_per_node, device)


def sample_grid(
    field: Field,
    grid: Grid,
    *,
    recompute: bool = False,
    chunk_size: int = CHUNK_SIZE,
    progress: bool = False,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """The field at every node, as (..., *grid.shape). Gradients reach whatever the field depends on.

    Args:
        field: any callable from (P, ndim) points to (..., P) or (..., P, 1) values. A MeshSDF takes a faster
            path that stores no coordinates.
        grid: the nodes.
        recompute: keep no activations, and evaluate each chunk again in the backward. That raises if the field
            has changed since. Without it the field runs once, and may change freely before the backward.
        chunk_size: how many points the field is given at once.
        progress: show a bar (needs tqdm).
        dtype, device: those of the points. They default to a MeshSDF's or a module's own, else to torch's
            default dtype and the grid's device.

    >>> geomops.sample_grid(lambda p: p[:, 0] + 10 * p[:, 1], geomops.Grid(0, 1, (2, 3)))
    tensor([[ 0.,  5., 10.],
            [ 1.,  6., 11.]])
    """
    dtype, place = point_format(field, grid, dtype, device)
    items = math.prod(field.batch_shape) if isinstance(field, MeshSDF) else 1
    check_grid_fits(grid, items, dtype.itemsize, place)
    if isinstance(field, MeshSDF):
        return fill_from_mesh(
            field, grid, grid.axes(dtype=dtype, device=place), lambda values: values, progress, recompute
        )
    points_of = NodePoints(grid, dtype, place)

    def run(begin: int, end: int) -> Tensor:
        return evaluate(field, points_of(range(begin, end)))

    return fill_grid(grid, run, as_count("chunk_size", chunk_size, 1), progress, place, recompute)
