"""Argument checks whose errors name the argument, what it was and what is expected."""

import contextlib
import importlib
import math
import operator
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_ACCUMULATED = FLOATING[:2]
INDEX_LIMIT = 2**31 - 1


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Tensor.to costs as much as a small kernel, even when it has nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in _ACCUMULATED else tensor.float()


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


def as_count(name: str, value: Any, minimum: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    count = operator.index(value)
    if not minimum <= count <= INDEX_LIMIT:
        raise ValueError(f"{name} must be from {minimum} to {INDEX_LIMIT}, got {count}")
    return count


def as_tensor(value: Any) -> Tensor:
    """A tensor as it is; anything else through NumPy, copied, since arrays may be read-only or reversed."""
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))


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


def broadcast_batches(**shapes: Sequence[int]) -> tuple[int, ...]:
    """The common batch shape. (torch.broadcast_shapes imports sympy, and takes 20 times as long.)"""
    result: list[int] = []
    for shape in shapes.values():
        result = [1] * (len(shape) - len(result)) + result
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(f"{name} {tuple(sizes)}" for name, sizes in shapes.items())
                raise ValueError(f"the batch shapes of {listed} do not broadcast")
    return tuple(result)


def expand_to(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tensor.shape == tuple(shape):
        return tensor
    own, extra = tensor.shape, len(shape) - tensor.dim()
    if extra < 0 or (own and any(size != 1 and size != shape[extra + i] for i, size in enumerate(own))):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}, got {tuple(tensor.shape)}")
    return tensor.expand(*shape)


def host_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or the least limit of this process's control groups, as in a container or a job."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text(encoding="utf-8").splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 names no controllers. A container may see its own group as the top one.
        name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
        for folder in own, *own.parents:
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
                limits.append(int((root / "sys/fs/cgroup" / controllers / folder / name).read_bytes()))
    return min(limits)


def check_memory(what: str, size: float, device: torch.device) -> None:
    """Refuse at once what could never fit, rather than be killed on the way."""
    if size < 2**28:
        return
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_memory()
    if size > 0.9 * total:
        raise MemoryError(f"{what} needs {size / 1e9:,.1f} GB, but {device} has {total / 1e9:,.1f} GB in all")


def optional_module(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = name.split(".")[0].replace("_", "-")
        raise ImportError(f"{purpose} needs {package}. Run `pip install {package}`.") from error


def all_finite(tensor: Tensor) -> bool:
    """One read, and no temporary."""
    return tensor.numel() == 0 or all(map(math.isfinite, torch.aminmax(tensor.detach())))


def check_finite_vertices(vertices: Tensor) -> None:
    if not all_finite(vertices):
        place = tuple((~vertices.isfinite().all(-1)).nonzero()[0].tolist())
        raise ValueError(f"vertices must be finite, but vertex {place[-1]} is {vertices[place].tolist()}")
