"""heatmap_divergence. csrc/heatmap/cpu_divergence.cpp explains the terms."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from geomops._runtime.layout import contiguous
from geomops.kernels.launch import block_range, launch

from .common import (
    INFINITY,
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
from .layouts import DIVERGENCE_RECORD
from .records import RECORD, TOTAL
from .records import TOP as BLOCK_TOP
from .weights import moments_of_maps

JS, KL = map(tl.constexpr, (0, 1))  # Indices into DIVERGENCES of geomops/common/heatmap.py.
TOP, LOG_TOTAL, TARGET_NORM, EXPECTED_BY_P, EXPECTED_BY_Q = (
    tl.constexpr(DIVERGENCE_RECORD[name])
    for name in ("top", "log_total", "target_norm", "expected_by_p", "expected_by_q")
)
FIELDS = tl.constexpr(DIVERGENCE_RECORD.size)
_PIXELS_AT_ONCE = tl.constexpr(64)


@triton.jit
def _exponent(away: tl.tensor, beyond: tl.tensor, sigma: tl.tensor) -> tl.tensor:
    return away * (2 * beyond - away) * (0.5 / (sigma * sigma))


@triton.jit
def _load_sigma(sigmas: tl.tensor, row: tl.tensor, live: tl.tensor) -> tl.tensor:
    sigma = tl.load(sigmas + row, mask=live, other=1)
    return tl.where(sigma > 0, sigma, float("nan"))[:, None]


@triton.jit
def _place_center(
    center: tl.tensor, live: tl.tensor, scale: tl.tensor, offset: tl.tensor, size: tl.tensor
) -> tl.tuple:
    """Along one axis, the pixel nearest each Gaussian's centre, and the rest of the way to it."""
    value = tl.load(center, mask=live, other=0)[:, None]
    pixel = (value.to(tl.float64) - offset) * scale
    nearest = tl.minimum(tl.maximum(tl.floor(pixel + 0.5), 0), size - 1)
    return nearest.to(value.dtype), (pixel - nearest).to(value.dtype)


@triton.jit(do_not_specialize=["width", "height", "depth"])
def _normalise(
    records: tl.tensor,
    centers: tl.tensor,
    sigmas: tl.tensor,
    target_totals: tl.tensor,
    statistics: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    scale0: tl.float64,
    offset0: tl.float64,
    scale1: tl.float64,
    offset1: tl.float64,
    scale2: tl.float64,
    offset2: tl.float64,
    AXES: tl.constexpr,
    REVERSED: tl.constexpr,
) -> None:
    """Stores the totals by which one map's weights and its target are divided."""
    row = block_range(tl.program_id(0), 1)
    saved, live, sizes = statistics + row * FIELDS, row >= 0, (width, height, depth)
    tl.store(saved + TOP, tl.load(records + row * RECORD + BLOCK_TOP))
    tl.store(saved + LOG_TOTAL, tl.log(tl.load(records + row * RECORD + TOTAL)))
    if target_totals is not None:
        tl.store(saved + TARGET_NORM, tl.load(target_totals + row))
    else:
        sigma, product = _load_sigma(sigmas, row, live), tl.full((1,), 1, tl.float64)
        for i in tl.static_range(AXES):
            center = centers + row * AXES + (AXES - 1 - i if REVERSED else i)
            affine = pick(i, scale0, scale1, scale2), pick(i, offset0, offset1, offset2)
            nearest, beyond = _place_center(center, live, affine[0], affine[1], sizes[i])
            total = tl.zeros((1, _PIXELS_AT_ONCE), sigma.dtype)
            for start in range(0, sizes[i], _PIXELS_AT_ONCE):
                index = start + tl.arange(0, _PIXELS_AT_ONCE)[None, :]
                exponent = _exponent(index.to(sigma.dtype) - nearest, beyond, sigma)
                total += tl.where(index < sizes[i], tl.exp(exponent), 0)
            product *= tl.sum(total, axis=1)
        tl.store(saved + TARGET_NORM, tl.log(product))


