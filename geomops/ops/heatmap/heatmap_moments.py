"""The mean, spread and peak of a heatmap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Spec, Tensors
from geomops.common.heatmap import (
    HeatmapMoments,
    Heatmaps,
    batch_and_dtype,
    check_heatmaps,
    heatmap_arguments,
)
from geomops.kernels.heatmap.layouts import MOMENTS_RECORD
from geomops.prepared.grid import Grid
from geomops.reference.heatmap.heatmap_moments import formula

from .base import HeatmapOp


class _HeatmapMoments(HeatmapOp[Heatmaps]):
    name = "heatmap_moments"
    Arguments = Heatmaps
    kernel = native.Kernel(name, triton="heatmap.soft_argmax")
    backward_kernel = native.Kernel(f"{name}_backward", triton="heatmap.soft_argmax")
    outputs = HeatmapMoments._fields
    differentiable = batched = ("logits", "betas")

    def describe(self, a: Heatmaps) -> Sequence[Spec]:
        check_heatmaps(a)
        batch, dtype = batch_and_dtype(a)
        shapes = (*batch, a.ndim), (*batch, a.ndim, a.ndim), batch, batch
        return *[(shape, dtype) for shape in shapes], ((*batch, MOMENTS_RECORD.size), torch.float64)

    def backward(self, a: Heatmaps, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (*_, statistics), (_, needs_betas) = results, needs
        found = self.new_gradients(a, (True, needs_betas))
        self.backward_kernel((*self.kernel_inputs(a), *contiguous(statistics, *gradients)), found)
        return found

    def formula(self, a: Heatmaps, intermediates: Tensors) -> Tensors:
        return formula(a)


_heatmap_moments = _HeatmapMoments()


def heatmap_moments(
    logits: Tensor, ndim: int, *, beta: float | Tensor = 1.0, coords: str | Grid = "pixel"
) -> HeatmapMoments:
    """The mean μ = Σᵢ pᵢ xᵢ, the covariance Σᵢ pᵢ (xᵢ - μ)(xᵢ - μ)ᵀ and more, for p = softmax(beta * logits).

    Args:
        logits: (..., W), (..., H, W) or (..., D, H, W). Entries of -inf are masked.
        ndim: how many of the last axes make one map: 1, 2 or 3.
        beta: a number, or a tensor that broadcasts to the batch shape (...).
        coords: the units of the positions xᵢ, as in `soft_argmax`.

    Returns:
        A HeatmapMoments, in at least float32, from one read of the maps.

    >>> moments = geomops.heatmap_moments(torch.tensor([1.0, 2, 1]).log(), 1)
    >>> moments.mean, moments.covariance, moments.peak
    (tensor([1.]), tensor([[0.5000]]), tensor(0.5000))
    """
    mean, covariance, peak, logsumexp, _ = _heatmap_moments(*heatmap_arguments(logits, ndim, beta, coords))
    return HeatmapMoments(mean, covariance, peak, logsumexp)
