"""The solve with a factored symmetric matrix."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.indices import INDEX_LIMIT
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.factorization import Factorization, Level, split_levels
from geomops.reference.sparse.laplacian_solver import substitute

# The most scratch elements on a GPU. Columns that do not fit are solved in further passes.
SCRATCH_LIMIT = 2**27


class _Arguments(NamedTuple):
    b: Tensor
    order: Tensor
    front_starts: Tensor
    slot_rows: Tensor
    values: Tensor
    update_starts: Tensor
    update_slots: Tensor
    row_tasks: Tensor
    slot_tasks: Tensor
    levels: list[int]


class _FactoredSolve(Op[_Arguments]):
    name = "factored_solve"
    Arguments = _Arguments
    exportable = False
    differentiable = batched = ("b",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.b.dtype)
        check_exact("b", a.b, dtype, ..., "V", "C")
        rows = a.b.shape[-2]
        check_exact("order", a.order, torch.int32, rows)
        check_exact("front_starts", a.front_starts, torch.int64, "fronts + 1", 3)
        check_exact("slot_rows", a.slot_rows, torch.int32, "slots")
        slots = a.slot_rows.shape[0]
        check_exact("values", a.values, dtype, "entries")
        check_exact("update_starts", a.update_starts, torch.int32, rows + 1)
        check_exact("update_slots", a.update_slots, torch.int32, slots - rows)
        check_exact("row_tasks", a.row_tasks, torch.int32, rows, 2)
        check_exact("slot_tasks", a.slot_tasks, torch.int32, slots, 2)
        if a.front_starts.shape[0] == 0 or slots > INDEX_LIMIT:
            raise ValueError("front_starts must end with the totals, and slot_rows have under 2³¹ entries")
        if len(a.levels) % len(Level._fields) or min(a.levels, default=0) < 0:
            raise ValueError(f"levels must hold the counts {Level._fields} for each level")
        levels = split_levels(a.levels)
        if sum(level.rows for level in levels) != rows or sum(level.slots for level in levels) != slots:
            raise ValueError(f"levels must cover the {rows} rows and {slots} slots")
        return ((a.b.shape, dtype),)

    def forward(self, a: _Arguments, results: Tensors) -> None:
        if a.b.numel() == 0:
            return
        factor = contiguous(a.b, a.order, a.front_starts, a.slot_rows, a.values)
        if not a.b.is_cuda:
            native.run_cpu(self.name, *factor, *results)
            return
        schedule = contiguous(a.update_starts, a.update_slots, a.row_tasks, a.slot_tasks)
        height, columns = a.order.shape[0] + a.slot_rows.shape[0], a.b.numel() // a.order.shape[0]
        scratch = a.b.new_empty((height, max(1, min(columns + 3, SCRATCH_LIMIT // height) // 4), 4))
        levels = array.array("q", a.levels)
        native.run_cuda(self.name, *factor, *schedule, *levels.buffer_info(), scratch, *results)

    def adjoint(self, gradient: Tensor, a: _Arguments) -> Tensor:
        (by_b,) = self(*a._replace(b=gradient))  # The matrix is symmetric.
        return by_b

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        levels = split_levels(a.levels)
        return (substitute(a.b, a.order, a.front_starts, a.slot_rows, a.values, a.slot_tasks, levels),)


_factored_solve = _FactoredSolve()


def factored_solve(b: Tensor, factors: Factorization) -> Tensor:
    """A⁻¹ b, for b of shape (..., V, C) in float32 or float64."""
    arguments = _Arguments(
        b=b,
        order=factors.order,
        front_starts=factors.front_starts,
        slot_rows=factors.slot_rows,
        values=factors.values.like(b),
        update_starts=factors.update_starts,
        update_slots=factors.update_slots,
        row_tasks=factors.row_tasks,
        slot_tasks=factors.slot_tasks,
        levels=factors.levels,
    )
    (x,) = _factored_solve(*arguments)
    return x
