"""The product of a constant sparse matrix with per-vertex features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating, check_shape, check_type
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous, contiguous_rows
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.sparse_matrix import Rows, SparseMatrix
from geomops.reference.sparse.sparse_product import formula

PLAIN, LAPLACIAN, TRANSPOSED = range(3)  # The forms of csrc/sparse/cpu.cpp.
PRODUCT = native.Kernel("sparse_product", triton="sparse.sparse_product", widened=True)


def product_inputs(
    x: Tensor,
    starts: Tensor,
    columns: Tensor,
    weights: Tensor | None,
    scale: Tensor | None,
    gains: Tensor | None,
    form: int,
) -> Tensors:
    return *contiguous(x, starts, columns), contiguous_rows(weights), contiguous_rows(scale), gains, form


def run_product(*arguments: Any) -> None:
    """The arguments of `product_inputs`, and then the tensor to fill."""
    PRODUCT(product_inputs(*arguments[:-1]), arguments[-1:])


def check_pattern(prefix: str, starts: Tensor, columns: Tensor, rows: int | str) -> None:
    check_exact(f"{prefix}starts", starts, torch.int32, rows if isinstance(rows, str) else rows + 1)
    check_exact(f"{prefix}columns", columns, torch.int32, "entries")
    if starts.shape[0] == 0:
        raise ValueError(f"{prefix}starts must have one entry more than there are rows, got none")


class _Arguments(NamedTuple):
    x: Tensor
    starts: Tensor
    columns: Tensor
    values: Tensor | None
    transposed_starts: Tensor
    transposed_columns: Tensor
    transposed_values: Tensor | None


class _SparseProduct(Op[_Arguments]):
    name = "sparse_product"
    Arguments = _Arguments
    kernel = PRODUCT
    differentiable = batched = ("x",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_floating("x", a.x)
        check_shape("x", a.x, ..., "V", "C")
        check_pattern("", a.starts, a.columns, "rows + 1")
        check_pattern("transposed_", a.transposed_starts, a.transposed_columns, a.x.shape[-2])
        dtype = accumulation_dtype(a.x.dtype)
        check_exact("values", a.values, dtype, a.columns.shape[0])
        check_exact("transposed_values", a.transposed_values, dtype, a.transposed_columns.shape[0])
        return (((*a.x.shape[:-2], a.starts.shape[0] - 1, a.x.shape[-1]), a.x.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return product_inputs(a.x, a.starts, a.columns, a.values, None, None, PLAIN)

    def adjoint(self, gradient: Tensor, a: _Arguments) -> Tensor:
        transposed = a.transposed_starts, a.transposed_columns, a.transposed_values
        return self(gradient, *transposed, a.starts, a.columns, a.values)[0]

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(a.x, a.starts, a.columns, a.values),)


_sparse_product = _SparseProduct()


def multiply(rows: Rows, columns: Rows, x: Tensor) -> Tensor:
    """The product with a matrix given by its rows and its columns."""
    return _sparse_product(x, *rows.arguments(x), *columns.arguments(x))[0]


def sparse_product(x: Tensor, matrix: SparseMatrix) -> Tensor:
    """matrix @ x, from (..., V_in, C) to (..., V_out, C)."""
    check_type("matrix", matrix, SparseMatrix)
    check_floating("x", x)
    if x.dim() < 2 or x.shape[-2] != matrix.shape[1]:
        check_shape("x", x, ..., matrix.shape[1], "C")
    return multiply(matrix.rows, matrix.columns, x)
