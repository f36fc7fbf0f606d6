"""When a prepared object may keep what it computes from a tensor's values during a call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import native
from . import torch_private as private


def may_fill_cache(tensor: Tensor) -> bool:
    """False in traced or transformed code and in a CUDA graph's capture, where tensors hold no final values."""
    return private.is_plain_eager() and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def cache_key(tensors: Sequence[Tensor]) -> object | None:
    """What differs after most changes to the tensors in place, or None if no cache may be filled from them."""
    if not may_fill_cache(tensors[0]) or not all(native.signature((tensor,)) for tensor in tensors):
        return None
    return [(private.version_of(tensor), tensor.dtype, tensor.device) for tensor in tensors]
