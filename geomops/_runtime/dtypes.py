"""The floating dtypes that ops take, and those that they accumulate in."""

import torch
from torch import Tensor

FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


_ACCUMULATED = FLOATING[:2]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Tensor.to costs as much as a small kernel, even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _ACCUMULATED else tensor.float()
