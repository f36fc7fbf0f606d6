"""The mean, spread and confidence of a heatmap."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Spec, Tensors
from geomops.common.heatmap import HeatmapMoments
from geomops.prepared.grid import Grid
from geomops.reference.heatmap.heatmap_moments import formula

from .common import LONG_RECORD, HeatmapOp, common_arguments


class _Arguments(NamedTuple):
    logits: Tensor
    ndim: int
    betas: Tensor | None
    beta: float
    coords: str
    grid: list[float]


class _HeatmapMoments(HeatmapOp[_Arguments]):
    name = "heatmap_moments"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="heatmap.soft_argmax")
    outputs = HeatmapMoments._fields
    differentiable = batched = ("logits", "betas")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        batch, dtype = self.batch_and_dtype(a)
        shapes = (*batch, a.ndim), (*batch, a.ndim, a.ndim), batch, batch
        return *[(shape, dtype) for shape in shapes], ((*batch, LONG_RECORD), torch.float64)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, (True, needs[1]))
        given = contiguous(results[-1], *gradients)
        native.run("heatmap.soft_argmax", "heatmap_moments_backward", *self.kernel_inputs(a), *given, *found)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return formula(*self.formula_arguments(a))


_heatmap_moments = _HeatmapMoments()


def heatmap_moments(
    logits: Tensor, ndim: int, *, beta: float | Tensor = 1.0, coords: str | Grid = "pixel"
) -> HeatmapMoments:
    """The mean, covariance, largest probability and log-sum-exp of softmax(beta * logits), from one pass.

    The arguments are those of `soft_argmax`. The mean and covariance are in the units of `coords`.
    """
    return HeatmapMoments(*_heatmap_moments(*common_arguments(logits, ndim, beta, coords))[:4])
