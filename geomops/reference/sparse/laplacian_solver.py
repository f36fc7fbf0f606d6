"""The specification of LaplacianSolver, and substitution with its factors in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime.dtypes import at_least_float32
from geomops.common.sparse import as_strength
from geomops.prepared.factorization import Level
from geomops.prepared.sparse_matrix import entry_rows
from geomops.prepared.topology import Topology
from geomops.reference.surface.face_geometry import vertex_areas

from .laplacian import laplacian


def substitute(
    b: Tensor,
    order: Tensor,
    front_starts: Tensor,
    slot_rows: Tensor,
    values: Tensor,
    slot_tasks: Tensor,
    levels: Sequence[Level],
) -> Tensor:
    """A⁻¹ b, by a sweep up the tree of a `Factorization` and one down it, a level at a time."""
    x, couplings = b.index_select(-2, order), []
    for level, tasks in zip(levels, slot_tasks.long().split([level.slots for level in levels]), strict=False):
        fronts, slots = tasks.unbind(1)
        first_row, first_slot, first_value = front_starts[fronts].unbind(1)
        widths = front_starts[fronts + 1, 0] - first_row
        starts = torch.nn.functional.pad(widths.cumsum(0), (1, 0))
        task = entry_rows(starts, level.entries)
        k = torch.arange(level.entries, device=b.device) - starts[task]
        rows, columns = slot_rows[first_slot + slots][task], first_row[task] + k
        entries = values[(first_value + slots * widths)[task] + k].unsqueeze(-1)
        x = x.index_fill(-2, columns, 0).index_add(-2, rows, entries * x.index_select(-2, columns))
        couplings.append((rows, columns, entries * (slots >= widths)[task].unsqueeze(-1)))
    for rows, columns, entries in reversed(couplings):
        x = x.index_add(-2, columns, entries * x.index_select(-2, rows))
    return x.index_select(-2, order.argsort())


def laplacian_solve(
    b: Tensor,
    topology: Topology,
    strength: float,
    *,
    weights: str = "uniform",
    vertices: Tensor | None = None,
    fixed: Tensor | None = None,
) -> Tensor:
    """`geomops.LaplacianSolver(topology, strength, ...)(b)` by a dense solve."""
    b, strength = at_least_float32(b), as_strength(strength)
    identity = torch.eye(topology.num_vertices, dtype=b.dtype, device=b.device)
    mass = identity
    if weights == "cotangent" and vertices is not None:
        vertices = vertices.to(b.dtype)
        areas = vertex_areas(vertices, topology)
        mass = torch.where(areas > 0, areas / areas[areas > 0].mean(), 1).diag()
    system = mass + strength * laplacian(
        identity, topology, weights=weights, normalize=None, vertices=vertices
    )
    if fixed is not None:
        system, mass = (x.index_copy(0, fixed.long(), identity[fixed]) for x in (system, mass))
    return torch.linalg.solve(system, mass) @ b