@triton.jit
def _column(records: tl.tensor, index: tl.constexpr, live: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return field(records, index, live).to(REAL)[:, None]


@over_blocks
def _compare(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    runs: tl.tensor,
    height: tl.tensor,
    depth: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    centers: tl.tensor,
    sigmas: tl.tensor,
    scale0: tl.float64,
    offset0: tl.float64,
    scale1: tl.float64,
    offset1: tl.float64,
    scale2: tl.float64,
    offset2: tl.float64,
    target: tl.tensor,
    target_strides: tl.tuple,
    statistics: tl.tensor,
    divergence: tl.tensor,
    parts: tl.tensor,
    upstream: tl.tensor,
    grad_logits: tl.tensor,
    grad_strides: tl.tuple,
    grad_target: tl.tensor,
    RUN: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REAL: tl.constexpr,
    AXES: tl.constexpr,
    REVERSED: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """The forward, or, given `upstream`, the backward. Maps of several blocks leave their sums in `parts`."""
    block = locate(maps, runs, height, depth, AXES, RUN, INDEX, ROWS, BLOCK)
    row, live = block.row, block.live
    saved = statistics + row * FIELDS
    signed, size = sharpness(betas, beta, row, live, REAL)
    h = load_logits(block, logits, strides, signed)
    top, norm = field(saved, TOP, live).to(REAL), _column(saved, TARGET_NORM, live, REAL)
    shifted = below_top(h, top)
    log_p = shifted * size[:, None] - _column(saved, LOG_TOTAL, live, REAL)
    p = tl.where(block.mask, tl.exp(log_p), 0)
    if target is None:
        sigma, sizes = _load_sigma(sigmas, row, live), (runs * RUN, height, depth)
        exponent, aways = tl.zeros_like(h), ()
        for i in tl.static_range(AXES):
            center = centers + row * AXES + (AXES - 1 - i if REVERSED else i)
            affine = pick(i, scale0, scale1, scale2), pick(i, offset0, offset1, offset2)
            nearest, beyond = _place_center(center, live, affine[0], affine[1], sizes[i])
            aways += (block.position[i].to(REAL) - nearest,)
            exponent += _exponent(aways[i], beyond, sigma)
        exponent = tl.where(block.mask, exponent, 0)
        log_q = exponent - norm
        q = tl.where(block.mask, tl.exp(log_q), 0)
    else:
        q = tl.load(target + offsets(block, target_strides), mask=block.mask, other=0).to(REAL)
        q = tl.where(block.mask, tl.where(norm == 0, 1 / block.entries.to(REAL), q / norm), 0)
        log_q = tl.log(q)

    if KIND == JS:
        log_mixture = tl.log(p + q) - tl.log(tl.full((), 2, REAL))
        by_p = tl.where(p == 0, 0, (log_p - log_mixture) / 2)
        by_q = tl.where(q == 0, 0, (log_q - log_mixture) / 2)
        value, q_by_q = p * by_p + q * by_q, q * by_q
    elif KIND == KL:
        by_p, by_q = tl.where(p == 0, 0, log_p - log_q), tl.where(p == 0, 0, -p / q)
        value, q_by_q = p * by_p, -p
    else:
        by_p, by_q = 2 * (p - q), 2 * (q - p)
        value, q_by_q = (p - q) * (p - q), q * by_q

    if divergence is not None:
        tl.store(divergence + row, tl.sum(value, axis=1), mask=live)
        tl.store(saved + EXPECTED_BY_P, tl.sum(p * by_p, axis=1), mask=live)
        tl.store(saved + EXPECTED_BY_Q, tl.sum(q_by_q, axis=1), mask=live)
    elif upstream is None:
        tl.store(parts + block.slot * 3, tl.sum(value, axis=1), mask=live)
        tl.store(parts + block.slot * 3 + 1, tl.sum(p * by_p, axis=1), mask=live)
        tl.store(parts + block.slot * 3 + 2, tl.sum(q_by_q, axis=1), mask=live)
    else:
        scale, expected_q = _column(upstream + row, 0, live, REAL), _column(saved, EXPECTED_BY_Q, live, REAL)
        gradient = scale * p * (by_p - _column(saved, EXPECTED_BY_P, live, REAL))
        gradient = tl.where((tl.abs(top) == INFINITY)[:, None], 0 * p, gradient)
        places = offsets(block, grad_strides)
        tl.store(grad_logits + places, gradient * signed[:, None], mask=block.mask)
        if grad_target is not None:
            by_target = tl.where(norm == 0, 0, scale * (by_q - expected_q) / norm)
            if KIND <= KL:
                by_target = tl.where(q == 0, 0, by_target)
            tl.store(grad_target + offsets(block, None), by_target, mask=block.mask)
        if parts is not None:
            part = parts + block.slot * (2 + AXES)
            tl.store(
                part, tl.sum(gradient * finite_part(shifted), axis=1) * tl.where(signed < 0, -1, 1), mask=live
            )
            if target is None:
                by_log_q = scale * (q_by_q - q * expected_q)
                tl.store(part + 1, tl.sum(by_log_q * exponent * (-2 / sigma), axis=1), mask=live)
                for i in tl.static_range(AXES):
                    by_pixel = tl.sum(by_log_q * aways[i] / (sigma * sigma), axis=1)
                    by_center = by_pixel * pick(i, scale0, scale1, scale2).to(REAL)
                    tl.store(part + 2 + (AXES - 1 - i if REVERSED else i), by_center, mask=live)


def heatmap_divergence(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    centers: Tensor | None,
    sigmas: Tensor | None,
    target: Tensor | None,
    kind: int,
    divergence: Tensor,
    statistics: Tensor,
) -> None:
    records, totals = moments_of_maps(Blocks(logits, betas, beta, ndim, heavy=False)), None
    if target is not None:
        axes = tuple(range(-ndim, 0))
        totals = target.sum(axes, dtype=divergence.dtype)
        totals = totals.masked_fill((target.amin(axes) < 0) | totals.isinf(), math.nan).contiguous()
    blocks, inverse = Blocks(logits, betas, beta, ndim, heavy=True), inverse_affine(affine)
    centers, sigmas = contiguous(centers, sigmas)
    depth, height, width = blocks.sizes
    arguments = records, centers, sigmas, totals, statistics, width, height, depth, *inverse
    launch(_normalise, blocks.maps, *arguments, AXES=ndim, REVERSED=reverse, num_warps=1)
    inputs = centers, sigmas, *inverse, *blocks.view(target), statistics
    no_gradients, constants = (None,) * 4, {"REVERSED": reverse, "KIND": kind}
    if blocks.count == 1:
        return blocks.launch(_compare, *inputs, divergence, None, *no_gradients, **constants)
    parts = blocks.new(3)
    blocks.launch(_compare, *inputs, None, parts, *no_gradients, **constants)
    values, expectations = parts.sum(1).split((1, 2), dim=1)
    divergence.view(-1, 1).copy_(values)
    statistics.view(blocks.maps, FIELDS.value).narrow(1, EXPECTED_BY_P.value, 2).copy_(expectations)


def heatmap_divergence_backward(
    logits: Tensor,
    betas: Tensor | None,
    beta: float,
    ndim: int,
    affine: Sequence[float],
    reverse: bool,
    centers: Tensor | None,
    sigmas: Tensor | None,
    target: Tensor | None,
    kind: int,
    statistics: Tensor,
    upstream: Tensor,
    grad_logits: Tensor,
    grad_betas: Tensor | None,
    grad_centers: Tensor | None,
    grad_sigmas: Tensor | None,
    grad_target: Tensor | None,
) -> None:
    blocks = Blocks(logits, betas, beta, ndim, heavy=True)
    parameters = grad_betas, grad_sigmas, grad_centers  # In the order of their sums in `parts`.
    parts = None if all(x is None for x in parameters) else blocks.new(2 + ndim).zero_()
    inputs = *contiguous(centers, sigmas), *inverse_affine(affine), *blocks.view(target), statistics
    constants = {"REVERSED": reverse, "KIND": kind}
    with blocks.output(grad_logits) as (gradient, strides):
        blocks.launch(_compare, *inputs, None, parts, upstream, gradient, strides, grad_target, **constants)
    if parts is not None:
        for parameter, total in zip(parameters, parts.sum(1).split((1, 1, ndim), dim=1), strict=True):
            if parameter is not None:
                parameter.view(total.shape).copy_(total)
