"""Checks a batch of clouds, and the lengths that say how many rows of each count."""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime.broadcasting import expand_to
from geomops._runtime.checks import as_tensor, check_floating
from geomops._runtime.dtypes import as_dtype
from geomops._runtime.indices import check_integer


def check_cloud(name: str, cloud: Tensor, *, may_be_empty: bool = False) -> None:
    check_floating(name, cloud)
    if cloud.dim() < 2 or cloud.shape[-1] not in (2, 3):
        raise ValueError(f"{name} must have shape (..., N, 3) or (..., N, 2), got {tuple(cloud.shape)}")
    if cloud.shape[-2] == 0 and not may_be_empty:
        raise ValueError(f"{name} is empty: its shape is {tuple(cloud.shape)}")


def check_length_values(name: str, lengths: Tensor, rows: int, fewest: int = 1) -> None:
    if lengths.numel() > 0:
        low, high = map(int, torch.aminmax(lengths))
        if low < fewest or high > rows:
            bad = low if low < fewest else high
            raise ValueError(f"{name} must be from {fewest} to the {rows} rows of the cloud, got {bad}")


def as_lengths(name: str, lengths: Any, cloud: Tensor, fewest: int = 1) -> Tensor:
    """int64 lengths in the cloud's batch shape. Those from the host are checked on their way to a GPU."""
    if isinstance(lengths, list | tuple | int):
        lengths = torch.tensor(lengths, device="cpu")
    lengths = as_tensor(lengths)
    check_integer(name, lengths)
    lengths = as_dtype(lengths, torch.int64)
    if lengths.is_cpu and not cloud.is_cpu:
        if not torch.compiler.is_compiling():
            check_length_values(name, lengths, cloud.shape[-2], fewest)
        lengths = lengths.to(cloud.device, non_blocking=cloud.is_cuda)
    elif lengths.device != cloud.device:
        raise ValueError(f"{name} is on {lengths.device}, but the cloud is on {cloud.device}")
    return expand_to(name, lengths, cloud.shape[:-2])


def valid_rows(cloud: Tensor, lengths: Tensor | None) -> Tensor:
    """(..., N) booleans that are false for padding. A length outside the cloud leaves no row valid."""
    if lengths is None:
        return torch.ones_like(cloud[..., 0], dtype=torch.bool)
    rows = cloud.shape[-2]
    return (torch.arange(rows, device=cloud.device) < lengths[..., None]) & (lengths[..., None] <= rows)
