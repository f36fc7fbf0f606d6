"""The specification of the sparse product."""

from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.row_sums import sum_entries
from geomops.prepared.sparse_matrix import SparseMatrix, entry_rows


def formula(x: Tensor, starts: Tensor, columns: Tensor, values: Tensor | None) -> Tensor:
    rows = entry_rows(starts, columns.shape[0])
    return sum_entries(x.to(accumulation_dtype(x.dtype)), rows, columns, values, starts.shape[0] - 1).to(
        x.dtype
    )


def sparse_product(x: Tensor, matrix: SparseMatrix) -> Tensor:
    """`geomops.sparse_product` in plain PyTorch."""
    return formula(x, *matrix.rows.arguments(x))
