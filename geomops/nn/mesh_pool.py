"""Moving features between two meshes."""

from typing import Any

from torch import Tensor

from geomops.ops.sparse.sparse_product import sparse_product
from geomops.prepared.sparse_matrix import SparseMatrix

from .base import PreparedModule


class MeshPool(PreparedModule):
    """matrix @ x for (..., V_in, C) features and a constant (V_out, V_in) torch or SciPy sparse matrix."""

    def __init__(self, matrix: Any) -> None:
        super().__init__()
        self.matrix = matrix if isinstance(matrix, SparseMatrix) else SparseMatrix(matrix)

    def forward(self, x: Tensor) -> Tensor:
        return sparse_product(x, self.matrix)

    def extra_repr(self) -> str:
        return f"{self.matrix.shape[1]} to {self.matrix.shape[0]} vertices"
