"""Counts and index tensors, checked and converted to what kernels read."""

import operator
from typing import Any

import torch
from torch import Tensor

from .checks import as_tensor, check_shape, check_tensor

INDEX_LIMIT = 2**31 - 1


def as_count(name: str, value: Any, minimum: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    count = operator.index(value)
    if not minimum <= count <= INDEX_LIMIT:
        raise ValueError(f"{name} must be from {minimum} to {INDEX_LIMIT}, got {count}")
    return count


def check_integer(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers (int32 or int64), got {tensor.dtype}")


def as_indices(name: str, value: Any, count: int | None, *shape: Any, lowest: int = 0) -> tuple[Tensor, int]:
    """A new, contiguous int32 copy of vertex indices, and the vertex count (by default the least that fits)."""
    indices = as_tensor(value)
    check_integer(name, indices)
    check_shape(name, indices, *shape)
    if indices.numel() > INDEX_LIMIT // 2:
        raise ValueError(f"{name} has {indices.numel()} entries; the limit is {INDEX_LIMIT // 2}")
    if indices.dtype != torch.int32:
        indices = indices.long()
    low, high = map(int, torch.aminmax(indices)) if indices.numel() else (lowest, -1)
    if low < lowest:
        raise ValueError(f"{name} holds the negative index {low}; the lowest allowed is {lowest}")
    count = as_count("the vertex count", high + 1 if count is None else count)
    if high >= count:
        hint = " (indices count from 0)" if high == count else ""
        raise ValueError(f"{name} holds the index {high}, but there are {count} vertices{hint}")
    return indices.to(torch.int32, memory_format=torch.contiguous_format, copy=True), count
