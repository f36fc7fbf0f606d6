"""Gathers and sparse sums in plain PyTorch, in forms that also export to ONNX."""

from collections.abc import Callable

import torch
from torch import Tensor

from geomops._runtime.torch_private import is_exporting_to_onnx

# From the rows and columns of some entries, and which entries they are, to their terms. None stands for all, in order.
Terms = Callable[[Tensor | None, Tensor, Tensor | None], Tensor]
_MOST_SLOTS = 16


def take_rows(x: Tensor, indices: Tensor) -> Tensor:
    """x[..., indices, :]. That spelling exports to an operator that is slower, and refuses int32."""
    return x.index_select(-2, indices.flatten()).unflatten(-2, indices.shape)


def _sum_in_slots(terms: Terms, rows: Tensor, columns: Tensor, count: int, padding: Tensor) -> Tensor:
    """ONNX Runtime's threads race in the operator that index_add becomes, and its safe scatter is slow.

    So the first entries of all rows are gathered slot by slot, and only the rest of long rows is scattered.
    The indices are constants, so the runtime works all of this out once, when it loads the model.
    """
    total = rows.shape[0]
    rows, order = rows.long().sort()
    lengths = rows.new_zeros(count).scatter_add(0, rows, torch.ones_like(rows))
    starts, slots = lengths.cumsum(0) - lengths, min(-(-total // count), _MOST_SLOTS)
    sums = None
    for slot in range(slots):
        entries = order.index_select(0, (starts + slot).clamp_max(total - 1))
        term = terms(None, torch.where(slot < lengths, columns.index_select(0, entries), padding), entries)
        sums = term if sums is None else sums + term
    assert sums is not None
    places = torch.arange(total, device=rows.device)
    rest = (places - starts.index_select(0, rows) >= slots).nonzero()[:, 0]
    rows, entries = rows.index_select(0, rest), order.index_select(0, rest)
    term = terms(rows, columns.index_select(0, entries), entries)
    return sums.scatter_add(0, rows.view(-1, *[1] * (term.dim() - 1)).expand_as(term), term)


def sum_entries(
    x: Tensor, rows: Tensor, columns: Tensor, weights: Tensor | None, count: int, *, differences: bool = False
) -> Tensor:
    """Σ weight · x_j over the entries (i, j) of each of `count` rows i, or Σ weight · (x_i - x_j) for `differences`.

    x is (..., V, C), and the weights are (..., entries).
    """
    # With the vertices first, an entry moves one block for the whole batch.
    axes = max(x.dim(), 0 if weights is None else weights.dim() + 1)
    x = x[(None,) * (axes - x.dim())].movedim(-2, 0)
    if weights is not None:
        weights = weights[(None,) * (axes - 1 - weights.dim())].movedim(-1, 0).unsqueeze(-1)

    def terms(rows: Tensor | None, columns: Tensor, entries: Tensor | None) -> Tensor:
        values = x.index_select(0, columns)
        if differences:
            values = (x if rows is None else x.index_select(0, rows)) - values
        if weights is None:
            return values
        return values * (weights if entries is None else weights.index_select(0, entries))

    if not (is_exporting_to_onnx() and rows.shape[0]):
        values = terms(rows, columns, None)
        return values.new_zeros((count, *values.shape[1:])).index_add(0, rows, values).movedim(0, -2)
    # A short row is padded with terms of zero: the vertex less itself, or a row of zeros after the last.
    padding = torch.arange(count, device=x.device) if differences else rows.new_full((), x.shape[0]).long()
    if not differences:
        x = torch.cat([x, torch.zeros_like(x[:1])])
    return _sum_in_slots(terms, rows, columns.long(), count, padding).movedim(0, -2)
