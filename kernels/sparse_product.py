"""The sparse product, its losses, and the Laplacian's weight gradient. csrc/sparse/cpu.cpp defines the forms.

A program holds ROWS rows by WIDTH channels for each of ITEMS batch items, which share each load of an index.
The items are a tuple, not an axis, since Triton would spread an axis over the threads.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, exact_sqrt, launch, power_of_two, real_type

PLAIN, LAPLACIAN, TRANSPOSED = map(tl.constexpr, range(3))
_LEAST_LONG_ROW = tl.constexpr(32)


@triton.jit
def _locate(
    block: tl.tensor, items: tl.tensor, rows: tl.tensor, ITEMS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The items, the rows and their block. Spare items repeat the last, and so write what it writes."""
    row_block, first_item = block % tl.cdiv(rows, ROWS), (block // tl.cdiv(rows, ROWS)).to(tl.int64) * ITEMS
    group = ()
    for i in tl.static_range(ITEMS):
        group += (tl.minimum(first_item + i, items - 1),)
    return group, (row_block * ROWS + tl.arange(0, ROWS))[:, None], row_block


@triton.jit
def _row_range(starts: tl.tensor, row: tl.tensor, rows: tl.tensor, entries: tl.tensor) -> tl.tuple:
    """Each row's first entry and length, and whether they are out of range."""
    first = tl.load(starts + row, mask=row < rows, other=0)
    end = tl.load(starts + row + 1, mask=row < rows, other=0)
    broken = (first < 0) | (end < first) | (end > entries)
    return first, tl.where(broken, 0, end - first), broken


@triton.jit
def _of_item(
    values: tl.tensor, stride: tl.tensor, item: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Weights, scales or targets; a stride of None means that all items share them."""
    if stride is not None:
        values += item * stride
    return tl.load(values + index, mask=mask, other=0)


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
    FORM: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tuple:
    """Rows of each item, as the form reads them. They are NaN outside the mask."""
    found = ()
    for i in tl.static_range(len(group)):
        value = tl.load(x[i] + row.to(tl.int64) * CHANNELS, mask=mask & in_row, other=float("nan")).to(REAL)
        if FORM == TRANSPOSED and scale is not None:
            value *= _of_item(scale, scale_stride, group[i], row, mask)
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
    FORM: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tuple:
    """Per item, the sum of the terms of every STRIDE-th of `length` entries. A bad index gives NaN."""
    if FORM != PLAIN:
        own = _scaled_rows(x, in_row, group, scale, scale_stride, row, row < sources, CHANNELS, FORM, REAL)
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
            terms = _scaled_rows(
                x, in_row, group, scale, scale_stride, indices[k], inside, CHANNELS, FORM, REAL
            )
            updated = ()
            for i in tl.static_range(len(group)):
                term = terms[i] if FORM == PLAIN else own[i] - terms[i]
                if weights is not None:
                    term *= _of_item(weights, weight_stride, group[i], first + step, inside)
                updated += (tl.where(step < length, totals[i] + term, totals[i]),)
            totals = updated
    return totals


@triton.jit(
    do_not_specialize=[
        "weight_stride",
        "scale_stride",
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
    gains: tl.tensor,
    items: tl.tensor,
    rows: tl.tensor,
    entries: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    offset: tl.tensor,
    shares: tl.tensor,
    loss_parts: tl.tensor,
    targets: tl.tensor,
    target_stride: tl.tensor,
    slopes: tl.tensor,
    CHANNELS: tl.constexpr,
    ITEMS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    UNROLL: tl.constexpr,
    REAL: tl.constexpr,
    FORM: tl.constexpr,
    SQUARED: tl.constexpr = False,
) -> None:
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    LONG: tl.constexpr = max(ROWS, _LEAST_LONG_ROW)
    group, row, row_block = _locate(tl.program_id(0) // CHANNEL_BLOCKS, items, rows, ITEMS, ROWS)
    channel = (tl.program_id(0) % CHANNEL_BLOCKS * WIDTH + tl.arange(0, WIDTH))[None, :]
    lanes = ()
    for i in tl.static_range(ITEMS):
        lanes += (x + group[i] * sources * CHANNELS + channel,)
    first, length, broken = _row_range(starts, row, rows, entries)
    longest = tl.max(length)
    totals = _sum_entries(
        lanes,
        channel < CHANNELS,
        group,
        columns,
        weights,
        weight_stride,
        scale,
        scale_stride,
        sources,
        row,
        first,
        tl.where(length > LONG, 0, length),
        tl.minimum(longest, LONG),
        1,
        UNROLL,
        CHANNELS,
        FORM,
        REAL,
    )
    if longest > LONG:
        # A long row would stall the block, so the lanes of all rows share it.
        lane, long_row = tl.arange(0, ROWS)[:, None], tl.min(tl.where(length > LONG, row, rows))
        while long_row < rows:
            start, count, _ = _row_range(starts, long_row, rows, entries)
            parts = _sum_entries(
                lanes,
                channel < CHANNELS,
                group,
                columns,
                weights,
                weight_stride,
                scale,
                scale_stride,
                sources,
                long_row + tl.zeros((1, 1), tl.int32),
                start + lane,
                count - lane,
                count,
                ROWS,
                2,
                CHANNELS,
                FORM,
                REAL,
            )
            updated = ()
            for i in tl.static_range(ITEMS):
                updated += (tl.where(row == long_row, tl.sum(parts[i], axis=0, keep_dims=True), totals[i]),)
            totals, long_row = updated, tl.min(tl.where((length > LONG) & (row > long_row), row, rows))

    live = (row < rows) & (channel < CHANNELS)
    for i in tl.static_range(ITEMS):
        item, total = group[i], tl.where(broken, float("nan"), totals[i])
        if FORM == LAPLACIAN and scale is not None:
            total *= _of_item(scale, scale_stride, item, row, row < rows)
        if gains is not None:
            total *= tl.load(gains + item)
        place = (item * rows + row) * CHANNELS + channel
        if loss_parts is not None:
            if offset is not None:
                total -= tl.load(offset + place, mask=live, other=0)
            total = tl.where(live, total, 0)
            if shares is None:
                share = 1 / (tl.zeros(row.shape, REAL) + rows)
            else:
                share = tl.load(shares + row, mask=row < rows, other=0)
            size = tl.sum(total * total, axis=1, keep_dims=True)
            if targets is not None:
                norm = exact_sqrt(size)
                error = norm - _of_item(targets, target_stride, item, row, row < rows)
                size = error * error
                total = tl.where(norm == 0, 0, total * (2 * share * error / norm))
                if slopes is not None:
                    tl.store(slopes + item * rows + row, -2 * share * error, mask=row < rows)
            elif SQUARED:
                total *= 2 * share
            else:
                size = exact_sqrt(size)
                total = tl.where(size == 0, 0, total * (share / size))
            tl.store(loss_parts + item * tl.cdiv(rows, ROWS) + row_block, tl.sum(size * share))
        tl.store(out + place, total, mask=live)


@triton.jit(do_not_specialize=["weight_stride", "scale_stride", "items", "rows", "entries", "sources"])
def _weight_gradient(
    x: tl.tensor,
    starts: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    weight_stride: tl.tensor,
    scale: tl.tensor,
    scale_stride: tl.tensor,
    gains: tl.tensor,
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
    group, row, _ = _locate(tl.program_id(0), items, rows, 1, ROWS)
    item = group[0]
    first, length, _ = _row_range(starts, row, rows, entries)
    gain = tl.full((ROWS, 1), 1, REAL)
    if gains is not None:
        gain *= tl.load(gains + item)
    factor = gain
    if scale is not None:
        factor *= _of_item(scale, scale_stride, item, row, row < rows)
    by_scale = tl.zeros((ROWS, 1), REAL)
    for step in range(tl.max(length)):
        column = tl.load(columns + first + step, mask=step < length, other=0)
        active = (step < length) & (column >= 0) & (column < sources)
        product = tl.zeros((ROWS, 1), REAL)
        for start in range(0, CHANNELS, WIDTH):
            channel = start + tl.arange(0, WIDTH)[None, :]
            mask = active & (channel < CHANNELS)
            place = (item * rows + row) * CHANNELS + channel
            other = tl.load(x + (item * rows + column) * CHANNELS + channel, mask=mask, other=0).to(REAL)
            difference = tl.load(x + place, mask=mask, other=0).to(REAL) - other
            product += tl.sum(
                tl.load(upstream + place, mask=mask, other=0).to(REAL) * difference, 1, keep_dims=True
            )
        if grad_weights is not None:
            tl.store(grad_weights + item * entries + first + step, product * factor, mask=active)
        if weights is not None:
            product *= _of_item(weights, weight_stride, item, first + step, active)
        by_scale += product
    if grad_scale is not None:
        tl.store(grad_scale + item * rows + row, by_scale * gain, mask=row < rows)


def _rows_and_stride(values: Tensor | None, items: int) -> tuple[Tensor | None, int | None]:
    if values is None or values.dim() == 1:
        return values, None
    rows = values.reshape(items, values.shape[-1])
    return rows, (rows.stride(0) or None) if items > 1 else None


class _Tile(NamedTuple):
    items: int
    rows: int
    width: int
    warps: int
    unroll: int


@functools.cache
def _tile(channels: int) -> _Tile:
    """For a large batch. The rows do not depend on the batch, so that an item's bits do not either."""
    width = power_of_two(channels, 1, 64)
    if width <= 8:
        return _Tile(items=4, rows=128 // width, width=width, warps=4, unroll=4)
    return _Tile(items=1, rows=1024 // width, width=width, warps=4, unroll=4)


class _Plan:
    def __init__(
        self, x: Tensor, starts: Tensor, columns: Tensor, weights: Any, scale: Any, gains: Any
    ) -> None:
        *batch, sources, channels = x.shape
        self.items, rows, tile = math.prod(batch), starts.numel() - 1, _tile(channels)
        group = tile.items if self.items >= tile.items else 1
        self.row_blocks, self.channel_blocks = ceil_div(rows, tile.rows), ceil_div(channels, tile.width)
        self.blocks = ceil_div(self.items, group) * self.row_blocks
        factors = *_rows_and_stride(weights, self.items), *_rows_and_stride(scale, self.items), gains
        self.arguments = x, starts, columns, *factors, self.items, rows, columns.numel(), sources
        self.constants = {
            "CHANNELS": channels,
            "ITEMS": group,
            "ROWS": tile.rows,
            "WIDTH": tile.width,
            "UNROLL": tile.unroll,
            "REAL": real_type(x),
            "num_warps": tile.warps,
            "maxnreg": 128,  # Left to itself, ptxas spills to reach a round number of registers.
            "enable_fp_fusion": False,  # Without fusion, the loss of a mesh against itself is exactly zero.
        }

    def sum_costs(self, loss: Tensor, residuals: Any, aims: Any, **options: Any) -> None:
        """`residuals` are the kernel's out, offset and shares; `aims` its targets, their stride and slopes."""
        parts = loss.new_empty((self.items, self.row_blocks))
        launch(_product, self.blocks, *self.arguments, *residuals, parts, *aims, **options, **self.constants)
        torch.sum(parts, 1, out=loss.view(-1))


def sparse_product(
    x: Tensor,
    starts: Tensor,
    columns: Tensor,
    weights: Tensor | None,
    scale: Tensor | None,
    gains: Tensor | None,
    form: int,
    out: Tensor,
) -> None:
    plan = _Plan(x, starts, columns, weights, scale, gains)
    programs = plan.blocks * plan.channel_blocks
    launch(_product, programs, *plan.arguments, out, *[None] * 6, FORM=form, **plan.constants)


def laplacian_loss(
    x: Tensor,
    offset: Tensor | None,
    starts: Tensor,
    columns: Tensor,
    weights: Tensor | None,
    scale: Tensor | None,
    shares: Tensor | None,
    squared: bool,
    loss: Tensor,
    directions: Tensor,
) -> None:
    plan = _Plan(x, starts, columns, weights, scale, None)
    plan.sum_costs(
        loss, (directions, offset, shares), (None, None, None), FORM=LAPLACIAN.value, SQUARED=squared
    )


def difference_loss(
    x: Tensor,
    starts: Tensor,
    columns: Tensor,
    signs: Tensor,
    shares: Tensor | None,
    zero_costs: Tensor | None,
    targets: Tensor | None,
    target: float,
    constant: float,
    loss: Tensor,
    directions: Tensor,
    slopes: Tensor,
) -> None:
    plan, by_targets = _Plan(x, starts, columns, signs, None, None), None if targets is None else slopes
    if targets is None and target:
        targets = x.new_full((len(starts) - 1,), target)  # Triton would round a number to float32.
    aims = *_rows_and_stride(targets, plan.items), by_targets
    plan.sum_costs(loss, (directions, None, shares), aims, FORM=PLAIN.value, SQUARED=True)
    if zero_costs is not None:
        loss += (~x.any(-1) * zero_costs).sum(-1)
    if constant:
        loss += constant


def laplacian_weight_gradient(
    x: Tensor,
    upstream: Tensor,
    starts: Tensor,
    columns: Tensor,
    weights: Tensor | None,
    scale: Tensor | None,
    gains: Tensor | None,
    grad_weights: Tensor | None,
    grad_scale: Tensor | None,
) -> None:
    plan = _Plan(x, starts, columns, weights, scale, gains)
    sizes = {name: plan.constants[name] for name in ("CHANNELS", "ROWS", "WIDTH", "REAL")}
    launch(
        _weight_gradient,
        plan.items * plan.row_blocks,
        *plan.arguments,
        upstream,
        grad_weights,
        grad_scale,
        **sizes,
    )
