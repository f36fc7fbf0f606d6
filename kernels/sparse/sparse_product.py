"""The sparse product and its losses. `product_inputs` in geomops/ops/sparse/sparse_product.py defines it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import exact_sqrt, launch

from .rows import LEAST_LONG_ROW, Plan, locate, next_long_row, of_item, row_range, rows_and_stride


@triton.jit
def _scaled_rows(
    x: tl.tuple,
    in_row: tl.tensor,
    group: tl.tuple,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tuple:
    """Rows of each item, times their scale. They are NaN outside the mask."""
    found = ()
    for i in tl.static_range(len(group)):
        value = tl.load(x[i] + row.to(tl.int64) * CHANNELS, mask=mask & in_row, other=float("nan")).to(REAL)
        if scale is not None:
            value *= of_item(scale, scale_stride, group[i], row, mask)
        found += (value,)
    return found


@triton.jit
def _sum_entries(
    x: tl.tuple,
    in_row: tl.tensor,
    group: tl.tuple,
    columns: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    sources: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    length: tl.tensor,
    longest: tl.tensor,
    STRIDE: tl.constexpr,
    UNROLL: tl.constexpr,
    CHANNELS: tl.constexpr,
    DIFFERENCES: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tuple:
    """Per item, the sum of the terms of every STRIDE-th of `length` entries. A bad index gives NaN."""
    if DIFFERENCES:
        own = _scaled_rows(x, in_row, group, scale, scale_stride, row, row < sources, CHANNELS, REAL)
    totals = ()
    for _ in tl.static_range(len(group)):
        totals += (tl.zeros((first.shape[0], x[0].shape[1]), REAL),)
    for done in range(0, longest, STRIDE * UNROLL):
        # The indices are loaded first, so that the gathers overlap.
        indices = ()
        for k in tl.static_range(UNROLL):
            indices += (
                tl.load(columns + first + done + k * STRIDE, mask=done + k * STRIDE < length, other=-1),
            )
        for k in tl.static_range(UNROLL):
            step, inside = done + k * STRIDE, (indices[k] >= 0) & (indices[k] < sources)
            terms = _scaled_rows(x, in_row, group, scale, scale_stride, indices[k], inside, CHANNELS, REAL)
            updated = ()
            for i in tl.static_range(len(group)):
                term = own[i] - terms[i] if DIFFERENCES else terms[i]
                if weights is not None:
                    term *= of_item(weights, weight_stride, group[i], first + step, inside)
                updated += (tl.where(step < length, totals[i] + term, totals[i]),)
            totals = updated
    return totals


@triton.jit(
    do_not_specialize=[
        "weight_stride",
        "scale_stride",
        "input_stride",
        "target_stride",
        "items",
        "rows",
        "entries",
        "sources",
    ]
)
def _product(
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
    input_scale: tl.tensor,
    input_stride: tl.tensor,
    out: tl.tensor,
    offset: tl.tensor,
    row_weights: tl.tensor,
    loss_parts: tl.tensor,
    targets: tl.tensor,
    target_stride: tl.tensor,
    target_gradients: tl.tensor,
    CHANNELS: tl.constexpr,
    ITEMS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    REAL: tl.constexpr,
    DIFFERENCES: tl.constexpr,
    SQUARED: tl.constexpr = False,
    ADDS_INPUT: tl.constexpr = False,
) -> None:
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    LONG: tl.constexpr = max(ROWS, LEAST_LONG_ROW)
    group, row, row_block = locate(tl.program_id(0) // CHANNEL_BLOCKS, items, rows, ITEMS, ROWS)
    channel = (tl.program_id(0) % CHANNEL_BLOCKS * WIDTH + tl.arange(0, WIDTH))[None, :]
    lanes = ()
    for i in tl.static_range(ITEMS):
        lanes += (x + group[i] * sources * CHANNELS + channel,)
    first, length, broken = row_range(starts, row, rows, entries)
    longest = tl.max(length)
    totals = _sum_entries(
        lanes,
        channel < CHANNELS,
        group,
        columns,
        weights,
        weight_stride,
        input_scale,
        input_stride,
        sources,
        row,
        first,
        tl.where(length > LONG, 0, length),
        tl.minimum(longest, LONG),
        1,
        UNROLL,
        CHANNELS,
        DIFFERENCES,
        REAL,
    )
    if longest > LONG:
        lane, long_row = tl.arange(0, ROWS)[:, None], next_long_row(length, row, rows, -1, LONG)
        while long_row < rows:
            start, count, _ = row_range(starts, long_row, rows, entries)
            parts = _sum_entries(
                lanes,
                channel < CHANNELS,
                group,
                columns,
                weights,
                weight_stride,
                input_scale,
                input_stride,
                sources,
                long_row + tl.zeros((1, 1), tl.int32),
                start + lane,
                count - lane,
                count,
                ROWS,
                2,
                CHANNELS,
                DIFFERENCES,
                REAL,
            )
            updated = ()
            for i in tl.static_range(ITEMS):
                updated += (tl.where(row == long_row, tl.sum(parts[i], axis=0, keep_dims=True), totals[i]),)
            totals, long_row = updated, next_long_row(length, row, rows, long_row, LONG)

    live = (row < rows) & (channel < CHANNELS)
    for i in tl.static_range(ITEMS):
        item, total = group[i], tl.where(broken, float("nan"), totals[i])
        if scale is not None:
            total *= of_item(scale, scale_stride, item, row, row < rows)
        if item_scale is not None:
            total *= tl.load(item_scale + item)
        place = (item * rows + row) * CHANNELS + channel
        if ADDS_INPUT:
            total += tl.load(x + place, mask=live, other=0).to(REAL)
        if loss_parts is not None:
            if offset is not None:
                total -= tl.load(offset + place, mask=live, other=0)
            total = tl.where(live, total, 0)
            if row_weights is None:
                row_weight = 1 / (tl.zeros(row.shape, REAL) + rows)
            else:
                row_weight = tl.load(row_weights + row, mask=row < rows, other=0)
            size = tl.sum(total * total, axis=1, keep_dims=True)
            if targets is not None:
                norm = exact_sqrt(size)
                error = norm - of_item(targets, target_stride, item, row, row < rows)
                size = error * error
                total = tl.where(norm == 0, 0, total * (2 * row_weight * error / norm))
                if target_gradients is not None:
                    tl.store(target_gradients + item * rows + row, -2 * row_weight * error, mask=row < rows)
            elif SQUARED:
                total *= 2 * row_weight
            else:
                size = exact_sqrt(size)
                total = tl.where(size == 0, 0, total * (row_weight / size))
            tl.store(loss_parts + item * tl.cdiv(rows, ROWS) + row_block, tl.sum(size * row_weight))
        tl.store(out + place, total, mask=live)


def _sum_costs(
    plan: Plan,
    loss: Tensor,
    residual_gradients: Tensor,
    row_weights: Tensor | None,
    *,
    offset: Tensor | None = None,
    targets: Tensor | None = None,
    target_gradients: Tensor | None = None,
    **options: Any,
) -> None:
    parts, no_input_scale = loss.new_empty((plan.items, plan.row_blocks)), (None, None)
    arguments = *plan.arguments, *no_input_scale, residual_gradients, offset, row_weights, parts
    of_targets = *rows_and_stride(targets, plan.items), target_gradients
    launch(_product, plan.blocks, *arguments, *of_targets, **options, **plan.constants)
    torch.sum(parts, 1, out=loss.view(-1))


def sparse_product(
    x: Tensor,
    starts: Tensor,
    columns: Tensor,
    tiles: Tensor | None,
    weights: Tensor | None,
    differences: bool,
    adds_input: bool,
    input_scale: Tensor | None,
    output_scale: Tensor | None,
    item_scale: Tensor | None,
    out: Tensor,
) -> None:
    plan = Plan(x, starts, columns, weights, output_scale, item_scale)
    arguments = *plan.arguments, *rows_and_stride(input_scale, plan.items), out
    without_a_loss = [None] * 6
    programs = plan.blocks * plan.channel_blocks
    launch(
        _product,
        programs,
        *arguments,
        *without_a_loss,
        DIFFERENCES=differences,
        ADDS_INPUT=adds_input,
        **plan.constants,
    )


def sum_rows(x: Tensor, starts: Tensor, columns: Tensor, out: Tensor) -> None:
    """The product with a matrix of ones."""
    unused = dict.fromkeys(("tiles", "weights", "input_scale", "output_scale", "item_scale"))
    sparse_product(x, starts, columns, differences=False, adds_input=False, out=out, **unused)


def laplacian_loss(
    x: Tensor,
    offset: Tensor | None,
    starts: Tensor,
    columns: Tensor,
    tiles: Tensor | None,
    weights: Tensor | None,
    scale: Tensor | None,
    row_weights: Tensor | None,
    squared: bool,
    loss: Tensor,
    residual_gradients: Tensor,
) -> None:
    plan = Plan(x, starts, columns, weights, scale, None)
    _sum_costs(plan, loss, residual_gradients, row_weights, offset=offset, DIFFERENCES=True, SQUARED=squared)


def difference_loss(
    x: Tensor,
    starts: Tensor,
    columns: Tensor,
    signs: Tensor,
    row_weights: Tensor | None,
    zero_costs: Tensor | None,
    targets: Tensor | None,
    target: float,
    constant: float,
    loss: Tensor,
    residual_gradients: Tensor,
    target_gradients: Tensor,
) -> None:
    plan, by_targets = (
        Plan(x, starts, columns, signs, None, None),
        None if targets is None else target_gradients,
    )
    if targets is None and target:
        targets = x.new_full((len(starts) - 1,), target)  # Triton would round a number to float32.
    options = {"targets": targets, "target_gradients": by_targets}
    _sum_costs(plan, loss, residual_gradients, row_weights, **options, DIFFERENCES=False, SQUARED=True)
    if zero_costs is not None:
        loss += (~x.any(-1) * zero_costs).sum(-1)
    if constant:
        loss += constant
