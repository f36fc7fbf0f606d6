"""The sparse product, its losses, and the Laplacian's weight gradient. csrc/sparse/cpu.cpp defines the forms.

A program holds ITEMS batch items by ROWS rows by WIDTH channels, so the items share each load of an index.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import block_range, ceil_div, exact_sqrt, launch, power_of_two, real_type

PLAIN, LAPLACIAN, TRANSPOSED = map(tl.constexpr, range(3))


@triton.jit
def _locate(rows: tl.tensor, channel_blocks: tl.tensor, ITEMS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    block = tl.program_id(0) // channel_blocks
    row_blocks = tl.cdiv(rows, ROWS)
    item, row = block_range(block // row_blocks, ITEMS), block_range(block % row_blocks, ROWS)
    return item[:, None, None], row[None, :, None], block % row_blocks


@triton.jit
def _row_range(starts: tl.tensor, row: tl.tensor, rows: tl.tensor, entries: tl.tensor) -> tl.tuple:
    """Each row's first entry and length, and whether they are out of range."""
    first = tl.load(starts + row, mask=row < rows, other=0)
    end = tl.load(starts + row + 1, mask=row < rows, other=0)
    broken = (first < 0) | (end < first) | (end > entries)
    return first, tl.where(broken, 0, end - first), broken


