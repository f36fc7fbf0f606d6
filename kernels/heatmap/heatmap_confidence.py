"""heatmap_confidence. It is the mean of the ball's indicator, so blocks merge as they do for a mean position."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from geomops._runtime.layout import contiguous
from geomops.kernels.launch import block_range, launch

from .common import (
    INFINITY,
    Block,
    Blocks,
    below_top,
    field,
    finite_part,
    inverse_affine,
    load_logits,
    locate,
    offsets,
    over_blocks,
    pick,
    sharpness,
)
from .layouts import CONFIDENCE_RECORD
from .records import MOST_MERGED, RECORD, Record, merge, merge_records, merge_sizes, store_record
from .weights import weigh

TOP, INVERSE_TOTAL, CONFIDENCE = (
    tl.constexpr(CONFIDENCE_RECORD[name]) for name in ("top", "inverse_total", "confidence")
)
FIELDS = tl.constexpr(CONFIDENCE_RECORD.size)


@triton.jit
def _in_ball(
    block: Block,
    positions: tl.tensor,
    radii: tl.tensor,
    scales: tl.tuple,
    origins: tl.tuple,
    REVERSED: tl.constexpr,
) -> tl.tuple:
    """Which entries are inside, and for each map NaN if its ball means nothing, and else zero."""
    AXES: tl.constexpr = len(block.position)
    radius = field(radii, block.row, block.live)
    EPSILON: tl.constexpr = 2.0**-52 if radius.dtype == tl.float64 else 2.0**-23
    invalid = tl.where(radius >= 0, 0, float("nan")).to(radius.dtype)
    squared = tl.zeros(block.mask.shape, radius.dtype)
    for i in tl.static_range(AXES):
        given = field(positions, block.row * AXES + (AXES - 1 - i if REVERSED else i), block.live)
        invalid += 0 * given
        # A position within rounding of a pixel counts as on it, as in the reference.
        pixel = (given.to(tl.float64) - origins[i]) * scales[i]
        nearest = tl.floor(pixel + 0.5)
        rounding = 2 * EPSILON * (tl.abs(given.to(tl.float64)) + tl.abs(origins[i])) * tl.abs(scales[i])
        center = tl.where(tl.abs(pixel - nearest) <= rounding, nearest, pixel).to(radius.dtype)
        away = block.position[i].to(radius.dtype) - center[:, None]
        squared += away * away
    return squared <= (radius * radius)[:, None], invalid


@triton.jit
def _store_result(
    confidence: tl.tensor, statistics: tl.tensor, row: tl.tensor, live: tl.tensor, record: Record
) -> None:
    value = tl.where(record.means[0] > 1, 1, record.means[0]) + 0 * record.total
    inverse = tl.where(tl.abs(record.top) == INFINITY, 0 * record.total, 1 / record.total)
    tl.store(confidence + row, value, mask=live)
    tl.store(statistics + row * FIELDS + TOP, record.top, mask=live)
    tl.store(statistics + row * FIELDS + INVERSE_TOTAL, inverse, mask=live)
    tl.store(statistics + row * FIELDS + CONFIDENCE, value, mask=live)


@over_blocks
def _weigh_ball(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    positions: tl.tensor,
    radii: tl.tensor,
    scale0: tl.float64,
    offset0: tl.float64,
    scale1: tl.float64,
    offset1: tl.float64,
    scale2: tl.float64,
    offset2: tl.float64,
    statistics: tl.tensor,
    confidence: tl.tensor,
    parts: tl.tensor,
    grad_logits: tl.tensor,
    grad_strides: tl.tuple,
    RUN: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REAL: tl.constexpr,
    AXES: tl.constexpr,
    REVERSED: tl.constexpr,
) -> None:
    """The forward, in which maps of several blocks leave a record per block in `parts`.

    Given `grad_logits` it is the backward: `confidence` then holds the upstream gradient, and `parts`, if there
    is one, takes each block's sum for the gradient of beta.
    """
    block = locate(maps, runs, height, depth, AXES, RUN, INDEX, ROWS, BLOCK)
    row, live = block.row, block.live
    signed, size = sharpness(betas, beta, row, live, REAL)
    h = load_logits(block, logits, strides, signed)
    scales, origins = (), ()
    for i in tl.static_range(AXES):
        scales += (pick(i, scale0, scale1, scale2),)
        origins += (pick(i, offset0, offset1, offset2),)
    inside, invalid = _in_ball(block, positions, radii, scales, origins, REVERSED)
    saved = statistics + row * FIELDS
    top = tl.max(h, axis=1) if grad_logits is None else field(saved, TOP, live).to(REAL)
    weight, slope, _ = weigh(block, h, signed, size, top, top, top, True, False, 0)
    if grad_logits is None:
        weight = tl.where(block.mask, weight, 0)
        total = tl.sum(weight, axis=1) + invalid
        fraction = tl.sum(tl.where(inside, weight, 0), axis=1) / tl.where(total == 0, 1, total)
        record = Record(top.to(tl.float64), total.to(tl.float64), (), (fraction.to(tl.float64),), (), ())
        if parts is None:
            _store_result(confidence, statistics, row, live, record)
        else:
            store_record(parts + block.slot * RECORD, record, live)
    else:
        factor = field(confidence, row, live) * field(saved, INVERSE_TOTAL, live).to(REAL)
        gradient = (
            slope * factor[:, None] * (inside.to(REAL) - field(saved, CONFIDENCE, live).to(REAL)[:, None])
        )
        tl.store(grad_logits + offsets(block, grad_strides), gradient * signed[:, None], mask=block.mask)
        if parts is not None:
            part = tl.sum(gradient * finite_part(below_top(h, top)), axis=1)
            tl.store(parts + block.slot, tl.where(signed < 0, -part, part), mask=live)


@triton.jit(do_not_specialize=["count"])
def _finish(
    records: tl.tensor,
    count: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    confidence: tl.tensor,
    statistics: tl.tensor,
    COUNT: tl.constexpr,
) -> None:
    """The result of one map, from its `count` records."""
    row, part = block_range(tl.program_id(0), 1), tl.arange(0, COUNT)[None, :]
    _, size = sharpness(betas, beta, row, row >= 0, confidence.dtype.element_ty)
    record = merge_records(
        records + (row * count + part) * RECORD, part < count, size, 1, False, False, False
    )
    _store_result(confidence, statistics, row, row >= 0, record)


def heatmap_confidence(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    positions: Tensor,
    radii: Tensor,
    confidence: Tensor,
    statistics: Tensor,
) -> None:
    blocks = Blocks(logits, betas, beta, ndim, heavy=True)
    parts = None if blocks.count == 1 else blocks.new(RECORD.value)
    balls = *contiguous(positions, radii), *inverse_affine(affine)
    blocks.launch(_weigh_ball, *balls, statistics, confidence, parts, None, None, REVERSED=reverse)
    if parts is not None:
        records = merge(blocks, parts, MOST_MERGED, MEANS=1)
        count = records.shape[1]
        launch(
            _finish,
            blocks.maps,
            records,
            count,
            blocks.betas,
            beta,
            confidence,
            statistics,
            **merge_sizes(count),
        )


def heatmap_confidence_backward(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    positions: Tensor,
    radii: Tensor,
    statistics: Tensor,
    upstream: Tensor,
    grad_logits: Tensor,
    grad_betas: Tensor | None,
) -> None:
    blocks = Blocks(logits, betas, beta, ndim, heavy=True)
    balls = *contiguous(positions, radii), *inverse_affine(affine)
    with blocks.output(grad_logits) as (gradient, strides), blocks.summed_into(grad_betas) as parts:
        blocks.launch(_weigh_ball, *balls, statistics, upstream, parts, gradient, strides, REVERSED=reverse)
