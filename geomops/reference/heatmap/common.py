"""What the heatmap references share. Maps are flattened to (..., N)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime.dtypes import accumulation_dtype
from geomops.prepared.coordinates import axis_affine


class Softmax:
    """softmax(beta * logits) over the last `ndim` axes, where -inf is a mask for every beta."""

    def __init__(self, logits: Tensor, ndim: int, beta: float | Tensor) -> None:
        self.sizes = logits.shape[-ndim:]
        values = logits.flatten(-ndim).to(accumulation_dtype(logits.dtype))
        beta = (beta.to(values.dtype) if isinstance(beta, Tensor) else values.new_full((), beta)).unsqueeze(
            -1
        )
        sign = torch.where(beta < 0, -1, 1)
        self.size = beta * sign
        self.values = torch.where(values == -math.inf, values, values * sign)
        self.first = self.values.argmax(-1, keepdim=True)
        self.top = self.values.gather(-1, self.first)
        # Where the maximum is infinite, the entries that reach it share all the weight, with no gradient.
        self.saturated = self.top.isinf()
        self.masked = torch.where(self.saturated, self.values != self.top, self.values == -math.inf)
        self.shifted = torch.where(self.saturated | self.masked, 0, self.values - self.top)
        self.exponents = (self.size * self.shifted).masked_fill(self.masked, -math.inf)

    def indices(self) -> Tensor:
        """(N, ndim), the last axis first."""
        axes = [torch.arange(n, dtype=self.values.dtype, device=self.values.device) for n in self.sizes]
        return torch.stack(torch.meshgrid(axes, indexing="ij")[::-1], dim=-1).flatten(0, -2)


def to_coordinates(indices: Tensor, coords: str, grid: Sequence[float], sizes: Sequence[int]) -> Tensor:
    affine = axis_affine(coords, grid, sizes)
    axes = [index * affine[2 * i] + affine[2 * i + 1] for i, index in enumerate(indices.unbind(-1))]
    return torch.stack(axes[::-1] if coords == "grid" else axes, dim=-1)


def expectation(probabilities: Tensor, values: Tensor) -> Tensor:
    """(..., N) and (..., N, K) to (..., K). Not a matmul, which autocast and TF32 would round."""
    return (probabilities.unsqueeze(-1) * values).sum(-2)
