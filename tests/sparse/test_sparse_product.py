import numpy as np
import pytest
import torch

from geomops import SparseMatrix, sparse_product
from tests.support import assert_close, assert_matches_reference


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_every_kind_of_matrix_gives_the_dense_product():
    sparse = pytest.importorskip("scipy.sparse")
    # The entries are in no order, one place has two, and the last row and column are empty.
    entries = sparse.coo_array((np.array([2.0, -1, 5, 3]), ([1, 0, 1, 0], [0, 2, 0, 1])), shape=(3, 4))
    dense = torch.tensor([[0.0, 3, -1, 0], [7, 0, 0, 0], [0, 0, 0, 0]], dtype=torch.float64)
    for given in entries, entries.tocsc(), dense, dense.to_sparse_coo(), dense.to_sparse_csr():
        matrix = SparseMatrix(given)
        assert matrix.shape == (3, 4)
        assert_close(matrix.to_sparse_coo().to_dense(), dense, 0)
        assert_matches_reference(
            lambda x, matrix=matrix: sparse_product(x, matrix), dense.matmul, [torch.randn(2, 4, 5)]
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SparseMatrix([[1.0]]), "torch tensor or a SciPy"),
        (lambda: SparseMatrix(torch.ones(2, 2, 2)), "two sparse dimensions"),
        (lambda: SparseMatrix(torch.eye(2).log()), "finite"),
        (lambda: SparseMatrix(torch.eye(2, requires_grad=True)), "detach"),
        (lambda: sparse_product(torch.ones(3, 1), SparseMatrix(torch.eye(2))), r"\(\.\.\., 2, C\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
