"""The probability that a heatmap puts near an estimate."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Spec, Tensors
from geomops.common.heatmap import (
    ConfidenceArguments,
    batch_and_dtype,
    check_confidence,
    confidence_arguments,
)
from geomops.kernels.heatmap.layouts import CONFIDENCE_RECORD
from geomops.prepared.grid import Grid
from geomops.reference.heatmap.heatmap_confidence import formula

from .base import HeatmapOp


class _HeatmapConfidence(HeatmapOp[ConfidenceArguments]):
    name = "heatmap_confidence"
    Arguments = ConfidenceArguments
    kernel = native.Kernel(name, triton="heatmap.heatmap_confidence")
    backward_kernel = native.Kernel(f"{name}_backward", triton="heatmap.heatmap_confidence")
    differentiable = batched = ("logits", "betas", "positions", "radius")

    def describe(self, a: ConfidenceArguments) -> Sequence[Spec]:
        check_confidence(a)
        batch, dtype = batch_and_dtype(a)
        return (batch, dtype), ((*batch, CONFIDENCE_RECORD.size), torch.float64)

    def kernel_inputs(self, a: ConfidenceArguments) -> Tensors:
        return *super().kernel_inputs(a), a.positions, a.radius

    def backward(
        self, a: ConfidenceArguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        (_, statistics), (upstream,), (_, *needs_others) = results, gradients, needs
        by_logits, by_betas, by_positions, by_radius = found = self.new_gradients(a, (True, *needs_others))
        self.backward_kernel(
            (*self.kernel_inputs(a), *contiguous(statistics, upstream)), (by_logits, by_betas)
        )
        # The sum over whole pixels is a step function of the ball's position and size.
        for gradient in by_positions, by_radius:
            if gradient is not None:
                gradient.zero_()
        return found

    def formula(self, a: ConfidenceArguments, intermediates: Tensors) -> Tensors:
        return (formula(a),)


_heatmap_confidence = _HeatmapConfidence()


def heatmap_confidence(
    logits: Tensor,
    positions: Tensor,
    radius: float | Tensor,
    *,
    coords: str | Grid,
    beta: float | Tensor = 1.0,
) -> Tensor:
    """Σ pᵢ over the entries i at most `radius` pixels from a position, where p = softmax(beta * logits).

    Args:
        logits: (..., W), (..., H, W) or (..., D, H, W). Entries of -inf are masked.
        positions: (..., ndim), ordered x, y, z, as from `soft_argmax`. Its last size says how many axes make
            one map, and the others broadcast to the batch shape (...).
        radius: a Euclidean distance in pixels: a number, or a tensor that broadcasts to (...).
        coords: the units of `positions`, as in `soft_argmax`.
        beta: a number, or a tensor that broadcasts to (...).

    Returns:
        (...), from 0 to 1, in at least float32. Its derivatives by `positions` and `radius` are zero.

    >>> logits = torch.tensor([1.0, 1, 5, 2, 1]).log()
    >>> geomops.heatmap_confidence(logits, geomops.soft_argmax(logits, 1), 1.0, coords="pixel")
    tensor(0.7000)
    """
    confidence, _ = _heatmap_confidence(*confidence_arguments(logits, positions, radius, coords, beta))
    return confidence
