"""A constant sparse matrix with its transpose, as the sparse-product kernel reads it."""

import operator
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import all_finite, as_tensor
from geomops._runtime.indices import INDEX_LIMIT
from geomops._runtime.native import run_cpu
from geomops._runtime.torch_private import empty_on_cpu

from .base import Constants, Prepared, builder


def new_array(count: int, dtype: torch.dtype) -> Tensor:
    return empty_on_cpu((count,), (1,), dtype)


def new_indices(count: int) -> Tensor:
    return new_array(count, torch.int32)


def group_positions(keys: Tensor, num_keys: int) -> tuple[Tensor, Tensor]:
    """The positions of key k, in order, are positions[starts[k]:starts[k + 1]]. Negative keys are left out."""
    starts, positions = new_indices(num_keys + 1), new_indices(keys.numel())
    return starts, positions[: run_cpu("group_positions", keys.contiguous(), starts, positions)]


def entry_rows(starts: Tensor, num_entries: int) -> Tensor:
    """The row of each entry."""
    # Each later row adds one from its start on. torch.searchsorted has no ONNX operator.
    later = starts[1:-1].long().clamp(0, num_entries)
    steps = later.new_zeros(num_entries + 1).scatter_add(0, later, torch.ones_like(later))
    return steps[:-1].cumsum(0).int()


def new_tiles(starts: Tensor, columns: Tensor) -> Tensor | None:
    """Room for the rows, regrouped as csrc/sparse/tiles.h describes. None if int32 could not index them."""
    # In the worst case each row is a tile, and each entry has a source of its own.
    capacity = 8 * starts.numel() + 3 * columns.numel() // 2
    return new_indices(capacity) if capacity <= INDEX_LIMIT else None


def used_tiles(tiles: Tensor | None, size: int) -> Tensor | None:
    """A builder gives the size 0 where a row is too long for a tile."""
    return tiles[:size].clone() if tiles is not None and size else None


class Rows(Prepared):
    """Compressed rows. Without values, every entry is 1."""

    starts: Tensor
    columns: Tensor
    values: Constants | None
    tiles: Tensor | None

    def __init__(
        self, starts: Tensor, columns: Tensor, values: Tensor | None = None, tiles: Tensor | None = None
    ) -> None:
        constants = None if values is None else Constants(values)
        self._set(starts=starts, columns=columns, values=constants, tiles=tiles)

    def arguments(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.starts, self.columns, None if self.values is None else self.values.like(x)

    def transposed(self, num_columns: int) -> "Rows":
        starts, order = group_positions(self.columns, num_columns)
        values = None if self.values is None else self.values.double.index_select(0, order)
        rows = torch.repeat_interleave(self.starts.diff(), output_size=len(self.columns))
        columns = rows.index_select(0, order)
        return _with_tiles(starts, columns, values, len(self.starts) - 1)


def _with_tiles(starts: Tensor, columns: Tensor, values: Tensor | None, num_columns: int) -> Rows:
    """Tiles copy their sources, which pays where each is read several times, and needs a square matrix."""
    if starts.numel() - 1 != num_columns or columns.numel() < 4 * num_columns:
        return Rows(starts, columns, values)
    tiles = new_tiles(starts, columns)
    size = run_cpu("build_tiles", starts, columns, tiles)
    return Rows(starts, columns, values, used_tiles(tiles, size))


class SparseMatrix(Prepared):
    """A constant sparse matrix, prepared with its transpose for `sparse_product` and `nn.MeshPool`.

    Args:
        matrix: (rows, columns), as a torch tensor, sparse or dense, or a SciPy sparse matrix.

    Example:
        >>> geomops.SparseMatrix(torch.eye(3)[:2]).shape
        (2, 3)
    """

    rows: Rows
    columns: Rows

    def __init__(self, matrix: Any) -> None:
        if hasattr(matrix, "tocoo"):
            entries = matrix.tocoo()
            indices = torch.stack([as_tensor(entries.row), as_tensor(entries.col)])
            self._build(indices, as_tensor(entries.data), entries.shape)
            return
        if not isinstance(matrix, Tensor):
            raise TypeError(
                f"matrix must be a torch tensor or a SciPy sparse matrix, got {type(matrix).__name__}"
            )
        if matrix.requires_grad:
            raise ValueError("matrix requires a gradient, but a sparse matrix here is constant; detach it")
        entries = matrix.to_sparse_coo().coalesce()
        self._build(entries.indices(), entries.values(), tuple(matrix.shape))

    @builder
    def _build(self, indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> None:
        if len(shape) != 2 or len(indices) != 2 or max(*shape, len(values)) >= INDEX_LIMIT:
            raise ValueError(
                f"matrix must have two sparse dimensions, each below 2³¹, got shape {tuple(shape)}"
            )
        device, indices, values = values.device, indices.cpu(), values.cpu()
        if values.is_complex() or not all_finite(values.double()):
            raise ValueError("matrix must hold finite, real values")
        if len(values) and (indices.min() < 0 or any(map(operator.ge, indices.amax(1).tolist(), shape))):
            raise ValueError(f"matrix has an entry outside its shape {tuple(shape)}")
        row, column = indices.int()
        starts, order = group_positions(row, shape[0])
        columns = column.index_select(0, order)
        rows = _with_tiles(starts, columns, values.index_select(0, order), shape[1])
        self._set(rows=rows, columns=rows.transposed(shape[1]))
        self._settle_on(device)

    def _sources(self) -> dict[str, Any]:
        assert self.rows.values is not None
        rows = self.rows
        return {
            "starts": rows.starts,
            "columns": rows.columns,
            "values": self.rows.values.double,
            "shape": self.shape,
        }

    def _rebuild(self, starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> None:
        self._build(torch.stack([entry_rows(starts, len(columns)), columns]), values, shape)

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and of columns."""
        return self.rows.starts.numel() - 1, self.columns.starts.numel() - 1

    def to_sparse_coo(self) -> Tensor:
        """The matrix as a torch tensor in float64, with repeated entries summed."""
        starts, columns, values, shape = self._sources().values()
        indices = torch.stack([entry_rows(starts, len(columns)), columns])
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