@triton.jit
def _per_item(
    values: tl.tensor, stride: tl.tensor, item: tl.tensor, items: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Weights or scales; a stride of None means that all items share them."""
    if stride is None:
        loaded = tl.load(values + index, mask=mask, other=0)
    else:
        loaded = tl.load(values + item * stride + index, mask=mask & (item < items), other=0)
    return loaded


@triton.jit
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
    REAL: tl.constexpr,
    FORM: tl.constexpr,
    SQUARED: tl.constexpr = False,
) -> None:
    CHANNEL_BLOCKS: tl.constexpr = (CHANNELS + WIDTH - 1) // WIDTH
    item, row, row_block = _locate(rows, CHANNEL_BLOCKS, ITEMS, ROWS)
    channel = block_range(tl.program_id(0) % CHANNEL_BLOCKS, WIDTH)[None, None, :]
    live = (item < items) & (channel < CHANNELS)
    x += item * sources * CHANNELS + channel
    first, length, broken = _row_range(starts, row, rows, entries)
    if FORM != PLAIN:
        own = tl.load(x + row * CHANNELS, mask=live & (row < rows), other=0).to(REAL)
        if FORM == TRANSPOSED and scale is not None:
            own *= _per_item(scale, scale_stride, item, items, row, row < rows)
    total = tl.zeros((ITEMS, ROWS, WIDTH), REAL)
    for step in range(tl.max(length)):
        column = tl.load(columns + first + step, mask=step < length, other=0)
        inside = (column >= 0) & (column < sources)
        broken |= (step < length) & ~inside
        active = (step < length) & inside
        term = tl.load(x + column.to(tl.int64) * CHANNELS, mask=live & active, other=0).to(REAL)
        if FORM == TRANSPOSED and scale is not None:
            term *= _per_item(scale, scale_stride, item, items, column, active)
        if FORM != PLAIN:
            term = tl.where(active, own - term, 0)
        if weights is not None:
            term *= _per_item(weights, weight_stride, item, items, first + step, active)
        total += term
    if FORM == LAPLACIAN and scale is not None:
        total *= _per_item(scale, scale_stride, item, items, row, row < rows)
    if gains is not None:
        total *= tl.load(gains + item, mask=item < items, other=0)
    total = tl.where(broken, float("nan"), total)

    place, live = (item * rows + row) * CHANNELS + channel, live & (row < rows)
    if loss_parts is not None:
        if offset is not None:
            total -= tl.load(offset + place, mask=live, other=0)
        total = tl.where(live, total, 0)
        if shares is None:
            share = 1 / (tl.zeros(row.shape, REAL) + rows)
        else:
            share = tl.load(shares + row, mask=row < rows, other=0)
        size = tl.sum(total * total, axis=2, keep_dims=True)
        if targets is not None:
            norm = exact_sqrt(size)
            error = norm - _per_item(targets, target_stride, item, items, row, row < rows)
            size = error * error
            total = tl.where(norm == 0, 0, total * (2 * share * error / norm))
            if slopes is not None:
                tl.store(slopes + item * rows + row, -2 * share * error, mask=(item < items) & (row < rows))
        elif SQUARED:
            total *= 2 * share
        else:
            size = exact_sqrt(size)
            total = tl.where(size == 0, 0, total * (share / size))
        part = tl.sum(size * share, axis=1, keep_dims=True)
        tl.store(loss_parts + item * tl.cdiv(rows, ROWS) + row_block, part, mask=item < items)
    tl.store(out + place, total, mask=live)


@triton.jit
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
    ITEMS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
) -> None:
    item, row, _ = _locate(rows, 1, ITEMS, ROWS)
    first, length, _ = _row_range(starts, row, rows, entries)
    gain = tl.full((ITEMS, ROWS, 1), 1, REAL)
    if gains is not None:
        gain *= tl.load(gains + item, mask=item < items, other=0)
    factor = gain
    if scale is not None:
        factor *= _per_item(scale, scale_stride, item, items, row, row < rows)
    by_scale = tl.zeros((ITEMS, ROWS, 1), REAL)
    for step in range(tl.max(length)):
        column = tl.load(columns + first + step, mask=step < length, other=0)
        active = (step < length) & (column >= 0) & (column < sources)
        product = tl.zeros((ITEMS, ROWS, 1), REAL)
        for start in range(0, CHANNELS, WIDTH):
            channel = start + tl.arange(0, WIDTH)[None, None, :]
            mask = active & (item < items) & (channel < CHANNELS)
            place = (item * rows + row) * CHANNELS + channel
            other = tl.load(x + (item * rows + column) * CHANNELS + channel, mask=mask, other=0).to(REAL)
            difference = tl.load(x + place, mask=mask, other=0).to(REAL) - other
            product += tl.sum(
                tl.load(upstream + place, mask=mask, other=0).to(REAL) * difference, 2, keep_dims=True
            )
        if grad_weights is not None:
            tl.store(
                grad_weights + item * entries + first + step, product * factor, mask=active & (item < items)
            )
        if weights is not None:
            product *= _per_item(weights, weight_stride, item, items, first + step, active)
        by_scale += product
    if grad_scale is not None:
        tl.store(grad_scale + item * rows + row, by_scale * gain, mask=(item < items) & (row < rows))


def _rows_and_stride(values: Tensor | None, items: int) -> tuple[Tensor | None, int | None]:
    if values is None or values.dim() == 1:
        return values, None
    rows = values.reshape(items, values.shape[-1])
    return rows, rows.stride(0) or None


class _Plan:
    def __init__(
        self, x: Tensor, starts: Tensor, columns: Tensor, weights: Any, scale: Any, gains: Any
    ) -> None:
        self.items, rows, channels = math.prod(x.shape[:-2]), len(starts) - 1, x.shape[-1]
        width = power_of_two(channels, 1, 64)
        group = power_of_two(self.items, 1, 4 if width <= 8 else 1)
        height = min(1024 // (width * group), 256)
        self.row_blocks, self.channel_blocks = ceil_div(rows, height), ceil_div(channels, width)
        self.blocks = ceil_div(self.items, group) * self.row_blocks
        factors = *_rows_and_stride(weights, self.items), *_rows_and_stride(scale, self.items), gains
        self.arguments = x, starts, columns, *factors, self.items, rows, len(columns), x.shape[-2]
        self.constants = {
            "CHANNELS": channels,
            "ITEMS": group,
            "ROWS": height,
            "WIDTH": width,
            "REAL": real_type(x),
        }
        # Without fusion, the loss of a mesh against itself is exactly zero.
        self.constants |= {"enable_fp_fusion": False, "num_warps": 8}
        self.constants["maxnreg"] = 128  # Left to itself, ptxas spills to reach a round number of registers.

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
    launch(
        _weight_gradient, plan.blocks, *plan.arguments, upstream, grad_weights, grad_scale, **plan.constants
    )
