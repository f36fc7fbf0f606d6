"""Argument checks whose errors name the argument, what it was and what is expected."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .dtypes import FLOATING


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")


def check_floating(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        check_tensor(name, tensor)
    if tensor.dtype not in FLOATING:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, got {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, *expected: Any) -> None:
    """Each entry is a size, or a string that names a free size; a leading ... allows a batch."""
    shape, axis = tensor.shape, len(expected)
    extra = len(shape) - axis
    if extra >= -1 if axis and expected[0] is ... else extra == 0:
        for size in expected:
            if size is not ... and type(size) is not str and shape[-axis] != size:
                break
            axis -= 1
        else:
            return
    wanted = ", ".join("..." if size is ... else str(size) for size in expected)
    raise ValueError(f"{name} must have shape ({wanted}), got {tuple(shape)}")


def check_exact(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: Any) -> None:
    """Check the dtype and shape of a tensor, if there is one."""
    if tensor is None:
        return
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, got {tensor.dtype}")
    if tensor.shape != shape:
        check_shape(name, tensor, *shape)


def check_option(name: str, value: object, options: Collection[object]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")


def check_type(name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a geomops.{expected.__name__}, got {type(value).__name__}")


def as_tensor(value: Any) -> Tensor:
    """A tensor as it is; anything else through NumPy, copied, since arrays may be read-only or reversed."""
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))


def all_finite(tensor: Tensor) -> bool:
    """One read, and no temporary."""
    return tensor.numel() == 0 or all(map(math.isfinite, torch.aminmax(tensor.detach())))


def check_finite_vertices(vertices: Tensor) -> None:
    if not all_finite(vertices):
        place = tuple((~vertices.isfinite().all(-1)).nonzero()[0].tolist())
        raise ValueError(f"vertices must be finite, but vertex {place[-1]} is {vertices[place].tolist()}")
