"""The signed sums of vectors whose lengths the edge and normal losses measure."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import as_dtype
from .base import Constants, Prepared
from .sparse_matrix import Rows, group_positions


class Differences(Prepared):
    """A sparse matrix of ±1, its transpose, and each row's weight in a mean over rows and then over meshes."""

    rows: Rows
    signs: Tensor  # float32
    columns: Rows
    transposed_signs: Tensor
    shares: Constants | None  # None where all are equal.
    zero_costs: Constants | None  # What each vector adds to the loss if it is zero.
    constant: float

    def __init__(self, rows: Rows, signs: Tensor, sources: int, shares: Tensor | None = None) -> None:
        starts, order = group_positions(rows.columns, sources)
        self._set(
            rows=rows,
            signs=signs,
            columns=Rows(starts, rows.entry_rows().index_select(0, order)),
            transposed_signs=signs.index_select(0, order),
            shares=None if shares is None else Constants(shares),
            zero_costs=None,
            constant=0.0,
        )

    def arguments(self, x: Tensor) -> tuple[Any, ...]:
        rows, columns, dtype = self.rows, self.columns, x.dtype
        return (
            *(rows.starts, rows.columns, as_dtype(self.signs, dtype)),
            *(columns.starts, columns.columns, as_dtype(self.transposed_signs, dtype)),
            None if self.shares is None else self.shares.like(x),
            None if self.zero_costs is None else self.zero_costs.like(x),
        )


def _shares(terms: Tensor, meshes: Tensor | None, mesh_count: int) -> Tensor:
    """The weight of one term in each row, where a row sums `terms` of them."""
    if meshes is None:
        return (1 / terms.sum()).expand(len(terms))
    return 1 / (mesh_count * terms.new_zeros(mesh_count).index_add(0, meshes, terms)[meshes])


def edge_vectors(edges: Tensor, vertex_count: int, meshes: Tensor | None, mesh_count: int) -> Differences:
    """For (E, 2) int32 edges. `meshes` gives each edge's mesh in a pack."""
    rows = Rows(torch.arange(0, edges.numel() + 1, 2, dtype=torch.int32), edges.flatten())
    shares = (
        None if meshes is None else _shares(torch.ones(len(edges), dtype=torch.float64), meshes, mesh_count)
    )
    return Differences(
        rows, torch.tensor([1, -1], dtype=torch.float32).repeat(len(edges)), vertex_count, shares
    )


def hinges(faces: Tensor, edge_sides: Rows, meshes: Tensor | None, mesh_count: int) -> Differences:
    """Signed by the direction in which each face runs along an edge, the normals m of a flat pair cancel.

    So the sum of 1 + mᵃ·mᵇ over the pairs among an edge's k faces needs no list of pairs: it is half of
    |Σm|² + k(k - 2) + the number of degenerate faces. `edge_sides` has only edges of two or more faces.
    """
    counts, sides = edge_sides.starts.diff().double(), edge_sides.columns
    signs = (faces.roll(1, 1) - faces.roll(-1, 1)).sign().flatten().index_select(0, sides).float()
    shares, rows = _shares(counts * (counts - 1), meshes, mesh_count), Rows(edge_sides.starts, sides // 3)
    result = Differences(rows, signs, len(faces), shares)
    costs = rows.columns.bincount(shares.index_select(0, rows.entry_rows()), len(faces))
    result._set(zero_costs=Constants(costs), constant=float((shares * counts * (counts - 2)).sum()))
    return result
