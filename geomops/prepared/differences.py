"""The signed sums of vectors whose lengths the edge and normal losses measure."""

from typing import Any

from torch import Tensor

from geomops._runtime.dtypes import as_dtype

from .base import Constants, Prepared
from .sparse_matrix import Rows


class Differences(Prepared):
    """A sparse matrix of ±1, its transpose, and each row's weight in a mean over rows and then over meshes.

    For edge lengths, a row subtracts the ends of an edge. For the angles between faces, it sums the normals m of
    the k faces on an edge, signed by the direction in which each runs along it, so that a flat pair cancels. The
    sum of 1 + mᵃ·mᵇ over their pairs is then half of |Σm|² + k(k - 2) + the number of degenerate faces.
    """

    rows: Rows
    signs: Tensor  # float32
    columns: Rows
    transposed_signs: Tensor
    row_weights: Constants | None  # None if all rows weigh the same.
    zero_costs: Constants | None  # What each vector adds to the loss if it is zero.
    constant: float

    def __init__(
        self,
        rows: Rows,
        signs: Tensor,
        columns: Rows,
        transposed_signs: Tensor,
        row_weights: Tensor | None,
        zero_costs: Tensor | None = None,
        constant: float = 0.0,
    ) -> None:
        self._set(
            rows=rows, signs=signs, columns=columns, transposed_signs=transposed_signs, constant=constant
        )
        self._set(row_weights=None if row_weights is None else Constants(row_weights))
        self._set(zero_costs=None if zero_costs is None else Constants(zero_costs))

    def arguments(self, x: Tensor) -> tuple[Any, ...]:
        rows, columns, dtype = self.rows, self.columns, x.dtype
        return (
            *(rows.starts, rows.columns, as_dtype(self.signs, dtype)),
            *(columns.starts, columns.columns, as_dtype(self.transposed_signs, dtype)),
            None if self.row_weights is None else self.row_weights.like(x),
            None if self.zero_costs is None else self.zero_costs.like(x),
        )
