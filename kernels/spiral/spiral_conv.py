"""Spiral convolution as an implicit matrix product, and its depthwise form.

A program's rows are ITEMS batch items by ROWS // ITEMS vertices. Along the depth of the product, a step takes
GROUP slots of the spiral by DEPTH // GROUP channels, so that few channels still fill a tensor core's tile.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.kernels.launch import block_range, ceil_div, launch, one_minus_exp

from .tiles import Pass, Tiles, choose_tiles

RELU, ELU, LEAKY_RELU = map(tl.constexpr, (1, 2, 3))  # Indices into ACTIVATIONS of geomops/common/spiral.py.
LEAK = tl.constexpr(0.01)
_SUMMED_COLUMNS, _SUMMED_SPLITS = 32, 64


@triton.jit
def _locate(
    tile: tl.tensor, items: tl.tensor, vertices: tl.tensor, ITEMS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The item and vertex of each row of a tile, and whether they exist."""
    VERTICES: tl.constexpr = ROWS // ITEMS
    per_item = tl.cdiv(vertices, VERTICES)
    item = (tile // per_item).to(tl.int64) * ITEMS + tl.arange(0, ROWS) % ITEMS
    vertex = tile % per_item * VERTICES + tl.arange(0, ROWS) // ITEMS
    return item, vertex, (item < items) & (vertex < vertices)


@triton.jit
def _depth_of_step(
    step: tl.tensor, CHANNELS: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """A step's first slot and first channel, and then the slot and channel at each place of its depth."""
    SPAN: tl.constexpr = DEPTH // GROUP
    BLOCKS: tl.constexpr = (CHANNELS + SPAN - 1) // SPAN
    slot, channel, place = step // BLOCKS * GROUP, step % BLOCKS * SPAN, tl.arange(0, DEPTH)
    return slot, channel, slot + place // SPAN, channel + place % SPAN


@triton.jit
def _per_slot(rows: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Adds an axis for the slots, unless there is one slot: Triton pipelines only the loads of 2D blocks."""
    if GROUP == 1:
        shaped = rows
    else:
        shaped = rows[:, None]
    return shaped


@triton.jit
def _slots_from(slot: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    if GROUP == 1:
        slots = slot + tl.arange(0, 1)
    else:
        slots = slot + tl.arange(0, GROUP)[None, :]
    return slots


@triton.jit
def _gather(
    x: tl.tensor,
    item: tl.tensor,
    index: tl.tensor,
    sources: tl.tensor,
    first_channel: tl.tensor,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """The (ROWS, DEPTH) features of vertices `index`; zeros for an index out of range."""
    channel = first_channel + tl.arange(0, DEPTH // GROUP)
    row = tl.expand_dims(_per_slot(item, GROUP) * sources + index, -1)
    mask = tl.expand_dims((index >= 0) & (index < sources), -1)
    if CHANNELS % (DEPTH // GROUP) != 0:
        mask = mask & (channel < CHANNELS)
    features = tl.load(x + row * CHANNELS + channel, mask=mask, other=0)
    if GROUP > 1:
        features = tl.reshape(features, (item.shape[0], DEPTH))
    return features


@triton.jit
def _spiral_entries(
    spirals: tl.tensor,
    vertex: tl.tensor,
    live: tl.tensor,
    slot: tl.tensor,
    SLOTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    slots = _slots_from(slot, GROUP)
    mask = _per_slot(live, GROUP) & (slots < SLOTS)
    return tl.load(spirals + _per_slot(vertex, GROUP) * SLOTS + slots, mask=mask, other=-1)


@triton.jit(do_not_specialize=["entries", "items", "vertices", "sources"])
def _convolve(
    x: tl.tensor,
    lists: tl.tensor,
    starts: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    entries: tl.tensor,
    items: tl.tensor,
    vertices: tl.tensor,
    sources: tl.tensor,
    ACTIVATION: tl.constexpr,
    SLOTS: tl.constexpr,
    GATHERED: tl.constexpr,
    RESULT: tl.constexpr,
    ITEMS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
) -> None:
    """The forward, where `lists` are the spirals; or, given `starts`, the input gradient over their inverse."""
    COLUMN_BLOCKS: tl.constexpr = (RESULT + WIDTH - 1) // WIDTH
    item, vertex, live = _locate(tl.program_id(0) // COLUMN_BLOCKS, items, vertices, ITEMS, ROWS)
    first_column = tl.program_id(0) % COLUMN_BLOCKS * WIDTH
    column = first_column + tl.arange(0, WIDTH)
    total = tl.zeros((ROWS, WIDTH), REAL)
    for step in range(STEPS):
        if DEPTHWISE:
            slot, channel = step, first_column
        else:
            slot, channel, slots, channels = _depth_of_step(step, GATHERED, DEPTH, GROUP)
        if starts is None:
            index = _spiral_entries(lists, vertex, live, slot, SLOTS, GROUP)
            gathered = _gather(x, item, index, sources, channel, GATHERED, DEPTH, GROUP)
        else:
            own_slots = _slots_from(slot, GROUP)
            bounds = starts + own_slots * vertices + _per_slot(vertex, GROUP)
            listed = _per_slot(live, GROUP) & (own_slots < SLOTS)
            first, end = tl.load(bounds, mask=listed, other=0), tl.load(bounds + 1, mask=listed, other=0)
            count = tl.where((first >= 0) & (first <= end) & (end <= entries), end - first, 0)
            reader = tl.load(lists + first, mask=count > 0, other=-1)
            summed = _gather(x, item, reader, sources, channel, GATHERED, DEPTH, GROUP).to(REAL)
            for i in range(1, tl.max(count)):
                reader = tl.load(lists + first + i, mask=i < count, other=-1)
                summed += _gather(x, item, reader, sources, channel, GATHERED, DEPTH, GROUP).to(REAL)
            gathered = summed.to(x.dtype.element_ty)
        if DEPTHWISE:
            factor = tl.load(weight + column * SLOTS + slot, mask=column < RESULT, other=0)
            total += gathered.to(REAL) * factor.to(REAL)[None, :]
        else:
            if starts is None:
                place = (
                    column.to(tl.int64)[None, :] * (SLOTS * GATHERED) + (slots * GATHERED + channels)[:, None]
                )
            else:
                place = (channels.to(tl.int64) * SLOTS + slots)[:, None] * RESULT + column[None, :]
            mask = ((slots < SLOTS) & (channels < GATHERED))[:, None] & (column < RESULT)[None, :]
            block = tl.load(weight + place, mask=mask, other=0)
            total = tl.dot(gathered, block, total, input_precision=PRECISION, out_dtype=REAL)
    if bias is not None:
        total += tl.load(bias + column, mask=column < RESULT, other=0).to(REAL)[None, :]
    if ACTIVATION == RELU:
        total = tl.where(total < 0, 0, total)
    elif ACTIVATION == ELU:
        total = tl.where(total < 0, -one_minus_exp(-total), total)
    elif ACTIVATION == LEAKY_RELU:
        total = tl.where(total < 0, total * tl.full((), LEAK, REAL), total)
    if starts is None:
        # A GPU cannot raise without a wait, so a spiral with an index out of range gives NaN.
        broken = tl.zeros((ROWS,), tl.int32)
        for first_slot in range(0, SLOTS, 4):
            spiral = _spiral_entries(lists, vertex, live, first_slot, SLOTS, 4)
            broken += tl.sum(((spiral < -1) | (spiral >= sources)).to(tl.int32), axis=1)
        total = tl.where(broken[:, None] > 0, float("nan"), total)
    place = (item * vertices + vertex)[:, None] * RESULT + column[None, :]
    tl.store(out + place, total, mask=live[:, None] & (column < RESULT)[None, :])


@triton.jit
def _load_gradient(
    upstream: tl.tensor,
    out: tl.tensor,
    place: tl.tensor,
    mask: tl.tensor,
    ACTIVATION: tl.constexpr,
    REAL: tl.constexpr,
) -> tl.tensor:
    """The gradient before the activation."""
    gradient = tl.load(upstream + place, mask=mask, other=0)
    if ACTIVATION != 0:
        value = tl.load(out + place, mask=mask, other=0).to(REAL)
        if ACTIVATION == RELU:
            below = tl.zeros_like(value)
        elif ACTIVATION == ELU:
            below = gradient.to(REAL) * (value + 1)
        else:
            below = gradient.to(REAL) * tl.full((), LEAK, REAL)
        gradient = tl.where(value <= 0, below.to(gradient.dtype), gradient)
    return gradient


@triton.jit(do_not_specialize=["splits", "items", "vertices", "sources"])
def _parameter_gradients(
    x: tl.tensor,
    spirals: tl.tensor,
    upstream: tl.tensor,
    out: tl.tensor,
    unactivated: tl.tensor,
    parts: tl.tensor,
    splits: tl.tensor,
    items: tl.tensor,
    vertices: tl.tensor,
    sources: tl.tensor,
    ACTIVATION: tl.constexpr,
    SLOTS: tl.constexpr,
    GATHERED: tl.constexpr,
    RESULT: tl.constexpr,
    ITEMS: tl.constexpr,
    ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    REAL: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTHWISE: tl.constexpr,
) -> None:
    """A split-K product: each program sums one block of the weight's gradient over one split of the rows.

    The partial sum goes to that split's row of `parts`. The programs of one extra step append the bias's
    partial gradient to that row, and store the gradient before the activation in `unactivated`.
    """
    COLUMN_BLOCKS: tl.constexpr = (RESULT + WIDTH - 1) // WIDTH
    FAN_IN: tl.constexpr = SLOTS if DEPTHWISE else SLOTS * GATHERED
    program = tl.program_id(0)
    first_column = program % COLUMN_BLOCKS * WIDTH
    column = first_column + tl.arange(0, WIDTH)
    step, split = program // COLUMN_BLOCKS % (STEPS + 1), program // (COLUMN_BLOCKS * (STEPS + 1))
    parts += split.to(tl.int64) * (RESULT * (FAN_IN + 1))
    tiles = tl.cdiv(items, ITEMS) * tl.cdiv(vertices, ROWS // ITEMS)
    if step == STEPS:
        sums = tl.zeros((ROWS, WIDTH), REAL)
        for tile in range(split, tiles, splits):
            item, vertex, live = _locate(tile, items, vertices, ITEMS, ROWS)
            place, mask = (
                (item * vertices + vertex)[:, None] * RESULT + column,
                live[:, None] & (column < RESULT),
            )
            gradient = _load_gradient(upstream, out, place, mask, ACTIVATION, REAL)
            sums += gradient.to(REAL)
            if unactivated is not None:
                tl.store(unactivated + place, gradient, mask=mask)
        tl.store(parts + RESULT * FAN_IN + column, tl.sum(sums, axis=0), mask=column < RESULT)
    else:
        if DEPTHWISE:
            slot, channel = step, first_column
        else:
            slot, channel, slots, channels = _depth_of_step(step, GATHERED, DEPTH, GROUP)
        total = tl.zeros((ROWS if DEPTHWISE else DEPTH, WIDTH), REAL)
        for tile in range(split, tiles, splits):
            item, vertex, live = _locate(tile, items, vertices, ITEMS, ROWS)
            index = _spiral_entries(spirals, vertex, live, slot, SLOTS, GROUP)
            gathered = _gather(x, item, index, sources, channel, GATHERED, DEPTH, GROUP)
            place, mask = (
                (item * vertices + vertex)[:, None] * RESULT + column,
                live[:, None] & (column < RESULT),
            )
            gradient = _load_gradient(upstream, out, place, mask, ACTIVATION, REAL)
            if DEPTHWISE:
                total += gathered.to(REAL) * gradient.to(REAL)
            else:
                total = tl.dot(tl.trans(gathered), gradient, total, input_precision=PRECISION, out_dtype=REAL)
        target = parts + column.to(tl.int64)[None, :] * FAN_IN
        if DEPTHWISE:
            tl.store(target + slot, tl.sum(total, axis=0, keep_dims=True), mask=(column < RESULT)[None, :])
        else:
            inside = ((slots < SLOTS) & (channels < GATHERED))[:, None] & (column < RESULT)[None, :]
            tl.store(target + (slots * GATHERED + channels)[:, None], total, mask=inside)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(
    parts: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    splits: tl.tensor,
    weights: tl.tensor,
    length: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the rows of `parts` in a fixed order. Each holds `weights` numbers, and then the bias's."""
    column = block_range(tl.program_id(0), COLUMNS)
    sums = tl.zeros((SPLITS, COLUMNS), parts.dtype.element_ty)
    for block in range(tl.cdiv(splits, SPLITS)):
        split = (block * SPLITS + tl.arange(0, SPLITS)).to(tl.int64)[:, None]
        sums += tl.load(parts + split * length + column, mask=(split < splits) & (column < length), other=0)
    total = tl.sum(sums, axis=0)
    if grad_weight is not None:
        tl.store(grad_weight + column, total, mask=column < weights)
    if grad_bias is not None:
        tl.store(grad_bias + (column - weights), total, mask=(column >= weights) & (column < length))


def _launch_convolve(
    x: Tensor,
    lists: Tensor,
    starts: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    activation: int,
    tiles: Tiles,
) -> None:
    items, vertices = math.prod(out.shape[:-2]), out.shape[-2]
    sizes = lists.numel(), items, vertices, x.shape[-2]
    programs = tiles.row_blocks(items, vertices) * tiles.column_blocks
    launch(_convolve, programs, x, lists, starts, weight, bias, out, *sizes, activation, **tiles.constants)


def spiral_conv(
    x: Tensor,
    spirals: Tensor,
    starts: Tensor,  # Only the CPU's forward reads this and the next two.
    readers: Tensor,
    owners: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: int,
    depthwise: bool,
    out: Tensor,
) -> None:
    tiles = choose_tiles(Pass.FORWARD, x, spirals.shape[1], out.shape[-1], depthwise)
    _launch_convolve(x, spirals, None, weight, bias, out, activation, tiles)


def _undo_activation(upstream: Tensor, out: Tensor | None, activation: int) -> Tensor:
    if activation == ELU.value:
        return torch.ops.aten.elu_backward(upstream, 1, 1, 1, True, out)
    if activation == RELU.value:
        return torch.ops.aten.threshold_backward(upstream, out, 0)
    return torch.ops.aten.leaky_relu_backward(upstream, out, LEAK.value, True) if activation else upstream


def spiral_conv_backward(
    x: Tensor,
    spirals: Tensor,
    starts: Tensor,
    readers: Tensor,
    owners: Tensor,
    weight: Tensor,
    activation: int,
    depthwise: bool,
    out: Tensor | None,
    upstream: Tensor,
    grad_x: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
) -> None:
    (vertices, slots), channels = spirals.shape, upstream.shape[-1]
    if grad_weight is None and grad_bias is None:
        gradient = _undo_activation(upstream, out, activation)
    else:
        unactivated = torch.empty_like(upstream) if activation and grad_x is not None else None
        gradient = upstream if unactivated is None else unactivated
        items, tiles = math.prod(x.shape[:-2]), choose_tiles(Pass.WEIGHT, x, slots, channels, depthwise)
        splits, weights = tiles.splits(items, vertices), weight.numel()
        length = weights + channels
        parts = x.new_empty((splits, length), dtype=accumulation_dtype(x.dtype))
        tensors = x, spirals, upstream, out, unactivated, parts
        sizes = splits, items, vertices, x.shape[-2]
        launch(
            _parameter_gradients,
            splits * tiles.programs_per_split,
            *tensors,
            *sizes,
            activation,
            **tiles.constants,
        )
        summed = parts, grad_weight, grad_bias, splits, weights, length
        launch(_sum_splits, ceil_div(length, _SUMMED_COLUMNS), *summed, _SUMMED_SPLITS, _SUMMED_COLUMNS)
    if grad_x is not None:
        tiles = choose_tiles(Pass.INPUT, gradient, slots, x.shape[-1], depthwise)
        _launch_convolve(gradient, readers, starts, weight, None, grad_x, 0, tiles)
