"""soft_argmax and heatmap_moments."""

from collections.abc import Sequence
from typing import Any

import torch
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
    finite_part,
    load_logits,
    locate,
    offsets,
    padded_affine,
    pick,
    sharpness,
)
from .heatmap_weights import moments_of_maps, survey_maps, weigh
from .launch import block_range, ceil_div, launch, real_type

# Where the statistics of the options differ from a record.
INVERSE_TOTAL, GAP, FINITE, PULL = map(tl.constexpr, (1, 6, 7, 8))
_MAPS_PER_PROGRAM = 128


@triton.jit
def _finish(
    records: tl.tensor,
    surveys: tl.tensor,
    maps: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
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
    ROWS: tl.constexpr,
    REAL: tl.constexpr,
    FROM_LOGITS: tl.constexpr = True,
    DEBIAS: tl.constexpr = False,
) -> None:
    row = block_range(tl.program_id(0), ROWS)
    live = row < maps
    record, saved = records + row * RECORD, statistics + row * FIELDS
    signed, size = sharpness(betas, beta, row, live, REAL)
    top, total = field(record, TOP, live), field(record, TOTAL, live)
    frozen = tl.abs(top) == INFINITY
    for unused in tl.static_range(MEAN + AXES, FIELDS):
        if unused < FIRST or (
            unused > FIRST and (covariance is None or unused >= SPREAD + AXES * (AXES + 1) // 2)
        ):
            tl.store(saved + unused, 0.0, mask=live)
    if surveys is not None:
        survey = surveys + row * RECORD
        count, gap = field(survey, TOTAL, live), (top - field(survey, MEAN, live)) / 2
        total += 0 * count
        if not FROM_LOGITS:
            frozen |= top == 0
        if DEBIAS:
            frozen |= (signed != 0) & ~(gap.to(REAL) > 0)
        tl.store(saved + FIRST, field(survey, FIRST, live), mask=live)
        tl.store(saved + GAP, gap, mask=live)
        tl.store(saved + FINITE, count, mask=live)
    tl.store(saved + TOP, top, mask=live)
    tl.store(saved + INVERSE_TOTAL, tl.where(frozen, 0 * total, 1 / total), mask=live)
    if covariance is not None:
        tl.store(saved + FIRST, field(record, FIRST, live), mask=live)
        tl.store(peak + row, 1 / total, mask=live)
        tl.store(logsumexp + row, size * top + tl.log(total), mask=live)
    for i in tl.static_range(AXES):
        slot_i = row * AXES + (AXES - 1 - i if REVERSED else i)
        along, scale = field(record, MEAN + i, live) + 0 * total, pick(i, scale0, scale1, scale2)
        tl.store(saved + MEAN + i, along, mask=live)
        tl.store(mean + slot_i, along * scale + pick(i, offset0, offset1, offset2), mask=live)
        if DEBIAS:
            tl.store(
                saved + PULL + i,
                field(record, ABOVE + 1 + i, live) - field(record, ABOVE, live) * along,
                mask=live,
            )
        if covariance is not None:
            for j in tl.static_range(AXES):
                pair = SPREAD + (i * (i + 1) // 2 + j if i >= j else j * (j + 1) // 2 + i)
                spread = field(record, pair, live) / total
                tl.store(saved + pair, spread, mask=live)
                scaled = spread * (scale * pick(j, scale0, scale1, scale2))
                tl.store(covariance + slot_i * AXES + (AXES - 1 - j if REVERSED else j), scaled, mask=live)


@triton.jit
def _backward(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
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
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ENTRIES: tl.constexpr,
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
    row, entry, mask, slot = locate(maps, ENTRIES, ROWS, BLOCK)
    live = row < maps
    saved = statistics + row * FIELDS
    signed, size = sharpness(betas, beta, row, live, REAL)
    h = load_logits(logits + offsets(strides, row, entry, WIDTH, HEIGHT, ENTRIES), mask, signed)
    top, inverse = field(saved, TOP, live).to(REAL), field(saved, INVERSE_TOTAL, live).to(REAL)
    first, gap = top, top
    if FIELDS > FIRST:
        first, gap = field(saved, FIRST, live), field(saved, GAP, live).to(REAL)
    _, slope, frozen = weigh(
        h, entry, signed, size, top, gap, first, WIDTH, HEIGHT, FROM_LOGITS, DEBIAS, WINDOW
    )

    polynomial, at_first = tl.zeros_like(h), tl.zeros_like(top)
    if grad_peak is not None:
        at_first = field(grad_peak, row, live) * inverse
        polynomial -= at_first[:, None]
    if grad_logsumexp is not None:
        polynomial += field(grad_logsumexp, row, live)[:, None]
    for i in tl.static_range(AXES):
        slot_i = row * AXES + (AXES - 1 - i if REVERSED else i)
        scale = pick(i, scale0, scale1, scale2).to(REAL)
        away_i = coordinate(entry, i, WIDTH, HEIGHT).to(REAL) - field(saved, MEAN + i, live).to(REAL)[:, None]
        if grad_mean is not None:
            linear = field(grad_mean, slot_i, live) * scale
            polynomial += linear[:, None] * away_i
            if DEBIAS:
                at_first -= linear * inverse * field(saved, PULL + i, live).to(REAL) / 2
        if grad_covariance is not None:
            for j in tl.static_range(AXES):
                factor = field(grad_covariance, slot_i * AXES + (AXES - 1 - j if REVERSED else j), live)
                factor *= scale * pick(j, scale0, scale1, scale2).to(REAL)
                away_j = (
                    coordinate(entry, j, WIDTH, HEIGHT).to(REAL)
                    - field(saved, MEAN + j, live).to(REAL)[:, None]
                )
                pair = SPREAD + (i * (i + 1) // 2 + j if i >= j else j * (j + 1) // 2 + i)
                polynomial += factor[:, None] * (away_i * away_j - field(saved, pair, live).to(REAL)[:, None])
    gradient = slope * polynomial * inverse[:, None]
    if DEBIAS:
        # The cut is half the maximum plus half the mean.
        if FROM_LOGITS:
            at_first *= tl.exp(-size * gap)
        at_first = tl.where(frozen | (signed == 0), 0, at_first)
        everywhere = at_first / tl.maximum(field(saved, FINITE, live), 1).to(REAL)
        gradient += tl.where(h > -INFINITY, everywhere[:, None], 0)
    if DEBIAS or grad_peak is not None:
        gradient += tl.where(entry == first.to(entry.dtype)[:, None], at_first[:, None], 0)

    gain = signed if FROM_LOGITS else tl.where(frozen, 0, 1 / top)
    places = offsets(grad_strides, row, entry, WIDTH, HEIGHT, ENTRIES)
    tl.store(grad_logits + places, gradient * gain[:, None], mask=mask)
    if beta_parts is not None:
        part = tl.sum(gradient * finite_part(below_top(h, top)), axis=1)
        if grad_logsumexp is not None:
            part += tl.where(frozen | (tl.min(entry) > 0), 0, field(grad_logsumexp, row, live) * top)
        tl.store(beta_parts + slot, tl.where(signed < 0, -part, part), mask=live)


def _finish_maps(
    blocks: Blocks,
    records: Tensor,
    surveys: Tensor | None,
    betas: Tensor | None,
    beta: float,
    results: Sequence[Any],
    affine: Sequence[float],
    **constants: Any,
) -> None:
    arguments = surveys, blocks.maps, None if betas is None else betas.contiguous(), beta, *results
    sizes = {"FIELDS": results[0].shape[-1], "ROWS": _MAPS_PER_PROGRAM, "REAL": real_type(blocks.logits)}
    programs = ceil_div(blocks.maps, _MAPS_PER_PROGRAM)
    launch(
        _finish, programs, records, *arguments, *padded_affine(affine), AXES=blocks.ndim, **sizes, **constants
    )


def _pull_back(
    blocks: Blocks,
    betas: Tensor | None,
    beta: float,
    affine: Sequence[float],
    given: Sequence[Any],
    grad_logits: Tensor,
    grad_betas: Tensor | None,
    /,
    **constants: Any,
) -> None:
    parts = None if grad_betas is None else blocks.new()
    with blocks.output(grad_logits) as gradient:
        arguments = *given, *gradient, parts, *padded_affine(affine)[::2]
        blocks.launch(
            _backward, betas, beta, *arguments, AXES=blocks.ndim, FIELDS=given[0].shape[-1], **constants
        )
    if grad_betas is not None and parts is not None:
        grad_betas.copy_(torch.sum(parts, 1).view(grad_betas.shape))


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
    has_options = debias or window > 0 or not from_logits
    blocks = Blocks(logits, ndim, heavy=has_options)
    surveys = survey_maps(blocks, betas, beta, from_logits) if has_options else None
    options = {"FROM_LOGITS": from_logits, "DEBIAS": debias}
    records = moments_of_maps(blocks, betas, beta, surveys, AXES=ndim, WINDOW=window, **options)
    results = statistics, mean, None, None, None
    _finish_maps(blocks, records, surveys, betas, beta, results, affine, REVERSED=reverse, **options)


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
    *found: Any,
) -> None:
    blocks = Blocks(logits, ndim, heavy=debias or window > 0 or not from_logits)
    options = {"REVERSED": reverse, "FROM_LOGITS": from_logits, "DEBIAS": debias, "WINDOW": window}
    _pull_back(blocks, betas, beta, affine, (statistics, grad_mean, None, None, None), *found, **options)


def heatmap_moments(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    *results: Tensor,
) -> None:
    blocks = Blocks(logits, ndim, heavy=True)
    records = moments_of_maps(blocks, betas, beta, None, AXES=ndim, SECOND=True)
    _finish_maps(blocks, records, None, betas, beta, (results[-1], *results[:-1]), affine, REVERSED=reverse)


def heatmap_moments_backward(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    *tensors: Any,
) -> None:
    """`tensors` are the statistics, the four upstream gradients, and the two gradients to fill."""
    _pull_back(
        Blocks(logits, ndim, heavy=True), betas, beta, affine, tensors[:5], *tensors[5:], REVERSED=reverse
    )
