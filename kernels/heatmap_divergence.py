"""heatmap_divergence. csrc/heatmap/cpu_divergence.cpp explains the terms."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .heatmap_common import (
    INFINITY,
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
from .heatmap_weights import moments_of_maps
from .launch import block_range, launch, power_of_two

JS, KL = map(tl.constexpr, (0, 1))
TOP, LOG_TOTAL, TARGET_NORM, EXPECTED_BY_P, EXPECTED_BY_Q, FIELDS = map(tl.constexpr, range(6))
# A Gaussian: its sigma, the log of its sum, then per axis the pixel nearest its centre and the rest of the way.
SIGMA, LOG_SUM, NEAREST, BEYOND, GAUSSIAN = map(tl.constexpr, (0, 1, 2, 5, 8))


@triton.jit
def _exponent(away: tl.tensor, beyond: tl.tensor, sigma: tl.tensor) -> tl.tensor:
    return away * (2 * beyond - away) * (0.5 / (sigma * sigma))


@triton.jit
def _place_gaussians(
    centers: tl.tensor,
    sigmas: tl.tensor,
    gaussians: tl.tensor,
    scale0: tl.float64,
    offset0: tl.float64,
    scale1: tl.float64,
    offset1: tl.float64,
    scale2: tl.float64,
    offset2: tl.float64,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr,
    AXES: tl.constexpr,
    REVERSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    gaussian = gaussians + row * GAUSSIAN
    sigma = tl.load(sigmas + row)
    sigma = tl.where(sigma > 0, sigma, float("nan"))
    product = tl.full((), 1, tl.float64)
    for i in tl.static_range(AXES):
        scale, last = pick(i, scale0, scale1, scale2), pick(i, WIDTH, HEIGHT, DEPTH) - 1
        center = tl.load(centers + row * AXES + (AXES - 1 - i if REVERSED else i)).to(tl.float64)
        pixel = (center - pick(i, offset0, offset1, offset2)) * tl.where(scale == 0, 0, 1 / scale)
        nearest = tl.minimum(tl.maximum(tl.floor(pixel + 0.5), 0), last)
        total = tl.zeros((BLOCK,), sigma.dtype)
        for block in range(((WIDTH if i == 0 else HEIGHT if i == 1 else DEPTH) + BLOCK - 1) // BLOCK):
            index = block_range(tl.full((), block, tl.int64), BLOCK)
            exponent = _exponent((index - nearest).to(sigma.dtype), (pixel - nearest).to(sigma.dtype), sigma)
            total += tl.where(index <= last, tl.exp(exponent), 0)
        product *= tl.sum(total)
        tl.store(gaussian + NEAREST + i, nearest)
        tl.store(gaussian + BEYOND + i, pixel - nearest)
    tl.store(gaussian + SIGMA, sigma)
    tl.store(gaussian + LOG_SUM, tl.log(product))


@triton.jit
def _column(records: tl.tensor, index: tl.constexpr, live: tl.tensor, REAL: tl.constexpr) -> tl.tensor:
    return field(records, index, live).to(REAL)[:, None]


@triton.jit
def _compare(
    logits: tl.tensor,
    strides: tl.tuple,
    maps: tl.tensor,
    betas: tl.tensor,
    beta: tl.float64,
    gaussians: tl.tensor,
    target: tl.tensor,
    target_strides: tl.tuple,
    statistics: tl.tensor,
    parts: tl.tensor,
    upstream: tl.tensor,
    grad_logits: tl.tensor,
    grad_strides: tl.tuple,
    grad_target: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    ENTRIES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REAL: tl.constexpr,
    AXES: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """Without `upstream`, each block's share of the divergence and its expectations; with it, the backward."""
    row, entry, mask, slot = locate(maps, ENTRIES, ROWS, BLOCK)
    live = row < maps
    saved = statistics + row * FIELDS
    signed, size = sharpness(betas, beta, row, live, REAL)
    h = load_logits(logits + offsets(strides, row, entry, WIDTH, HEIGHT, ENTRIES), mask, signed)
    top, norm = field(saved, TOP, live).to(REAL), _column(saved, TARGET_NORM, live, REAL)
    shifted = below_top(h, top)
    log_p = shifted * size[:, None] - _column(saved, LOG_TOTAL, live, REAL)
    p = tl.where(mask, tl.exp(log_p), 0)
    if target is None:
        gaussian = gaussians + row * GAUSSIAN
        sigma = _column(gaussian, SIGMA, live, REAL)
        exponent = tl.zeros_like(h)
        for i in tl.static_range(AXES):
            away = coordinate(entry, i, WIDTH, HEIGHT).to(REAL) - _column(gaussian, NEAREST + i, live, REAL)
            exponent += _exponent(away, _column(gaussian, BEYOND + i, live, REAL), sigma)
        exponent = tl.where(mask, exponent, 0)
        log_q = exponent - norm
        q = tl.where(mask, tl.exp(log_q), 0)
    else:
        q = tl.load(
            target + offsets(target_strides, row, entry, WIDTH, HEIGHT, ENTRIES), mask=mask, other=0
        ).to(REAL)
        q = tl.where(mask, tl.where(norm == 0, 1 / tl.full((), ENTRIES, REAL), q / norm), 0)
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

    if upstream is None:
        tl.store(parts + slot * 3, tl.sum(value, axis=1), mask=live)
        tl.store(parts + slot * 3 + 1, tl.sum(p * by_p, axis=1), mask=live)
        tl.store(parts + slot * 3 + 2, tl.sum(q_by_q, axis=1), mask=live)
    else:
        scale, expected_q = _column(upstream + row, 0, live, REAL), _column(saved, EXPECTED_BY_Q, live, REAL)
        gradient = scale * p * (by_p - _column(saved, EXPECTED_BY_P, live, REAL))
        gradient = tl.where((tl.abs(top) == INFINITY)[:, None], 0 * p, gradient)
        places = offsets(grad_strides, row, entry, WIDTH, HEIGHT, ENTRIES)
        tl.store(grad_logits + places, gradient * signed[:, None], mask=mask)
        if grad_target is not None:
            by_target = tl.where(norm == 0, 0, scale * (by_q - expected_q) / norm)
            if KIND <= KL:
                by_target = tl.where(q == 0, 0, by_target)
            tl.store(grad_target + offsets(None, row, entry, WIDTH, HEIGHT, ENTRIES), by_target, mask=mask)
        if parts is not None:
            part = parts + slot * (2 + AXES)
            tl.store(
                part, tl.sum(gradient * finite_part(shifted), axis=1) * tl.where(signed < 0, -1, 1), mask=live
            )
            if target is None:
                by_log_q = scale * (q_by_q - q * expected_q)
                tl.store(part + 1, tl.sum(by_log_q * exponent * (-2 / sigma), axis=1), mask=live)
                for i in tl.static_range(AXES):
                    away = coordinate(entry, i, WIDTH, HEIGHT).to(REAL) - _column(
                        gaussian, NEAREST + i, live, REAL
                    )
                    tl.store(part + 2 + i, tl.sum(by_log_q * away / (sigma * sigma), axis=1), mask=live)


