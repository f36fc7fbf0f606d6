"""The signed sums of vectors whose lengths the edge and normal losses measure."""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime.dtypes import as_dtype
from geomops._runtime.native import run_cpu

from .base import Constants, Prepared
from .sparse_matrix import Rows, new_array, new_indices


class Differences(Prepared):
    """A sparse matrix of ±1, its transpose, and each row's weight in a mean over rows and then over meshes."""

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


def hinges(faces: Tensor, face_starts: Tensor, entry_sides: Rows, entry_signs: Tensor) -> Differences:
    """Signed by the direction in which each face runs along an edge, the normals m of a flat pair cancel.

    So the sum of 1 + mᵃ·mᵇ over the pairs among an edge's k faces needs no list of pairs: it is half of
    |Σm|² + k(k - 2) + the number of degenerate faces.
    """
    size = faces.numel()
    rows, columns = (
        (new_indices(count + 1), new_indices(size), new_array(size, torch.float32))
        for count in (size // 2, size // 3)
    )
    count = run_cpu(
        "mesh_hinges", faces, entry_sides.starts, entry_sides.columns, entry_signs, *rows, *columns
    )
    starts, used = rows[0][: count + 1], int(columns[0][-1])
    row_weights, costs, constant = (new_array(n, torch.float64) for n in (count, size // 3, 1))
    run_cpu("hinge_weights", starts, rows[1], face_starts, row_weights, costs, constant)
    transposed = Rows(columns[0], columns[1][:used]), columns[2][:used]
    return Differences(
        Rows(starts, rows[1][:used]), rows[2][:used], *transposed, row_weights, costs, float(constant)
    )
