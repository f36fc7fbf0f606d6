"""What the heatmap ops share: their kernels' first inputs, and the layout of their gradients."""

from typing import TypeVar

import torch
from torch import Tensor

from geomops._runtime.layout import as_contiguous
from geomops._runtime.op import Op, Tensors
from geomops.common.heatmap import Heatmaps
from geomops.prepared.coordinates import axis_affine

H = TypeVar("H", bound=Heatmaps)
_SCATTERED_STRIDE = 8


def _is_scattered(maps: Tensor) -> bool:
    """Whether each entry of a row would cost a cache line, and most of that line go to waste."""
    if maps.stride(-1) < _SCATTERED_STRIDE:
        return False
    return maps.dim() < 3 or maps.stride(1) != 1 or maps.stride(-1) != maps.shape[1]


def readable_maps(maps: Tensor | None) -> Tensor | None:
    return as_contiguous(maps) if maps is not None and maps.is_cpu and _is_scattered(maps) else maps


class HeatmapOp(Op[H]):
    intermediates = ("statistics",)  # One record per map, as in kernels/heatmap/layouts.py.

    def kernel_inputs(self, a: H) -> Tensors:
        affine = axis_affine(a.coords, a.grid, a.logits.shape[-a.ndim :])
        is_reversed = a.coords == "grid"  # A Grid's x runs along the slowest axis.
        return readable_maps(a.logits), a.betas, a.beta, a.ndim, affine, is_reversed

    def new_gradient(self, name: str, tensor: Tensor) -> Tensor:
        # Channels-last logits get a channels-last gradient.
        keeps_layout = name == "logits" and not _is_scattered(tensor)
        return torch.empty_like(tensor) if keeps_layout else super().new_gradient(name, tensor)
