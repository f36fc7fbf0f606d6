"""How far a heatmap is from a target distribution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import expand_to
from geomops._runtime.checks import check_exact, check_floating, check_option, check_shape
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Spec, Tensors
from geomops.prepared.grid import Grid
from geomops.reference.heatmap.heatmap_divergence import formula

from .common import HeatmapOp, common_arguments, per_map, readable_maps

_KINDS = ("js", "kl", "mse")
_RECORD = 5  # The maximum, log total weight and target norm, and the two expected derivatives.
_EITHER = "heatmap_divergence takes either centers, sigma and coords, or target and ndim"


class _Arguments(NamedTuple):
    logits: Tensor
    ndim: int
    betas: Tensor | None
    beta: float
    coords: str
    grid: list[float]
    centers: Tensor | None
    sigma: Tensor | None
    target: Tensor | None
    kind: str


class _HeatmapDivergence(HeatmapOp[_Arguments]):
    name = "heatmap_divergence"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="heatmap.heatmap_divergence")
    differentiable = batched = ("logits", "betas", "centers", "sigma", "target")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        batch, dtype = self.batch_and_dtype(a)
        check_option("kind", a.kind, _KINDS)
        if not (a.centers is None) == (a.sigma is None) == (a.target is not None):
            raise TypeError(_EITHER)
        check_exact("centers", a.centers, dtype, *batch, a.ndim)
        check_exact("sigma", a.sigma, dtype, *batch)
        if a.target is not None:
            check_exact(
                "target",
                a.target,
                a.target.dtype if _computed_in(a.target, dtype) else dtype,
                *a.logits.shape,
            )
        return (batch, dtype), ((*batch, _RECORD), torch.float64)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *super().kernel_inputs(a), a.centers, a.sigma, readable_maps(a.target), _KINDS.index(a.kind)

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        statistics, upstream = contiguous(results[1], gradients[0])
        by_logits = self.new_gradient("logits", a.logits)
        by_target = self.new_gradient("target", a.target) if a.target is not None and needs[4] else None
        small = upstream.new_empty((*upstream.shape, 2 + a.ndim)) if any(needs[1:4]) else None
        arguments = *self.kernel_inputs(a), statistics, upstream, by_logits, by_target, small
        native.run("heatmap.heatmap_divergence", "heatmap_divergence_backward", *arguments)
        if small is None:
            return by_logits, None, None, None, by_target
        parts = small[..., 0], small[..., 2:], small[..., 1]
        return by_logits, *(part.clone(memory_format=torch.contiguous_format) for part in parts), by_target

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (formula(*self.formula_arguments(a), a.centers, a.sigma, a.target, a.kind),)  # type: ignore[call-arg]


_heatmap_divergence = _HeatmapDivergence()


def _computed_in(target: Tensor, dtype: torch.dtype) -> bool:
    check_floating("target", target)
    return accumulation_dtype(target.dtype) == dtype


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
        logits: (..., W), (..., H, W) or (..., D, H, W).
        centers: (..., ndim), the Gaussian's centre in the units of `coords`, which is then required.
        sigma: its standard deviation in pixels: a number, or a tensor that broadcasts to (...).
        kind: "js" (Jensen-Shannon), "kl" (Σ p log(p / q)) or "mse" (Σ (p - q)²).
        target: non-negative maps to use in place of a Gaussian. `ndim` is then required.

    Returns:
        (...), one value per map.
    """
    if target is not None:
        if ndim is None or centers is not None or sigma is not None:
            raise TypeError(_EITHER)
        common = common_arguments(logits, ndim, beta, "pixel")
        dtype = accumulation_dtype(logits.dtype)
        target = expand_to(
            "target", target if _computed_in(target, dtype) else target.to(dtype), logits.shape
        )
        return _heatmap_divergence(*common, None, None, target, kind)[0]
    if centers is None or sigma is None or coords is None:
        raise TypeError(_EITHER)
    check_floating("centers", centers)
    check_shape("centers", centers, ..., "ndim" if ndim is None else ndim)
    ndim = int(centers.shape[-1])
    if not 1 <= ndim <= 3:
        raise ValueError(
            f"centers must have 1, 2 or 3 coordinates on its last axis, got {tuple(centers.shape)}"
        )
    common = common_arguments(logits, ndim, beta, coords)
    if not isinstance(sigma, Tensor):
        if not 0 < sigma < math.inf:
            raise ValueError(f"sigma must be positive and finite, got {sigma}")
        sigma = logits.new_full((), sigma, dtype=accumulation_dtype(logits.dtype))
    gaussian = per_map("centers", centers, logits, ndim, ndim), per_map("sigma", sigma, logits, ndim)
    return _heatmap_divergence(*common, *gaussian, None, kind)[0]
