"""Kernels that are called outside any op, since nothing differentiates or traces what they give."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import native
from . import torch_private as private


def fill_constant(
    kernel: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *arguments: Any
) -> Tensor | None:
    """A new tensor, filled by a CPU kernel that takes it first.

    It gives None on another device, and while a compiler, a transform or a mode must see how tensors are made.
    The caller then uses torch's ops.
    """
    if device.type != "cpu" or not private.is_plain_eager():
        return None
    result = torch.empty(shape, dtype=dtype, device=device)
    native.run_cpu(kernel, result, *arguments)
    return result


def to_kernel_device(tensor: Tensor) -> Tensor:
    """Devices without kernels, such as MPS, leave the work to the CPU."""
    return tensor if tensor.is_cuda else tensor.cpu()


def run_on_constants(kernel: str, *arguments: Any) -> None:
    """Runs a native kernel on tensors that have no derivative, and that torch.func may have wrapped even so."""
    if private.transforms_active():
        arguments = tuple(_unwrapped(x) if isinstance(x, Tensor) else x for x in arguments)
    native.run_native(kernel, *arguments)


def _unwrapped(tensor: Tensor) -> Tensor:
    plain = torch.func.debug_unwrap(tensor)
    if plain.shape != tensor.shape:
        raise RuntimeError("vmap cannot map a search whose size depends on the data; use a loop")
    return plain
