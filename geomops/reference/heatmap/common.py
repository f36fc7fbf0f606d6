"""What the heatmap references share. Maps are flattened to (..., N)."""

import math

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.common.heatmap import Heatmaps
from geomops.prepared.coordinates import axis_affine


class Softmax:
    """softmax(beta * logits) over the last `ndim` axes, where -inf is a mask for every beta."""

    def __init__(self, a: Heatmaps) -> None:
        self.sizes = a.logits.shape[-a.ndim :]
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
        self.masked = torch.where(self.saturated, self.values != self.top, self.values == -math.inf)
        self.shifted = torch.where(self.saturated | self.masked, 0, self.values - self.top)
        self.exponents = (self.size * self.shifted).masked_fill(self.masked, -math.inf)

    def indices(self) -> Tensor:
        """(N, ndim), the last axis first."""
        axes = [torch.arange(n, dtype=self.values.dtype, device=self.values.device) for n in self.sizes]
        return torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], dim=-1).flatten(0, -2)


def to_coordinates(a: Heatmaps, indices: Tensor) -> Tensor:
    """(N, ndim) indices as positions in the units and the axis order of `coords`."""
    affine = axis_affine(a.coords, a.grid, a.logits.shape[-a.ndim :])
    axes = [index * affine[2 * i] + affine[2 * i + 1] for i, index in enumerate(indices.unbind(-1))]
    return torch.stack(axes[::-1] if a.coords == "grid" else axes, dim=-1)


def pixel_axes(a: Heatmaps, points: Tensor) -> list[tuple[Tensor, float, float]]:
    """Per axis, the last first: the points' (..., 1) coordinate, that of pixel 0, and the pixels per unit."""
    affine = axis_affine(a.coords, a.grid, a.logits.shape[-a.ndim :])
    coordinates = points.split(1, dim=-1)
    ordered = coordinates[::-1] if a.coords == "grid" else coordinates
    return [
        (coordinate, offset, 1 / scale if scale else 0.0)
        for coordinate, scale, offset in zip(ordered, affine[::2], affine[1::2], strict=True)
    ]


def expectation(probabilities: Tensor, values: Tensor) -> Tensor:
    """(..., N) and (..., N, K) to (..., K). Autocast and TF32 would round a matmul."""
    return (probabilities.unsqueeze(-1) * values).sum(-2)
