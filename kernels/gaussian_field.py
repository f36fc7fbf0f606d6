"""A weighted sum of Gaussians exp(-|A (x - mean)|² / 2).

Points and Gaussians are sorted along a Morton curve and cut into blocks, and blocks into groups. A program
owns one block of one kind, and visits only the groups and blocks of the other whose boxes meet its own.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, launch

POINTS, GAUSSIANS, GROUP = map(tl.constexpr, (64, 16, 32))
_SORTED_FROM = 2**24  # Fewer pairs cost less than a sort.
_PROGRAMS_WANTED = 2048


@triton.jit
def _meets(box: tl.tensor, other: tl.tensor, AXES: tl.constexpr) -> tl.tensor:
    """A box is its lower corner and then its upper one. NaN meets everything."""
    apart = tl.full((), 0, tl.int1)
    for axis in tl.static_range(AXES):
        apart |= (tl.load(box + axis) > tl.load(other + AXES + axis)) | (
            tl.load(other + axis) > tl.load(box + AXES + axis)
        )
    return ~apart


@triton.jit
def _offset(points: tl.tensor, means: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.load(points + AXIS)[:, None] - tl.load(means + AXIS)[None, :]


@triton.jit
def _whitened(
    points: tl.tensor, means: tl.tensor, factors: tl.tensor, ROW: tl.constexpr, AXES: tl.constexpr
) -> tl.tensor:
    total = tl.load(factors + ROW * AXES)[None, :] * _offset(points, means, 0)
    for j in tl.static_range(1, AXES):
        total += tl.load(factors + ROW * AXES + j)[None, :] * _offset(points, means, j)
    return total


@triton.jit
def _pairs(
    points: tl.tensor,
    means: tl.tensor,
    factors: tl.tensor,
    weights: tl.tensor,
    upstream: tl.tensor,
    own_boxes: tl.tensor,
    boxes: tl.tensor,
    group_boxes: tl.tensor,
    out: tl.tensor,
    own_blocks: tl.tensor,
    other_blocks: tl.tensor,
    splits: tl.tensor,
    AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    BY_GAUSSIANS: tl.constexpr,
) -> None:
    """For a block of points, the field or (with `upstream`) its gradient; for one of Gaussians, their moments.

    All arrays are padded to whole blocks. The moments are those of csrc/gaussian_field/cpu.cpp.
    """
    OWN: tl.constexpr = GAUSSIANS if BY_GAUSSIANS else POINTS
    own = tl.program_id(0).to(tl.int64) // splits
    item, groups, column = own // own_blocks, tl.cdiv(other_blocks, GROUP), tl.arange(0, COLUMNS)[None, :]
    box = own_boxes + own * 2 * AXES
    # The field sums across lanes only once, at the end.
    total = tl.zeros((OWN, GAUSSIANS if upstream is None else COLUMNS), points.dtype.element_ty)
    for group in range(tl.program_id(0) % splits, groups, splits):
        if _meets(box, group_boxes + (item * groups + group) * 2 * AXES, AXES):
            for block in range(group * GROUP, tl.minimum(group * GROUP + GROUP, other_blocks)):
                other = item * other_blocks + block
                if _meets(box, boxes + other * 2 * AXES, AXES):
                    p = (other if BY_GAUSSIANS else own) * POINTS + tl.arange(0, POINTS)
                    g = (own if BY_GAUSSIANS else other) * GAUSSIANS + tl.arange(0, GAUSSIANS)
                    at, mean, factor = points + p * AXES, means + g * AXES, factors + g * AXES * AXES
                    square = tl.zeros((POINTS, GAUSSIANS), points.dtype.element_ty)
                    for i in tl.static_range(AXES):
                        whitened = _whitened(at, mean, factor, i, AXES)
                        square += whitened * whitened
                    share = tl.exp(-square / 2)
                    if upstream is not None:
                        share *= tl.load(upstream + p)[:, None]
                    if not BY_GAUSSIANS:
                        share *= tl.load(weights + g)[None, :]
                    if upstream is None:
                        total += share
                    else:
                        if BY_GAUSSIANS:
                            total += tl.where(column == 0, tl.sum(share, axis=0)[:, None], 0)
                        for i in tl.static_range(AXES):
                            pull = share * _whitened(at, mean, factor, i, AXES)
                            if BY_GAUSSIANS:
                                total += tl.where(column == 1 + i, tl.sum(pull, axis=0)[:, None], 0)
                            for j in tl.static_range(AXES):
                                if BY_GAUSSIANS:
                                    moment = tl.sum(pull * _offset(at, mean, j), axis=0)
                                    total += tl.where(column == 1 + AXES + i * AXES + j, moment[:, None], 0)
                                else:
                                    slope = tl.sum(pull * tl.load(factor + i * AXES + j)[None, :], axis=1)
                                    total -= tl.where(column == j, slope[:, None], 0)
    row = tl.program_id(0).to(tl.int64) * OWN + tl.arange(0, OWN)
    if upstream is None:
        tl.store(out + row, tl.sum(total, axis=1))
    else:
        tl.store(out + row[:, None] * COLUMNS + column, total)


def _order(positions: Tensor, block: int, sort: bool) -> Tensor:
    """(items, padded count) indices of (items, count, axes) positions. The padding repeats the last."""
    items, count, axes = positions.shape
    slots = torch.arange(ceil_div(count, block) * block, device=positions.device).clamp_max(count - 1)
    if not sort:
        return slots.expand(items, -1)
    finite = positions.nan_to_num(0, 0, 0)
    low, high = finite.aminmax(dim=1, keepdim=True)
    cells = ((finite - low) * (1023 / (high - low).amax(-1, keepdim=True))).nan_to_num(0, 0, 0).int()
    for shift, mask in (16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249):
        cells = (cells | cells << shift) & mask
    keys = (cells << torch.arange(axes, device=cells.device, dtype=torch.int32)).sum(-1, dtype=torch.int32)
    return keys.argsort(dim=1, stable=True)[:, slots]


def _take(values: Tensor, order: Tensor) -> Tensor:
    return values.take_along_dim(order.unsqueeze(-1), dim=1).contiguous()


def _boxes(low: Tensor, high: Tensor, size: int) -> Tensor:
    """The boxes of runs of `size` boxes."""
    slots = (
        torch.arange(ceil_div(low.shape[1], size) * size, device=low.device)
        .clamp_max(low.shape[1] - 1)
        .view(-1, size)
    )
    return torch.cat([low[:, slots].amin(2), high[:, slots].amax(2)], dim=-1).contiguous()


def _half_extents(factors: Tensor, axes: int, cutoff_square: float) -> Tensor:
    """Of the ellipsoids |A offset|² = cutoff_square. The cofactors of A are its inverse times its determinant."""
    rows = factors.unflatten(-1, (axes, axes)).double()
    if axes == 2:
        cofactors, determinant = (
            rows.flip(-1),
            rows[..., 0, 0] * rows[..., 1, 1] - rows[..., 0, 1] * rows[..., 1, 0],
        )
    else:
        cofactors = torch.linalg.cross(rows.roll(-1, -2), rows.roll(1, -2))
        determinant = (cofactors[..., 0, :] * rows[..., 0, :]).sum(-1)
    return (cofactors.norm(dim=-2) * math.sqrt(cutoff_square) / determinant.abs().unsqueeze(-1)).to(
        factors.dtype
    )


class _Sorted:
    def __init__(
        self, points: Tensor, means: Tensor, factors: Tensor, weights: Tensor, cutoff_square: float
    ) -> None:
        self.items, (point_count, self.axes), count = (
            math.prod(points.shape[:-2]),
            points.shape[-2:],
            means.shape[-2],
        )
        points, sort = points.reshape(self.items, -1, self.axes), point_count * count >= _SORTED_FROM
        self.defined = points.isfinite().all(-1, keepdim=True)
        self.point_order = _order(points, POINTS.value, sort)
        self.order = _order(means.reshape(self.items, count, -1), GAUSSIANS.value, sort)
        self.points = _take(points.nan_to_num(0, 0, 0), self.point_order)
        self.means, self.factors, self.weights = (
            _take(x.reshape(self.items, count, -1), self.order) for x in (means, factors, weights)
        )
        self.weights[:, count:] = 0
        half = _half_extents(self.factors, self.axes, cutoff_square) + 0 * self.weights
        self.point_boxes = _boxes(self.points, self.points, POINTS.value)
        self.boxes = _boxes(self.means - half, self.means + half, GAUSSIANS.value)

    def sum_pairs(self, upstream: Tensor | None, out: Tensor, by_gaussians: bool) -> None:
        own, other = (self.boxes, self.point_boxes) if by_gaussians else (self.point_boxes, self.boxes)
        order = self.order if by_gaussians else self.point_order
        groups = _boxes(other[..., : self.axes], other[..., self.axes :], GROUP.value)
        blocks, width = self.items * own.shape[1], 1 if upstream is None else out.shape[-1]
        splits, columns = (
            min(ceil_div(_PROGRAMS_WANTED, blocks), groups.shape[1]),
            1 << (width - 1).bit_length(),
        )
        parts = out.new_empty((self.items, own.shape[1], splits, order.shape[1] // own.shape[1], columns))
        arguments: Any = (
            self.points,
            self.means,
            self.factors,
            self.weights,
            upstream,
            own,
            other,
            groups,
            parts,
        )
        sizes = {"AXES": self.axes, "COLUMNS": columns, "BY_GAUSSIANS": by_gaussians, "maxnreg": 255}
        launch(_pairs, blocks * splits, *arguments, own.shape[1], other.shape[1], splits, **sizes)
        rows = out.view(self.items, -1, width)
        count = rows.shape[1]
        rows.scatter_(
            1, order[:, :count, None].expand_as(rows), parts.sum(2).flatten(1, 2)[:, :count, :width]
        )
        if not by_gaussians:
            rows.masked_fill_(~self.defined, math.nan)


def _in_full(means: Tensor, factors: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scales become matrices, and absent weights ones."""
    matrices = torch.diag_embed(1 / factors) if factors.dim() == means.dim() else factors
    return matrices, means.new_ones(means.shape[:-1]) if weights is None else weights


