"""The specification of the sparse product."""

from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.prepared.sparse_matrix import SparseMatrix, entry_rows


def formula(x: Tensor, starts: Tensor, columns: Tensor, values: Tensor | None) -> Tensor:
    terms = x.to(accumulation_dtype(x.dtype)).index_select(-2, columns)
    if values is not None:
        terms = terms * values.unsqueeze(-1)
    total = terms.new_zeros((*x.shape[:-2], starts.shape[0] - 1, x.shape[-1]))
    return total.index_add(-2, entry_rows(starts, columns.shape[0]), terms).to(x.dtype)


def sparse_product(x: Tensor, matrix: SparseMatrix) -> Tensor:
    """`geomops.sparse_product` in plain PyTorch."""
    return formula(x, *matrix.rows.arguments(x))
