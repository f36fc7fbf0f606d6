"""Contiguous copies of tensors, for the kernels that need them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import native


def packed(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    if not x.is_cpu or x.stride(-1) <= 1 or x.dtype not in (torch.float32, torch.float64):
        return x.contiguous()
    # torch transposes one element at a time.
    copy = x.new_empty(x.shape)
    native.run_cpu("transpose", x, copy)
    return copy


def contiguous(*tensors: Tensor | None) -> Sequence[Any]:
    return [x if x is None or x.is_contiguous() else packed(x) for x in tensors]


def contiguous_rows(tensor: Tensor | None) -> Tensor | None:
    """Contiguous along the last axis. A batch that was only expanded stays so."""
    return tensor if tensor is None or tensor.stride(-1) == 1 else packed(tensor)
