"""Integral regression: the expected position under a heatmap."""

from collections.abc import Sequence

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Spec, Tensors
from geomops.common.heatmap import (
    SoftArgmaxArguments,
    batch_and_dtype,
    check_soft_argmax,
    heatmap_arguments,
    soft_argmax_arguments,
)
from geomops.kernels.heatmap.layouts import MEAN_RECORD, OPTIONS_RECORD
from geomops.prepared.grid import Grid
from geomops.reference.heatmap.soft_argmax import formula

from .base import HeatmapOp


class _SoftArgmax(HeatmapOp[SoftArgmaxArguments]):
    name = "soft_argmax"
    Arguments = SoftArgmaxArguments
    kernel = native.Kernel(name, triton="heatmap.soft_argmax")
    backward_kernel = native.Kernel(f"{name}_backward", triton="heatmap.soft_argmax")
    differentiable = batched = ("logits", "betas")

    def describe(self, a: SoftArgmaxArguments) -> Sequence[Spec]:
        check_soft_argmax(a)
        batch, dtype = batch_and_dtype(a)
        record = OPTIONS_RECORD if a.debias or a.window or not a.from_logits else MEAN_RECORD
        return ((*batch, a.ndim), dtype), ((*batch, record.size), torch.float64)

    def kernel_inputs(self, a: SoftArgmaxArguments) -> Tensors:
        return *super().kernel_inputs(a), a.from_logits, a.debias, a.window

    def backward(
        self, a: SoftArgmaxArguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        (_, statistics), (grad_mean,), (_, needs_betas) = results, gradients, needs
        found = self.new_gradients(a, (True, needs_betas))
        self.backward_kernel((*self.kernel_inputs(a), *contiguous(statistics, grad_mean)), found)
        return found

    def formula(self, a: SoftArgmaxArguments, intermediates: Tensors) -> Tensors:
        return (formula(a),)


_soft_argmax = _SoftArgmax()


def soft_argmax(
    logits: Tensor,
    ndim: int,
    *,
    beta: float | Tensor = 1.0,
    coords: str | Grid = "pixel",
    debias: bool = False,
    window: int | None = None,
    from_logits: bool = True,
) -> Tensor:
    """Σᵢ pᵢ xᵢ, where p = softmax(beta * logits) over each map, and xᵢ is the position of entry i.

    Args:
        logits: (..., W), (..., H, W) or (..., D, H, W). Entries of -inf are masked.
        ndim: how many of the last axes make one map: 1, 2 or 3.
        beta: a number, or a tensor that broadcasts to the batch shape (...). Larger is sharper.
        coords: where index i of n lies. "pixel" is i; "corners" 2i/(n - 1) - 1, so that the outer pixels are
            at ±1; "centers" (2i + 1)/n - 1, so that their outer edges are; "unit" i/n. A Grid of the maps'
            shape gives the positions of its nodes.
        debias: weigh entry h by max(exp(βh) - exp(βc), 0), with c halfway between the map's mean and
            maximum, so that the background does not pull the result to the centre.
        window: an odd size. Only the box of that size around the first maximum counts.
        from_logits: False takes the maps as non-negative weights, and only normalises them.

    Returns:
        (..., ndim), ordered x, y, z, in at least float32. x runs along W, or along a Grid's first axis.

    >>> logits = torch.tensor([[0.0, 0, 0], [0, 1, 3]]).log()
    >>> geomops.soft_argmax(logits, 2)
    tensor([1.7500, 1.0000])
    """
    maps = heatmap_arguments(logits, ndim, beta, coords)
    position, _ = _soft_argmax(*soft_argmax_arguments(maps, from_logits, debias, window))
    return position
