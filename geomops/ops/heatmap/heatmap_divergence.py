"""How far a heatmap is from a target distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Spec, Tensors
from geomops.common.heatmap import (
    DIVERGENCES,
    DivergenceArguments,
    batch_and_dtype,
    check_divergence,
    divergence_arguments,
)
from geomops.kernels.heatmap.layouts import DIVERGENCE_RECORD
from geomops.prepared.grid import Grid
from geomops.reference.heatmap.heatmap_divergence import formula

from .base import HeatmapOp, readable_maps


class _HeatmapDivergence(HeatmapOp[DivergenceArguments]):
    name = "heatmap_divergence"
    Arguments = DivergenceArguments
    kernel = native.Kernel(name, triton="heatmap.heatmap_divergence")
    backward_kernel = native.Kernel(f"{name}_backward", triton="heatmap.heatmap_divergence")
    differentiable = batched = ("logits", "betas", "centers", "sigma", "target")

    def describe(self, a: DivergenceArguments) -> Sequence[Spec]:
        check_divergence(a)
        batch, dtype = batch_and_dtype(a)
        return (batch, dtype), ((*batch, DIVERGENCE_RECORD.size), torch.float64)

    def kernel_inputs(self, a: DivergenceArguments) -> Tensors:
        kind = DIVERGENCES.index(a.kind)
        return *super().kernel_inputs(a), a.centers, a.sigma, readable_maps(a.target), kind

    def backward(
        self, a: DivergenceArguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        (_, statistics), (upstream,), (_, *needs_others) = results, gradients, needs
        found = self.new_gradients(a, (True, *needs_others))
        self.backward_kernel((*self.kernel_inputs(a), *contiguous(statistics, upstream)), found)
        return found

    def formula(self, a: DivergenceArguments, intermediates: Tensors) -> Tensors:
        return (formula(a),)


_heatmap_divergence = _HeatmapDivergence()


def heatmap_divergence(
    logits: Tensor,
    centers: Tensor | None = None,
    sigma: float | Tensor | None = None,
    *,
    coords: str | Grid | None = None,
    kind: str = "js",
    beta: float | Tensor = 1.0,
    target: Tensor | None = None,
    ndim: int | None = None,
) -> Tensor:
    """The divergence of p = softmax(beta * logits) from q, a Gaussian or `target`, normalised on the grid.

    Args:
        logits: (..., W), (..., H, W) or (..., D, H, W). Entries of -inf are masked.
        centers: (..., ndim), the Gaussian's centre, ordered x, y, z.
        sigma: its standard deviation in pixels: a number, or a tensor that broadcasts to (...).
        coords: the units of `centers`, as in `soft_argmax`. A Gaussian requires it.
        kind: "js" is ½ KL(p‖m) + ½ KL(q‖m) with m = (p + q)/2; "kl" is Σ p log(p/q); "mse" is Σ (p - q)².
        beta: a number, or a tensor that broadcasts to the batch shape (...).
        target: non-negative maps that broadcast to `logits`, to use in place of a Gaussian.
        ndim: how many of the last axes make one map. A target requires it.

    Returns:
        (...), one value per map, in at least float32.

    >>> geomops.heatmap_divergence(torch.zeros(2), target=torch.tensor([0.0, 3]), ndim=1, kind="mse")
    tensor(0.5000)
    >>> geomops.heatmap_divergence(torch.randn(8, 17, 64, 48), torch.zeros(2), 1.5, coords="centers").shape
    torch.Size([8, 17])
    """
    arguments = divergence_arguments(logits, centers, sigma, coords, kind, beta, target, ndim)
    divergence, _ = _heatmap_divergence(*arguments)
    return divergence
