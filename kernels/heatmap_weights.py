"""The weights of a map's entries, and the kernels that reduce them to one record per map."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .heatmap_common import (
    ABOVE,
    FIRST,
    INFINITY,
    MEAN,
    RECORD,
    SPREAD,
    TOP,
    TOTAL,
    Blocks,
    below_top,
    coordinate,
    field,
    load_logits,
    locate,
    offsets,
    sharpness,
)
from .launch import one_minus_exp


@triton.jit
def weigh(
    h: tl.tensor,
    entry: tl.tensor,
    beta: tl.tensor,
    size: tl.tensor,
    top: tl.tensor,
    gap: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    FROM_LOGITS: tl.constexpr,
    DEBIAS: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """The weights, their slopes (as in csrc/heatmap/cpu.cpp), and which maps have no gradient."""
    shifted = below_top(h, top)
    empty = top == (-INFINITY if FROM_LOGITS else 0)
    frozen = empty | (tl.abs(top) == INFINITY)
    if FROM_LOGITS:
        slope = tl.exp(shifted * size[:, None])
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
        peak = first.to(entry.dtype)[:, None]
        for i in tl.static_range(3):
            inside &= (
                tl.abs(coordinate(entry, i, WIDTH, HEIGHT) - coordinate(peak, i, WIDTH, HEIGHT))
                <= WINDOW // 2
            )
        weight = tl.where(inside | empty[:, None], weight, 0)
        slope = tl.where(inside, slope, 0)
    return weight, tl.where(frozen[:, None], 0, slope), frozen


@triton.jit
def _top_and_first(h: tl.tensor, entry: tl.tensor, ENTRIES: tl.constexpr) -> tl.tuple:
    top = tl.max(tl.where(h == h, h, -INFINITY), axis=1)
    return top, tl.min(tl.where(h == top[:, None], entry, ENTRIES), axis=1)


@triton.jit
def _survey(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    records: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REAL: tl.constexpr,
    FROM_LOGITS: tl.constexpr,
) -> None:
    """The maximum, its place, and the count (NaN for bad input) and mean of the finite entries."""
    row, entry, mask, slot = locate(maps, ENTRIES, ROWS, BLOCK)
    live = row < maps
    signed, _ = sharpness(betas, beta, row, live, REAL)
    h = load_logits(logits + offsets(strides, row, entry, WIDTH, HEIGHT, ENTRIES), mask, signed)
    top, first = _top_and_first(h, entry, ENTRIES)
    finite = tl.abs(h) < INFINITY
    bad = h != h
    if not FROM_LOGITS:
        bad |= mask & (h < 0)
    count = tl.sum(tl.where(bad, float("nan"), finite.to(REAL)), axis=1)
    shift = tl.where(tl.abs(top) < INFINITY, top, 0)
    below = tl.sum(tl.where(finite, h - shift[:, None], 0), axis=1).to(tl.float64)
    record = records + slot * RECORD
    tl.store(record + TOP, top, mask=live)
    tl.store(record + TOTAL, count, mask=live)
    tl.store(record + MEAN, shift.to(tl.float64) + below / tl.maximum(count, 1).to(tl.float64), mask=live)
    tl.store(record + FIRST, first, mask=live)


@triton.jit
def _moments(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    surveys: tl.tensor,
    records: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REAL: tl.constexpr,
    AXES: tl.constexpr,
    SECOND: tl.constexpr = False,
    FROM_LOGITS: tl.constexpr = True,
    DEBIAS: tl.constexpr = False,
    WINDOW: tl.constexpr = 0,
) -> None:
    row, entry, mask, slot = locate(maps, ENTRIES, ROWS, BLOCK)
    live = row < maps
    signed, size = sharpness(betas, beta, row, live, REAL)
    h = load_logits(logits + offsets(strides, row, entry, WIDTH, HEIGHT, ENTRIES), mask, signed)
    if surveys is None:
        top, first = _top_and_first(h, entry, ENTRIES)
        gap = top
    else:
        survey = surveys + row * RECORD
        top, first = field(survey, TOP, live).to(REAL), field(survey, FIRST, live)
        gap = ((field(survey, TOP, live) - field(survey, MEAN, live)) / 2).to(REAL)
    weight, slope, _ = weigh(
        h, entry, signed, size, top, gap, first, WIDTH, HEIGHT, FROM_LOGITS, DEBIAS, WINDOW
    )
    weight = tl.where(mask, weight, 0)
    total = tl.sum(weight, axis=1)
    inverse = 1 / tl.where(total == 0, 1, total)
    record = records + slot * RECORD
    tl.store(record + TOP, top, mask=live)
    tl.store(record + TOTAL, total, mask=live)
    if SECOND:
        tl.store(record + FIRST, first, mask=live)
    if DEBIAS:
        tl.store(record + ABOVE, tl.sum((slope > 0).to(REAL), axis=1), mask=live)
    start = tl.min(entry)
    for i in tl.static_range(AXES):
        # Positions count from the block's first entry, which keeps them small on a large map.
        origin = coordinate(start, i, WIDTH, HEIGHT)
        along_i = (coordinate(entry, i, WIDTH, HEIGHT) - origin).to(REAL)
        mean_i = tl.sum(weight * along_i, axis=1) * inverse
        tl.store(record + MEAN + i, mean_i.to(tl.float64) + origin, mask=live)
        if DEBIAS:
            above = tl.where(slope > 0, coordinate(entry, i, WIDTH, HEIGHT).to(tl.int64), 0)
            tl.store(record + ABOVE + 1 + i, tl.sum(above, axis=1), mask=live)
        if SECOND:
            for j in tl.static_range(i + 1):
                along_j = (coordinate(entry, j, WIDTH, HEIGHT) - coordinate(start, j, WIDTH, HEIGHT)).to(REAL)
                away_j = along_j - (tl.sum(weight * along_j, axis=1) * inverse)[:, None]
                spread = tl.sum(weight * (along_i - mean_i[:, None]) * away_j, axis=1)
                tl.store(record + SPREAD + i * (i + 1) // 2 + j, spread, mask=live)


def survey_maps(blocks: Blocks, betas: Tensor | None, beta: float, from_logits: bool) -> Tensor:
    records = blocks.new(RECORD.value)
    blocks.launch(_survey, betas, beta, records, FROM_LOGITS=from_logits)
    return blocks.merge(records, None, 1.0, AXES=1, SURVEY=True)


def moments_of_maps(
    blocks: Blocks, betas: Tensor | None, beta: float, surveys: Tensor | None, **constants: Any
) -> Tensor:
    records = blocks.new(RECORD.value)
    blocks.launch(_moments, betas, beta, surveys, records, **constants)
    shared = {name: value for name, value in constants.items() if name in ("AXES", "SECOND", "DEBIAS")}
    return blocks.merge(records, betas, beta, **shared)