def gaussian_field(
    points: Tensor, means: Tensor, factors: Tensor, weights: Tensor | None, cutoff_square: float, out: Tensor
) -> None:
    if points.numel() == 0 or means.numel() == 0:
        out.copy_(0 * points.sum(-1))
        return
    pairs = _Sorted(points, means, *_in_full(means, factors, weights), cutoff_square)
    pairs.sum_pairs(None, out, by_gaussians=False)


def gaussian_field_backward(
    points: Tensor,
    means: Tensor,
    factors: Tensor,
    weights: Tensor | None,
    cutoff_square: float,
    upstream: Tensor,
    grad_points: Tensor | None,
    grad_means: Tensor | None,
    grad_factors: Tensor | None,
    grad_weights: Tensor | None,
) -> None:
    axes, (matrices, weights) = means.shape[-1], _in_full(means, factors, weights)
    moments = means.new_zeros((*means.shape[:-1], 1 + axes + axes * axes))
    if points.numel() and means.numel():
        pairs = _Sorted(points, means, matrices, weights, cutoff_square)
        by_value = _take(upstream.view(pairs.items, -1, 1).masked_fill(~pairs.defined, 0), pairs.point_order)
        by_value[:, points.shape[-2] :] = 0
        pairs.sum_pairs(by_value, moments, by_gaussians=True)
        if grad_points is not None:
            pairs.sum_pairs(by_value, grad_points, by_gaussians=False)
    elif grad_points is not None:
        grad_points.copy_(0 * points)
    first, second = (moments[..., 1:] * weights.unsqueeze(-1)).split([axes, axes * axes], dim=-1)
    if grad_weights is not None:
        grad_weights.copy_(moments[..., 0])
    if grad_means is not None:
        torch.sum(matrices * first.unsqueeze(-1), -2, out=grad_means)
    if grad_factors is not None and matrices is factors:
        torch.neg(second.unflatten(-1, (axes, axes)), out=grad_factors)
    elif grad_factors is not None:
        torch.div(second[..., :: axes + 1] / factors, factors, out=grad_factors)
