"""What the heatmap ops share: their first six arguments, checks and gradient buffers.

Each op keeps a float64 record per map for its backward. For soft_argmax and heatmap_moments it holds, with
axes counted from the fastest and in pixels: 0 the maximum, 1 the inverse of the total weight (0 where there
is no gradient), 2-4 the mean, 5 the index of the first maximum, and then either 6-11 the lower triangle of
the covariance, or 6 the maximum less the debias cut, 7 the finite count, and 8-10 the summed offsets from
the mean of the entries above the cut.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.broadcasting import expand_to
from geomops._runtime.checks import check_exact, check_floating, check_option
from geomops._runtime.dtypes import accumulation_dtype, as_dtype
from geomops._runtime.layout import as_contiguous, scalar_to
from geomops._runtime.op import A, Op, Tensors
from geomops.prepared.coordinates import CONVENTIONS, axis_affine, flatten_coords
from geomops.prepared.grid import Grid

SHORT_RECORD, LONG_RECORD = 5, 12
_SCATTERED_STRIDE = 8


def check_maps(logits: Tensor, ndim: int) -> None:
    check_floating("logits", logits)
    if not isinstance(ndim, int) or not 1 <= ndim <= 3:
        raise ValueError(f"ndim must be 1, 2 or 3, got {ndim!r}")
    shape = logits.shape
    if len(shape) < ndim:
        raise ValueError(f"logits must have at least ndim={ndim} dimensions, got shape {tuple(shape)}")
    if logits.numel() == 0 and any(n == 0 for n in shape[-ndim:]):
        raise ValueError(f"logits must not hold empty maps, got shape {tuple(shape)} with ndim={ndim}")


def per_map(name: str, value: Tensor, logits: Tensor, ndim: int, *trailing: int) -> Tensor:
    """A tensor that broadcasts over the maps, as the ops take it."""
    check_floating(name, value)
    if value.dim() == 0 and value.is_cpu:
        value = scalar_to(value, logits.device)
    return expand_to(
        name, as_dtype(value, accumulation_dtype(logits.dtype)), (*logits.shape[:-ndim], *trailing)
    )


def common_arguments(logits: Tensor, ndim: int, beta: float | Tensor, coords: str | Grid) -> tuple[Any, ...]:
    """logits, ndim, betas, beta, coords, grid."""
    check_maps(logits, ndim)
    name, grid = (coords, ()) if coords in CONVENTIONS else flatten_coords(coords, logits.shape[-ndim:])
    if isinstance(beta, Tensor):
        return logits, ndim, per_map("beta", beta, logits, ndim), 1.0, name, grid
    return logits, ndim, None, float(beta), name, grid


def _is_scattered(maps: Tensor) -> bool:
    """Whether each entry of a row would cost a cache line, and most of that line go to waste."""
    if maps.stride(-1) < _SCATTERED_STRIDE:
        return False
    return maps.dim() < 3 or maps.stride(1) != 1 or maps.stride(-1) != maps.shape[1]


def readable_maps(maps: Tensor | None) -> Tensor | None:
    return as_contiguous(maps) if maps is not None and maps.is_cpu and _is_scattered(maps) else maps


class HeatmapOp(Op[A]):
    intermediates = ("statistics",)

    def batch_and_dtype(self, a: Any) -> tuple[Sequence[int], torch.dtype]:
        check_maps(a.logits, a.ndim)
        if a.coords != "grid" or len(a.grid) != 2 * a.ndim:
            check_option("coords", a.coords, CONVENTIONS)
        if not -math.inf < a.beta < math.inf:
            raise ValueError(f"beta must be finite, got {a.beta}")
        batch, dtype = a.logits.shape[: -a.ndim], accumulation_dtype(a.logits.dtype)
        check_exact("betas", a.betas, dtype, *batch)
        return batch, dtype

    def kernel_inputs(self, a: Any) -> Tensors:
        affine = axis_affine(a.coords, a.grid, a.logits.shape[-a.ndim :])
        return readable_maps(a.logits), a.betas, a.beta, a.ndim, affine, a.coords == "grid"

    def formula_arguments(self, a: Any) -> tuple[Any, ...]:
        return a.logits, a.ndim, a.beta if a.betas is None else a.betas, a.coords, a.grid

    def new_gradient(self, name: str, tensor: Tensor) -> Tensor:
        # Channels-last logits get a channels-last gradient.
        keeps_layout = name == "logits" and not _is_scattered(tensor)
        return torch.empty_like(tensor) if keeps_layout else super().new_gradient(name, tensor)
