"""A factored symmetric positive definite matrix, as the dense fronts that csrc/sparse/solve/fronts.h describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from geomops._runtime.indices import INDEX_LIMIT
from geomops._runtime.native import run_cpu
from geomops._runtime.optional import optional_module

from .base import Constants, Prepared
from .sparse_matrix import group_positions, new_array, new_indices

# A pivot this far below its diagonal entry is mostly rounding error.
_SMALLEST_PIVOT = 1e-13


class Level(NamedTuple):
    """The fronts of one height in the tree, which do not depend on each other."""

    rows: int
    slots: int
    entries: int
    most_updates: int
    widest: int
    tallest: int


def split_levels(numbers: Sequence[int]) -> list[Level]:
    """An op takes the levels as one flat list."""
    size = len(Level._fields)
    return [Level(*numbers[first : first + size]) for first in range(0, len(numbers), size)]


class SingularError(ValueError):
    """The matrix is not positive definite to working precision."""


def _factor(matrix: Any) -> Sequence[Tensor]:
    """L as column starts, rows and values, then D, and the vertex of each column."""
    qdldl, count = optional_module("qdldl", "a Laplacian solve"), matrix.shape[0]
    if count == 0:
        nothing = new_array(0, torch.float64)
        return torch.zeros(1, dtype=torch.int32), new_indices(0), nothing, nothing, new_indices(0)
    upper = optional_module("scipy.sparse", "a Laplacian solve").triu(matrix, format="csc")
    try:
        lower, pivots, vertices = qdldl.Solver(upper, upper=True).factors()
    except RuntimeError as error:
        raise SingularError("a pivot is zero") from error
    lost = ~(pivots > _SMALLEST_PIVOT * upper.diagonal()[vertices])
    if lost.any():
        raise SingularError(f"the pivot of vertex {vertices[lost.argmax()]} is lost in rounding")
    if lower.nnz + count > INDEX_LIMIT:
        raise ValueError(f"the factor has {lower.nnz} entries; the limit is {INDEX_LIMIT - count}")
    starts, rows, order = (x.astype(np.int32, copy=False) for x in (lower.indptr, lower.indices, vertices))
    return [torch.from_numpy(x) for x in (starts, rows, lower.data, pivots, order)]


def _tasks(fronts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each of the fronts, paired with each number below its size."""
    sizes = sizes[fronts]
    numbers = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
    return np.stack([np.repeat(fronts, sizes), numbers], axis=1, dtype=np.int32)


class Factorization(Prepared):
    """The factors of a float64 SciPy matrix, of which only the upper triangle is read."""

    order: Tensor  # The vertex of each row.
    front_starts: Tensor  # (fronts + 1, 3): the first row, slot and value.
    slot_rows: Tensor
    values: Constants

    # The schedule of a GPU, where a row gathers the products of the slots that add to it.
    update_starts: Tensor
    update_slots: Tensor
    row_tasks: Tensor  # (rows, 2): a front and an index within it, level by level.
    slot_tasks: Tensor  # (slots, 2)
    levels: list[int]

    def __init__(self, matrix: Any) -> None:
        starts, rows, entries, pivots, vertices = _factor(matrix)
        count = len(pivots)
        columns, front_levels = new_indices(count), new_indices(count)
        front_starts = new_array(3 * count + 3, torch.int64).view(-1, 3)
        fronts = run_cpu("plan_fronts", starts, rows, columns, front_starts, front_levels)
        front_starts = front_starts[: fronts + 1].clone()
        _, num_slots, num_values = front_starts[-1].tolist()
        slot_rows, values = new_indices(num_slots), new_array(num_values, torch.float64)
        run_cpu("fill_fronts", starts, rows, entries, pivots, columns, front_starts, slot_rows, values)
        self._set(
            order=vertices.index_select(0, columns),
            front_starts=front_starts,
            slot_rows=slot_rows,
            values=Constants(values),
        )
        self._schedule(front_levels[:fronts].numpy())

    def _schedule(self, front_levels: np.ndarray) -> None:
        starts = self.front_starts.numpy()
        widths, heights, entries = np.diff(starts, axis=0).T
        fronts = front_levels.argsort(kind="stable")
        row_tasks = _tasks(fronts, widths)
        updated_rows = self.slot_rows.clone()
        updated_rows.numpy()[starts[row_tasks[:, 0], 1] + row_tasks[:, 1]] = -1
        update_starts, update_slots = group_positions(updated_rows, len(self.order))
        most_updates = np.maximum.reduceat(update_starts.diff().numpy(), starts[:-1, 0])
        firsts = np.unique(front_levels[fronts], return_index=True)[1]
        totals = [np.add.reduceat(x[fronts], firsts) for x in (widths, heights, entries)]
        largest = [np.maximum.reduceat(x[fronts], firsts) for x in (most_updates, widths, heights)]
        self._set(
            update_starts=update_starts,
            update_slots=update_slots.clone(),
            row_tasks=torch.from_numpy(row_tasks),
            slot_tasks=torch.from_numpy(_tasks(fronts, heights)),
            levels=np.stack(totals + largest, axis=1).ravel().tolist(),
        )
