"""soft_argmax and heatmap_moments."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from geomops.kernels.launch import block_range, launch, real_type

from .common import (
    INFINITY,
    Blocks,
    below_top,
    field,
    finite_part,
    load_logits,
    locate,
    offsets,
    over_blocks,
    padded_affine,
    pick,
    sharpness,
)
from .layouts import MEAN_RECORD, MOMENTS_RECORD, OPTIONS_RECORD
from .records import MOST_MERGED, RECORD, merge_records, merge_sizes
from .weights import moments_of_block, moments_of_maps, read_summary, summarise_maps, weigh

TOP, INVERSE_TOTAL, MEAN = (tl.constexpr(MEAN_RECORD[name]) for name in ("top", "inverse_total", "mean"))
FIRST, COVARIANCE = (tl.constexpr(MOMENTS_RECORD[name]) for name in ("first", "covariance"))
GAP, FINITE, OFFSETS_ABOVE = (
    tl.constexpr(OPTIONS_RECORD[name]) for name in ("gap", "finite", "offsets_above")
)


@triton.constexpr_function
def _pair(i: int, j: int) -> int:
    """The place of a symmetric matrix's entry in its lower triangle."""
    return max(i, j) * (max(i, j) + 1) // 2 + min(i, j)


@triton.jit(do_not_specialize=["maps", "runs", "height", "depth", "count"])
def _forward(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    records: tl.tensor,
    count: tl.tensor,
    summaries: tl.tensor,
    statistics: tl.tensor,
    mean: tl.tensor,
    covariance: tl.tensor,
    peak: tl.tensor,
    logsumexp: tl.tensor,
    scale0: tl.float64,
    offset0: tl.float64,
    scale1: tl.float64,
    offset1: tl.float64,
    scale2: tl.float64,
    offset2: tl.float64,
    AXES: tl.constexpr,
    REVERSED: tl.constexpr,
    FIELDS: tl.constexpr,
    REAL: tl.constexpr,
    FROM_LOGITS: tl.constexpr,
    DEBIAS: tl.constexpr,
    WINDOW: tl.constexpr,
    RUN: tl.constexpr = None,
    INDEX: tl.constexpr = None,
    ROWS: tl.constexpr = None,
    BLOCK: tl.constexpr = None,
    COUNT: tl.constexpr = None,
) -> None:
    """The results of maps that fit one block; or, given `records`, of one map from its `count` records."""
    SECOND: tl.constexpr = covariance is not None
    if records is None:
        block = locate(maps, runs, height, depth, AXES, RUN, INDEX, ROWS, BLOCK)
        row, live = block.row, block.live
        signed, size = sharpness(betas, beta, row, live, REAL)
        h = load_logits(block, logits, strides, signed)
        record = moments_of_block(
            block, h, signed, size, summaries, AXES, SECOND, FROM_LOGITS, DEBIAS, WINDOW
        )
    else:
        row, part = block_range(tl.program_id(0), 1), tl.arange(0, COUNT)[None, :]
        live = row < maps
        signed, size = sharpness(betas, beta, row, live, REAL)
        record = merge_records(
            records + (row * count + part) * RECORD, part < count, size, AXES, False, SECOND, DEBIAS
        )
    saved, top, total = statistics + row * FIELDS, record.top, record.total
    frozen = tl.abs(top) == INFINITY
    # Every field is written, so that the op returns the same bits each time.
    for unused in tl.static_range(MEAN + AXES, FIELDS):
        if unused < FIRST or (
            unused > FIRST and (covariance is None or unused >= COVARIANCE + AXES * (AXES + 1) // 2)
        ):
            tl.store(saved + unused, 0.0, mask=live)
    if summaries is not None:
        _, first, gap, finite = read_summary(summaries, row, live)
        total += 0 * finite  # The count is NaN for bad input, which may lie outside the window.
        if not FROM_LOGITS:
            frozen |= top == 0
        if DEBIAS:
            frozen |= (signed != 0) & ~(gap.to(REAL) > 0)
        tl.store(saved + FIRST, first, mask=live)
        tl.store(saved + GAP, gap, mask=live)
        tl.store(saved + FINITE, finite, mask=live)
    tl.store(saved + TOP, top, mask=live)
    tl.store(saved + INVERSE_TOTAL, tl.where(frozen, 0 * total, 1 / total), mask=live)
    if covariance is not None:
        tl.store(saved + FIRST, record.first[0], mask=live)
        tl.store(peak + row, 1 / total, mask=live)
        tl.store(logsumexp + row, size * top + tl.log(total), mask=live)
    for i in tl.static_range(AXES):
        slot_i = row * AXES + (AXES - 1 - i if REVERSED else i)
        along, scale = record.means[i] + 0 * total, pick(i, scale0, scale1, scale2)
        tl.store(saved + MEAN + i, along, mask=live)
        tl.store(mean + slot_i, along * scale + pick(i, offset0, offset1, offset2), mask=live)
        if DEBIAS:
            tl.store(
                saved + OFFSETS_ABOVE + i,
                record.above[1 + i] - record.above[0] * along,
                mask=live,
            )
        if covariance is not None:
            for j in tl.static_range(AXES):
                spread = record.spreads[_pair(i, j)] / total
                tl.store(saved + COVARIANCE + _pair(i, j), spread, mask=live)
                scaled = spread * (scale * pick(j, scale0, scale1, scale2))
                tl.store(covariance + slot_i * AXES + (AXES - 1 - j if REVERSED else j), scaled, mask=live)


@over_blocks
def _backward(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    statistics: tl.tensor,
    grad_mean: tl.tensor,
    grad_covariance: tl.tensor,
    grad_peak: tl.tensor,
    grad_logsumexp: tl.tensor,
    grad_logits: tl.tensor,
    grad_strides: tl.tuple,
    beta_parts: tl.tensor,
    scale0: tl.float64,
    scale1: tl.float64,
    scale2: tl.float64,
    RUN: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REAL: tl.constexpr,
    AXES: tl.constexpr,
    REVERSED: tl.constexpr,
    FIELDS: tl.constexpr,
    FROM_LOGITS: tl.constexpr = True,
    DEBIAS: tl.constexpr = False,
    WINDOW: tl.constexpr = 0,
) -> None:
    block = locate(maps, runs, height, depth, AXES, RUN, INDEX, ROWS, BLOCK)
    row, live = block.row, block.live
    saved = statistics + row * FIELDS
    signed, size = sharpness(betas, beta, row, live, REAL)
    h = load_logits(block, logits, strides, signed)
    top, inverse = field(saved, TOP, live).to(REAL), field(saved, INVERSE_TOTAL, live).to(REAL)
    first, gap = top, top
    if FIELDS > FIRST:
        first, gap = field(saved, FIRST, live), field(saved, GAP, live).to(REAL)
    _, slope, frozen = weigh(block, h, signed, size, top, gap, first, FROM_LOGITS, DEBIAS, WINDOW)

    polynomial, at_first = tl.zeros_like(h), tl.zeros_like(top)
    if grad_peak is not None:
        at_first = field(grad_peak, row, live) * inverse
        polynomial -= at_first[:, None]
    if grad_logsumexp is not None:
        polynomial += field(grad_logsumexp, row, live)[:, None]
    for i in tl.static_range(AXES):
        slot_i = row * AXES + (AXES - 1 - i if REVERSED else i)
        scale = pick(i, scale0, scale1, scale2).to(REAL)
        away_i = block.position[i].to(REAL) - field(saved, MEAN + i, live).to(REAL)[:, None]
        if grad_mean is not None:
            linear = field(grad_mean, slot_i, live) * scale
            polynomial += linear[:, None] * away_i
            if DEBIAS:
                at_first -= linear * inverse * field(saved, OFFSETS_ABOVE + i, live).to(REAL) / 2
        if grad_covariance is not None:
            for j in tl.static_range(AXES):
                factor = field(grad_covariance, slot_i * AXES + (AXES - 1 - j if REVERSED else j), live)
                factor *= scale * pick(j, scale0, scale1, scale2).to(REAL)
                away_j = block.position[j].to(REAL) - field(saved, MEAN + j, live).to(REAL)[:, None]
                pair = COVARIANCE + _pair(i, j)
                polynomial += factor[:, None] * (away_i * away_j - field(saved, pair, live).to(REAL)[:, None])
    gradient = slope * polynomial * inverse[:, None]
    if DEBIAS:
        # Raising the cut lowers every weight above it alike. The cut is half the maximum plus half the mean.
        if FROM_LOGITS:
            at_first *= tl.exp(-size * gap)
        at_first = tl.where(frozen | (signed == 0), 0, at_first)
        everywhere = at_first / tl.maximum(field(saved, FINITE, live), 1).to(REAL)
        gradient += tl.where(h > -INFINITY, everywhere[:, None], 0)
    if DEBIAS or grad_peak is not None:
        gradient += tl.where(block.entry == first.to(INDEX)[:, None], at_first[:, None], 0)

    chain = signed if FROM_LOGITS else tl.where(frozen, 0, 1 / top)
    places = offsets(block, grad_strides)
    tl.store(grad_logits + places, gradient * chain[:, None], mask=block.mask)
    if beta_parts is not None:
        part = tl.sum(gradient * finite_part(below_top(h, top)), axis=1)
        if grad_logsumexp is not None:
            part += tl.where(frozen | (block.start > 0), 0, field(grad_logsumexp, row, live) * top)
        tl.store(beta_parts + block.slot, tl.where(signed < 0, -part, part), mask=live)


def _reduce(
    blocks: Blocks,
    affine: Sequence[float],
    reverse: bool,
    statistics: Tensor,
    mean: Tensor,
    covariance: Tensor | None = None,
    peak: Tensor | None = None,
    logsumexp: Tensor | None = None,
    *,
    from_logits: bool = True,
    debias: bool = False,
    window: int = 0,
) -> None:
    summaries = summarise_maps(blocks, from_logits) if _has_options(from_logits, debias, window) else None
    arguments = summaries, statistics, mean, covariance, peak, logsumexp, *padded_affine(affine)
    constants = {
        "REVERSED": reverse,
        "FIELDS": statistics.shape[-1],
        "FROM_LOGITS": from_logits,
        "DEBIAS": debias,
        "WINDOW": window,
    }
    if blocks.count == 1:
        return blocks.launch(_forward, None, None, *arguments, **constants)
    records = moments_of_maps(
        blocks,
        summaries,
        leave=MOST_MERGED,
        means=blocks.ndim,
        second=covariance is not None,
        from_logits=from_logits,
        debias=debias,
        window=window,
    )
    count = records.shape[1]
    maps = blocks.logits, None, blocks.maps, *blocks.shape, blocks.betas, blocks.beta
    constants |= {"AXES": blocks.ndim, "REAL": real_type(blocks.logits), **merge_sizes(count)}
    launch(_forward, blocks.maps, *maps, records, count, *arguments, **constants)


def _has_options(from_logits: bool, debias: bool, window: int) -> bool:
    return debias or window > 0 or not from_logits


def _pull_back(
    blocks: Blocks,
    affine: Sequence[float],
    statistics: Tensor,
    upstream: Sequence[Tensor | None],
    grad_logits: Tensor,
    grad_betas: Tensor | None,
    **constants: Any,
) -> None:
    """`upstream` holds the gradients of the mean, covariance, peak and log-sum-exp."""
    scales, constants["FIELDS"] = padded_affine(affine)[::2], statistics.shape[-1]
    with blocks.output(grad_logits) as (gradient, strides), blocks.summed_into(grad_betas) as parts:
        blocks.launch(_backward, statistics, *upstream, gradient, strides, parts, *scales, **constants)


def soft_argmax(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    from_logits: bool,
    debias: bool,
    window: int,
    mean: Tensor,
    statistics: Tensor,
) -> None:
    blocks = Blocks(logits, betas, beta, ndim, heavy=_has_options(from_logits, debias, window))
    _reduce(blocks, affine, reverse, statistics, mean, from_logits=from_logits, debias=debias, window=window)


def soft_argmax_backward(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    from_logits: bool,
    debias: bool,
    window: int,
    statistics: Tensor,
    grad_mean: Tensor,
    grad_logits: Tensor,
    grad_betas: Tensor | None,
) -> None:
    blocks = Blocks(logits, betas, beta, ndim, heavy=_has_options(from_logits, debias, window))
    options = {"REVERSED": reverse, "FROM_LOGITS": from_logits, "DEBIAS": debias, "WINDOW": window}
    _pull_back(blocks, affine, statistics, (grad_mean, None, None, None), grad_logits, grad_betas, **options)


def heatmap_moments(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    mean: Tensor,
    covariance: Tensor,
    peak: Tensor,
    logsumexp: Tensor,
    statistics: Tensor,
) -> None:
    blocks = Blocks(logits, betas, beta, ndim, heavy=True)
    _reduce(blocks, affine, reverse, statistics, mean, covariance, peak, logsumexp)


def heatmap_moments_backward(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    statistics: Tensor,
    grad_mean: Tensor | None,
    grad_covariance: Tensor | None,
    grad_peak: Tensor | None,
    grad_logsumexp: Tensor | None,
    grad_logits: Tensor,
    grad_betas: Tensor | None,
) -> None:
    blocks = Blocks(logits, betas, beta, ndim, heavy=True)
    upstream = grad_mean, grad_covariance, grad_peak, grad_logsumexp
    _pull_back(blocks, affine, statistics, upstream, grad_logits, grad_betas, REVERSED=reverse)
