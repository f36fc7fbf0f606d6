"""The weights of a map's entries, and the kernels that reduce them to one record per map."""

import math

import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import one_minus_exp

from .common import (
    INFINITY,
    Block,
    Blocks,
    below_top,
    field,
    load_logits,
    locate,
    over_blocks,
    position_of,
    sharpness,
)
from .records import FIRST, MEAN, RECORD, TOP, TOTAL, Record, merge, store_record

_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def weigh(
    block: Block,
    h: tl.tensor,
    beta: tl.tensor,
    size: tl.tensor,
    top: tl.tensor,
    gap: tl.tensor,
    first: tl.tensor,
    FROM_LOGITS: tl.constexpr,
    DEBIAS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """The weights, their slopes (as in csrc/heatmap/weighting.h), and which maps have no gradient."""
    shifted = below_top(h, top)
    empty = top == (-INFINITY if FROM_LOGITS else 0)
    frozen = empty | (tl.abs(top) == INFINITY)
    if FROM_LOGITS:
        # With its factor folded into beta, tl.exp2 is half the work of tl.exp.
        slope = tl.exp2(shifted * (size * tl.full((), _LOG2_E, size.dtype))[:, None])
        weight = slope
    else:
        slope = tl.where(h > -INFINITY, 1.0, 0.0).to(h.dtype)
        weight = tl.maximum(h, 0) / top[:, None]
    if DEBIAS:
        cuts = (beta != 0)[:, None]
        frozen = frozen | ((beta != 0) & ~(gap > 0))
        excess = shifted + gap[:, None]
        excess = tl.where(excess > 0, excess, 0)
        slope = tl.where(cuts & (excess == 0), 0, slope)
        if FROM_LOGITS:
            weight = tl.where(cuts, slope * one_minus_exp(size[:, None] * excess), weight)
        else:
            weight = excess / top[:, None]
    if DEBIAS or not FROM_LOGITS:
        weight = tl.where(frozen[:, None], (shifted == 0).to(h.dtype), weight)
    if WINDOW > 0:
        inside = tl.full(h.shape, 1, tl.int1)
        peak = first.to(block.entry.dtype)[:, None]
        for i in tl.static_range(len(block.position)):
            inside &= tl.abs(block.position[i] - position_of(block, peak)[i]) <= WINDOW // 2
        weight = tl.where(inside | empty[:, None], weight, 0)
        slope = tl.where(inside, slope, 0)
    return weight, tl.where(frozen[:, None], 0, slope), frozen


@triton.jit
def _top_and_first(block: Block, h: tl.tensor) -> tl.tuple:
    top = tl.max(tl.where(h == h, h, -INFINITY), axis=1)
    return top, tl.min(tl.where(h == top[:, None], block.entry, block.entries), axis=1)


@over_blocks
def _summarise(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    records: tl.tensor,
    RUN: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REAL: tl.constexpr,
    AXES: tl.constexpr,
    FROM_LOGITS: tl.constexpr,
) -> None:
    """The maximum, its place, and the count (NaN for bad input) and mean of the finite entries."""
    block = locate(maps, runs, height, depth, AXES, RUN, INDEX, ROWS, BLOCK)
    row, live = block.row, block.live
    signed, _ = sharpness(betas, beta, row, live, REAL)
    h = load_logits(block, logits, strides, signed)
    top, first = _top_and_first(block, h)
    finite = tl.abs(h) < INFINITY
    bad = h != h
    if not FROM_LOGITS:
        bad |= block.mask & (h < 0)
    count = tl.sum(tl.where(bad, float("nan"), finite.to(REAL)), axis=1)
    shift = tl.where(tl.abs(top) < INFINITY, top, 0)
    below = tl.sum(tl.where(finite, h - shift[:, None], 0), axis=1).to(tl.float64)
    mean = shift.to(tl.float64) + below / tl.maximum(count, 1).to(tl.float64)
    store_record(records + block.slot * RECORD, Record(top, count, (first,), (mean,), (), ()), live)


def summarise_maps(blocks: Blocks, from_logits: bool) -> Tensor:
    records = blocks.new(RECORD.value)
    blocks.launch(_summarise, records, FROM_LOGITS=from_logits)
    return merge(blocks, records, MEANS=1, SUMMARY=True)


@triton.jit
def read_summary(summaries: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The maximum, its first index, its height above the debias cut, and the count of the finite entries."""
    summary = summaries + row * RECORD
    top = field(summary, TOP, live)
    return (
        top,
        field(summary, FIRST, live),
        (top - field(summary, MEAN, live)) / 2,
        field(summary, TOTAL, live),
    )


@triton.jit
def moments_of_block(
    block: Block,
    h: tl.tensor,
    beta: tl.tensor,
    size: tl.tensor,
    summaries: tl.tensor,
    MEANS: tl.constexpr,
    SECOND: tl.constexpr,
    FROM_LOGITS: tl.constexpr,
    DEBIAS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> Record:
    if summaries is not None:
        top, first, gap, _ = read_summary(summaries, block.row, block.live)
        top, gap = top.to(h.dtype), gap.to(h.dtype)
    elif SECOND:
        top, first = _top_and_first(block, h)
        gap = top
    else:
        top = tl.max(h, axis=1)  # A NaN spoils the total, whether or not it becomes the top.
        gap, first = top, top
    weight, slope, _frozen = weigh(block, h, beta, size, top, gap, first, FROM_LOGITS, DEBIAS, WINDOW)
    weight = tl.where(block.mask, weight, 0)
    total = tl.sum(weight, axis=1)
    inverse = 1 / tl.where(total == 0, 1, total)
    means, aways, spreads, above = (), (), (), ()
    if DEBIAS:
        above = (tl.sum((slope > 0).to(tl.int32), axis=1).to(tl.float64),)
    for i in tl.static_range(MEANS):
        # Positions count from the block's first entry, which keeps them small on a large map.
        position, origin = block.position[i], position_of(block, block.start)[i]
        along = (position - origin).to(h.dtype)
        mean = tl.sum(weight * along, axis=1) * inverse
        means += (mean.to(tl.float64) + origin,)
        if DEBIAS:
            above += (tl.sum(tl.where(slope > 0, position.to(tl.int64), 0), axis=1).to(tl.float64),)
        if SECOND:
            aways += (along - mean[:, None],)
            for j in tl.static_range(i + 1):
                spreads += (tl.sum(weight * aways[i] * aways[j], axis=1).to(tl.float64),)
    return Record(top.to(tl.float64), total.to(tl.float64), (first,) if SECOND else (), means, spreads, above)


@over_blocks
def _moments(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    summaries: tl.tensor,
    records: tl.tensor,
    RUN: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REAL: tl.constexpr,
    AXES: tl.constexpr,
    MEANS: tl.constexpr,
    SECOND: tl.constexpr,
    FROM_LOGITS: tl.constexpr,
    DEBIAS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    block = locate(maps, runs, height, depth, AXES, RUN, INDEX, ROWS, BLOCK)
    signed, size = sharpness(betas, beta, block.row, block.live, REAL)
    h = load_logits(block, logits, strides, signed)
    record = moments_of_block(block, h, signed, size, summaries, MEANS, SECOND, FROM_LOGITS, DEBIAS, WINDOW)
    store_record(records + block.slot * RECORD, record, block.live)


def moments_of_maps(
    blocks: Blocks,
    summaries: Tensor | None = None,
    *,
    leave: int = 1,
    means: int = 0,
    second: bool = False,
    from_logits: bool = True,
    debias: bool = False,
    window: int = 0,
) -> Tensor:
    """Reduces the maps to at most `leave` records per map."""
    records, fields = blocks.new(RECORD.value), {"MEANS": means, "SECOND": second, "DEBIAS": debias}
    blocks.launch(_moments, summaries, records, FROM_LOGITS=from_logits, WINDOW=window, **fields)
    return merge(blocks, records, leave, **fields)
