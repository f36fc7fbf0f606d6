"""Moving features between two meshes."""

from typing import Any

from torch import Tensor

from geomops.ops.sparse.sparse_product import sparse_product
from geomops.prepared.sparse_matrix import SparseMatrix

from .base import PreparedModule


class MeshPool(PreparedModule):
    """y = matrix @ x, which carries features down to a coarser mesh, or up to a finer one.

    Args:
        matrix: a constant (V_out, V_in) SparseMatrix, or a torch or SciPy matrix of that shape.

    >>> pool = geomops.nn.MeshPool(torch.tensor([[0.5, 0.5, 0], [0, 0, 1]]).to_sparse())
    >>> pool(torch.tensor([[1.0], [3.0], [7.0]]))
    tensor([[2.], [7.]])
    """

    def __init__(self, matrix: Any) -> None:
        super().__init__()
        self.matrix = matrix if isinstance(matrix, SparseMatrix) else SparseMatrix(matrix)

    def forward(self, x: Tensor) -> Tensor:
        """(..., V_in, C) to (..., V_out, C)."""
        return sparse_product(x, self.matrix)

    def extra_repr(self) -> str:
        return f"{self.matrix.shape[1]} to {self.matrix.shape[0]} vertices"
