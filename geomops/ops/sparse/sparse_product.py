"""The product of a constant sparse matrix with per-vertex features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating, check_shape, check_type
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous, contiguous_rows
from geomops._runtime.op import Op, Spec, Tensors
from geomops.prepared.sparse_matrix import Rows, SparseMatrix
from geomops.reference.sparse.sparse_product import formula

PRODUCT = native.Kernel("sparse_product", triton="sparse.sparse_product", widened=True)


def product_inputs(
    x: Tensor,
    starts: Tensor,
    columns: Tensor,
    tiles: Tensor | None,
    weights: Tensor | None,
    *,
    differences: bool = False,
    adds_input: bool = False,
    input_scale: Tensor | None = None,
    output_scale: Tensor | None = None,
    item_scale: Tensor | None = None,
) -> Tensors:
    """The inputs of PRODUCT, which computes every product of this family. An absent factor is 1.

    With yⱼ = input_scaleⱼ · xⱼ, row i of a batch item is item_scale · output_scaleᵢ · Σⱼ weightsᵢⱼ · yⱼ. With
    `differences`, yᵢ - yⱼ takes the place of yⱼ. Only then do these apply: `output_scale` for a Laplacian,
    `input_scale` for its transpose, and `adds_input`, which adds xᵢ to the result. The `tiles` of the matrix are
    optional, and only the CPU reads them.
    """
    return (
        *contiguous(x, starts, columns, tiles),
        contiguous_rows(weights),
        differences,
        adds_input,
        contiguous_rows(input_scale),
        contiguous_rows(output_scale),
        item_scale,
    )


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
    tiles: Tensor | None
    transposed_starts: Tensor
    transposed_columns: Tensor
    transposed_values: Tensor | None
    transposed_tiles: Tensor | None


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
        check_exact("tiles", a.tiles, torch.int32, "size")
        check_exact("transposed_tiles", a.transposed_tiles, torch.int32, "size")
        return (((*a.x.shape[:-2], a.starts.shape[0] - 1, a.x.shape[-1]), a.x.dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return product_inputs(a.x, a.starts, a.columns, a.tiles, a.values)

    def adjoint(self, gradient: Tensor, a: _Arguments) -> Tensor:
        transposed = a.transposed_starts, a.transposed_columns, a.transposed_values, a.transposed_tiles
        (by_x,) = self(gradient, *transposed, a.starts, a.columns, a.values, a.tiles)
        return by_x

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(a.x, a.starts, a.columns, a.values),)


_sparse_product = _SparseProduct()


def multiply(rows: Rows, columns: Rows, x: Tensor) -> Tensor:
    """The product with a matrix given by its rows and its columns."""
    (product,) = _sparse_product(x, *rows.arguments(x), rows.tiles, *columns.arguments(x), columns.tiles)
    return product


def sparse_product(x: Tensor, matrix: SparseMatrix) -> Tensor:
    """matrix @ x, for each item of a batch.

    Args:
        x: (..., V_in, C).
        matrix: a (V_out, V_in) `SparseMatrix`. It is constant.

    Returns:
        (..., V_out, C), in the dtype of x.

    Example:
        >>> matrix = geomops.SparseMatrix(torch.tensor([[0.5, 0.0, 0.5]]))
        >>> geomops.sparse_product(torch.tensor([[2.0], [9.0], [4.0]]), matrix)
        tensor([[3.]])
    """
    check_type("matrix", matrix, SparseMatrix)
    check_floating("x", x)
    if x.dim() < 2 or x.shape[-2] != matrix.shape[1]:
        check_shape("x", x, ..., matrix.shape[1], "C")
    return multiply(matrix.rows, matrix.columns, x)
