"""What the heatmap references share. Softmax flattens maps to (..., N)."""

import math

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.heatmap import Heatmaps
from geomops.prepared.coordinates import axis_affine

# From here up, beta times the lowest finite number still has an exponential of zero.
_LEAST_PLAIN_BETA = 1e-20


class Softmax:
    """softmax(beta * logits) over the last `ndim` axes, where -inf is a mask for every beta."""

    def __init__(self, a: Heatmaps) -> None:
        values = a.logits.flatten(-a.ndim).to(accumulation_dtype(a.logits.dtype))
        beta = (values.new_full((), a.beta) if a.betas is None else a.betas).unsqueeze(-1)
        # A negative beta negates the entries instead, so that the masks can be left as they are.
        sign = torch.where(beta < 0, -1, 1)
        self.size = beta * sign
        self.values = torch.where(values == -math.inf, values, values * sign)
        self.first = self.values.argmax(-1, keepdim=True)
        self.top = self.values.gather(-1, self.first)
        # Where the maximum is infinite, the entries that reach it take all the weight, with no gradient.
        self.saturated = self.top.isinf()
        self.masked = (self.values != self.top) & (self.saturated | (self.values == -math.inf))
        self.shifted = torch.where(self.saturated | self.masked, 0, self.values - self.top)
        self.exponents = (self.size * self.shifted).masked_fill(self.masked, -math.inf)


def probabilities(a: Heatmaps) -> Tensor:
    """softmax(beta * logits) in the shape of the logits."""
    values = a.logits.flatten(-a.ndim).to(accumulation_dtype(a.logits.dtype))
    if a.betas is not None or a.beta < _LEAST_PLAIN_BETA:
        return Softmax(a).exponents.softmax(-1).view_as(a.logits)
    # The largest finite numbers act as the infinite ones must, and need none of the masks that slow an export.
    largest = torch.finfo(values.dtype).max
    values = values.clamp(-largest, largest)
    if a.beta != 1:
        values = (values - values.detach().amax(-1, keepdim=True)) * a.beta
    return values.softmax(-1).view_as(a.logits)


def axis_indices(a: Heatmaps) -> list[Tensor]:
    """The indices along each axis, the last first, shaped to broadcast over a map."""
    dtype, device = accumulation_dtype(a.logits.dtype), a.logits.device
    sizes = a.logits.shape[-a.ndim :][::-1]
    return [torch.arange(n, dtype=dtype, device=device).view(n, *[1] * axis) for axis, n in enumerate(sizes)]


def over_maps(a: Heatmaps, per_map: Tensor) -> Tensor:
    """One number per map, shaped to broadcast over the maps."""
    return per_map[(..., *[None] * a.ndim)]


def expectation(a: Heatmaps, p: Tensor, values: Tensor, *axes: int) -> Tensor:
    """Σ p · values over each map, for values that vary along these axes only. Axis 0 is the last."""
    # Sums come first, since they are cheap, and autocast and TF32 would round a matmul.
    others = [-1 - axis for axis in range(a.ndim) if axis not in axes]
    marginal = p.sum(others, keepdim=True) if others else p
    return (marginal * values).flatten(-a.ndim).sum(-1)


def mean_indices(a: Heatmaps, p: Tensor) -> list[Tensor]:
    return [expectation(a, p, index, axis) for axis, index in enumerate(axis_indices(a))]


def coordinate_axes(a: Heatmaps) -> list[tuple[int, float, float]]:
    """In the order of `coords`: each coordinate's axis, and the scale and offset that turn an index into it."""
    affine = axis_affine(a.coords, a.grid, a.logits.shape[-a.ndim :])
    axes = list(zip(range(a.ndim), affine[::2], affine[1::2], strict=True))
    return axes[::-1] if a.coords == "grid" else axes


def to_coordinates(a: Heatmaps, indices: list[Tensor]) -> Tensor:
    return torch.stack([indices[axis] * scale + offset for axis, scale, offset in coordinate_axes(a)], dim=-1)


def pixel_axes(a: Heatmaps, points: Tensor) -> list[tuple[Tensor, float, float]]:
    """Per axis, the last first: the points' coordinate over the maps, that of pixel 0, and the pixels per unit."""
    found = {
        axis: (over_maps(a, coordinate), offset, 1 / scale if scale else 0.0)
        for coordinate, (axis, scale, offset) in zip(points.unbind(-1), coordinate_axes(a), strict=True)
    }
    return [found[axis] for axis in range(a.ndim)]
