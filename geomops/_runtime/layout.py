"""New contiguous tensors, and contiguous copies for the kernels that need them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import native
from . import torch_private as private


def new_tensor(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """For use inside a kernel's launcher, where nothing is traced."""
    if like.is_cpu:
        return private.empty_on_cpu(tuple(shape), contiguous_strides(shape), dtype)
    return like.new_empty(shape, dtype=dtype)


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = (), 1
    for size in shape[::-1]:
        strides, step = (step, *strides), step * (size or 1)  # type: ignore[assignment]
    return strides


def difference(a: Tensor, b: Tensor) -> Tensor:
    """a - b in the shape of a. For a large result, the faults of ordinary pages would cost more than the sum."""
    result = a.new_empty(a.shape)
    if result.is_cpu:
        native.run_cpu("expect_writes", result)
    return torch.sub(a, b, out=result)


def scalar_to(scalar: Tensor, device: torch.device) -> Tensor:
    """Torch lets a CPU scalar meet a tensor on any device. It goes with the launch, where a copy would wait."""
    return scalar if device.type == "cpu" else torch.ones((), dtype=scalar.dtype, device=device) * scalar


def as_contiguous(x: Tensor) -> Tensor:
    if x.is_contiguous():
        return x
    if not x.is_cpu or x.stride(-1) <= 1 or x.dtype not in (torch.float32, torch.float64):
        return x.contiguous()
    # torch transposes one element at a time.
    copy = x.new_empty(x.shape)
    native.run_cpu("transpose", x, copy)
    return copy


def contiguous(*tensors: Tensor | None) -> Sequence[Any]:
    return [x if x is None or x.is_contiguous() else as_contiguous(x) for x in tensors]


def contiguous_rows(tensor: Tensor | None) -> Tensor | None:
    """Contiguous along the last axis. A batch that was only expanded stays so."""
    return tensor if tensor is None or tensor.stride(-1) == 1 else as_contiguous(tensor)
