"""Integral regression: the expected position under a heatmap."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.op import Spec, Tensors
from geomops.prepared.grid import Grid
from geomops.reference.heatmap.soft_argmax import formula

from .common import LONG_RECORD, SHORT_RECORD, HeatmapOp, common_arguments


class _Arguments(NamedTuple):
    logits: Tensor
    ndim: int
    betas: Tensor | None
    beta: float
    coords: str
    grid: list[float]
    from_logits: bool
    debias: bool
    window: int  # 0 for none


class _SoftArgmax(HeatmapOp[_Arguments]):
    name = "soft_argmax"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="heatmap.soft_argmax")
    differentiable = batched = ("logits", "betas")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        batch, dtype = self.batch_and_dtype(a)
        if a.window != 0:
            _check_window(a.window)
        if not a.from_logits and (a.betas is not None or a.beta != 1):
            raise ValueError("beta scales logits, so it cannot be set with from_logits=False")
        record = LONG_RECORD if a.debias or a.window or not a.from_logits else SHORT_RECORD
        return ((*batch, a.ndim), dtype), ((*batch, record), torch.float64)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *super().kernel_inputs(a), a.from_logits, a.debias, a.window

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, (True, needs[1]))
        given = results[1].contiguous(), gradients[0].contiguous()
        native.run("heatmap.soft_argmax", "soft_argmax_backward", *self.kernel_inputs(a), *given, *found)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(*self.formula_arguments(a), a.from_logits, a.debias, a.window),)  # type: ignore[call-arg]


_soft_argmax = _SoftArgmax()


def _check_window(window: int) -> None:
    if not isinstance(window, int) or window < 1 or window % 2 == 0:
        raise ValueError(f"window must be a positive odd integer, got {window!r}")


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
    """Σᵢ pᵢ xᵢ, where p = softmax(beta * logits) over the last `ndim` axes and xᵢ is entry i's position.

    Args:
        logits: (..., W), (..., H, W) or (..., D, H, W). Entries of -inf are masked.
        beta: a number, or a tensor that broadcasts to the batch shape (...).
        coords: "pixel", "corners", "centers", "unit", or the Grid on which the maps lie.
        debias: weigh by max(exp(βh) - exp(βc), 0), with c halfway between the map's mean and maximum.
        window: an odd size. Only the box of that size around the first maximum counts.
        from_logits: False takes the maps as non-negative weights, and only normalises them.

    Returns:
        (..., ndim), ordered x, y, z, in at least float32. x runs along W, or along a Grid's first axis.
    """
    if window is not None:
        _check_window(window)
    common = common_arguments(logits, ndim, beta, coords)
    return _soft_argmax(*common, bool(from_logits), bool(debias), window or 0)[0]