def _gaussians(
    blocks: Blocks, affine: Sequence[float], reverse: bool, centers: Tensor | None, sigmas: Tensor | None
) -> Tensor | None:
    if centers is None or sigmas is None:
        return None
    gaussians = centers.new_empty((blocks.maps, GAUSSIAN.value), dtype=torch.float64)
    depth, height, width = blocks.sizes
    arguments = centers.contiguous(), sigmas.contiguous(), gaussians, *padded_affine(affine)
    sizes = {
        "WIDTH": width,
        "HEIGHT": height,
        "DEPTH": depth,
        "BLOCK": power_of_two(max(blocks.sizes), 32, 256),
    }
    launch(
        _place_gaussians, blocks.maps, *arguments, AXES=blocks.ndim, REVERSED=reverse, num_warps=1, **sizes
    )
    return gaussians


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
    softmax = moments_of_maps(Blocks(logits, ndim, heavy=False), betas, beta, None, AXES=0)[:, 0]
    blocks = Blocks(logits, ndim, heavy=True)
    saved = statistics.view(blocks.maps, FIELDS.value)
    saved[:, TOP.value] = softmax[:, 0]
    saved[:, LOG_TOTAL.value] = softmax[:, 1].log()
    gaussians = _gaussians(blocks, affine, reverse, centers, sigmas)
    if gaussians is not None:
        saved[:, TARGET_NORM.value] = gaussians[:, LOG_SUM.value]
    elif target is not None:
        axes = tuple(range(-ndim, 0))
        total = target.sum(axes, dtype=divergence.dtype)
        saved[:, TARGET_NORM.value] = total.masked_fill(
            (target.amin(axes) < 0) | total.isinf(), math.nan
        ).reshape(-1)
    parts = blocks.new(3)
    arguments = gaussians, *blocks.view(target), statistics, parts, None, None, None, None
    blocks.launch(_compare, betas, beta, *arguments, AXES=ndim, KIND=kind)
    sums = parts.sum(1)
    divergence.view(-1).copy_(sums[:, 0])
    saved[:, EXPECTED_BY_P.value :] = sums[:, 1:]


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
    grad_target: Tensor | None,
    grad_small: Tensor | None,
) -> None:
    blocks = Blocks(logits, ndim, heavy=True)
    parts = None if grad_small is None else blocks.new(2 + ndim).zero_()
    given = (
        _gaussians(blocks, affine, reverse, centers, sigmas),
        *blocks.view(target),
        statistics,
        parts,
        upstream,
    )
    with blocks.output(grad_logits) as gradient:
        blocks.launch(_compare, betas, beta, *given, *gradient, grad_target, AXES=ndim, KIND=kind)
    if grad_small is not None and parts is not None:
        sums, small = parts.sum(1), grad_small.view(blocks.maps, 2 + ndim)
        small[:, :2] = sums[:, :2]
        for axis, scale in enumerate(affine[::2]):
            small[:, -1 - axis if reverse else 2 + axis] = sums[:, 2 + axis] * (1 / scale if scale else 0)
