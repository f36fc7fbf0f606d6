"""The gradient of a Laplacian by its weights and its scale."""

import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import launch

from .rows import LEAST_LONG_ROW, Plan, locate, next_long_row, of_item, row_range


@triton.jit
def _differentiate_entries(
    x: tl.tensor,
    upstream: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    grad_weights: tl.tensor,
    factor: tl.tensor,
    sources: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    longest: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tensor:
    """Stores the gradient of every STRIDE-th of `length` weights, and returns their part of the scale's."""
    by_scale = tl.zeros(first.shape, REAL)
    for step in range(0, longest, STRIDE):
        column = tl.load(columns + first + step, mask=step < length, other=-1)
        active = (column >= 0) & (column < sources)
        product = tl.zeros(first.shape, REAL)
        for start in range(0, CHANNELS, WIDTH):
            channel = start + tl.arange(0, WIDTH)[None, :]
            mask, place = active & (channel < CHANNELS), row.to(tl.int64) * CHANNELS + channel
            other = tl.load(x + column.to(tl.int64) * CHANNELS + channel, mask=mask, other=0).to(REAL)
            difference = tl.load(x + place, mask=mask, other=0).to(REAL) - other
            product += tl.sum(
                tl.load(upstream + place, mask=mask, other=0).to(REAL) * difference, 1, keep_dims=True
            )
        if grad_weights is not None:
            tl.store(grad_weights + first + step, product * factor, mask=active)
        if weights is not None:
            product *= tl.load(weights + first + step, mask=active, other=0)
        by_scale += product
    return by_scale


@triton.jit(do_not_specialize=["weight_stride", "scale_stride", "items", "rows", "entries", "sources"])
def _weight_gradient(
    x: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    item_scale: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    entries: tl.tensor,
    sources: tl.tensor,
    upstream: tl.tensor,
    grad_weights: tl.tensor,
    grad_scale: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
) -> None:
    group, row, _ = locate(tl.program_id(0), items, rows, 1, ROWS)
    LONG: tl.constexpr = max(ROWS, LEAST_LONG_ROW)
    item, item_factor = group[0], tl.full((ROWS, 1), 1, REAL)
    x, upstream = x + item * rows * CHANNELS, upstream + item * rows * CHANNELS
    if weight_stride is not None:
        weights += item * weight_stride
    if grad_weights is not None:
        grad_weights += item * entries
    if item_scale is not None:
        item_factor *= tl.load(item_scale + item)
    factor = item_factor
    if scale is not None:
        factor *= of_item(scale, scale_stride, item, row, row < rows)
    first, length, _ = row_range(starts, row, rows, entries)
    short = tl.where(length > LONG, 0, length)
    by_scale = _differentiate_entries(
        x,
        upstream,
        columns,
        weights,
        grad_weights,
        factor,
        sources,
        row,
        first,
        short,
        tl.max(short),
        1,
        CHANNELS,
        WIDTH,
        REAL,
    )
    lane, long_row = tl.arange(0, ROWS)[:, None], next_long_row(length, row, rows, -1, LONG)
    while long_row < rows:
        start, count, _broken = row_range(starts, long_row, rows, entries)
        long_factor = tl.sum(tl.where(row == long_row, factor, 0))
        parts = _differentiate_entries(
            x,
            upstream,
            columns,
            weights,
            grad_weights,
            long_factor,
            sources,
            long_row,
            start + lane,
            count - lane,
            count,
            ROWS,
            CHANNELS,
            WIDTH,
            REAL,
        )
        by_scale = tl.where(row == long_row, tl.sum(parts), by_scale)
        long_row = next_long_row(length, row, rows, long_row, LONG)
    if grad_scale is not None:
        tl.store(grad_scale + item * rows + row, by_scale * item_factor, mask=row < rows)


def laplacian_weight_gradient(
    x: Tensor,
    upstream: Tensor,
    starts: Tensor,
    columns: Tensor,
    weights: Tensor | None,
    scale: Tensor | None,
    item_scale: Tensor | None,
    grad_weights: Tensor | None,
    grad_scale: Tensor | None,
) -> None:
    plan = Plan(x, starts, columns, weights, scale, item_scale)
    sizes = {name: plan.constants[name] for name in ("CHANNELS", "ROWS", "WIDTH", "REAL", "maxnreg")}
    launch(
        _weight_gradient,
        plan.items * plan.row_blocks,
        *plan.arguments,
        upstream,
        grad_weights,
        grad_scale,
        **sizes,
    )
