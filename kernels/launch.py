"""Launching a Triton kernel, and the helpers that every kernel file uses."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from geomops._runtime.torch_private import current_stream

_MOST_LAUNCHERS = 4096
# The launcher of a compiled kernel, and the values of its parameters after the positional ones.
_launchers: dict[Hashable, tuple[Callable[..., None], list[Any]]] = {}


def launch(kernel: Any, programs: int, /, *arguments: Any, **constants: Any) -> None:
    """Run on the first tensor's device. The grid has one axis: only that one goes past 65,535."""
    if programs == 0:
        return
    device = arguments[0].get_device()
    stream = current_stream(device)
    if stream is None:
        with torch.cuda.device(device):
            return launch(kernel, programs, *arguments, **constants)
    # Triton takes longer to find the compiled kernel than most kernels take to run. This key holds all
    # that it specialises on: each number, and each tensor's dtype and alignment.
    values, facts = list(arguments), list(arguments)
    for i, argument in enumerate(arguments):
        if isinstance(argument, Tensor):
            values[i] = address = argument.data_ptr()
            facts[i] = argument.dtype, address % 16
    key = id(kernel), device, programs, *facts, *constants, *constants.values()
    if known := _launchers.get(key):
        return known[0](*values, *known[1], stream=stream)
    _compile_and_launch(key, kernel, programs, arguments, constants)


def _compile_and_launch(
    key: Hashable, kernel: Any, programs: int, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    if torch.version.hip:
        constants.pop("maxnreg", None)  # Only NVIDIA's back end has this option.
    compiled = kernel[(programs,)](*arguments, **{"enable_fp_fusion": True, **constants})
    if compiled is None:
        return  # The interpreter ran it.
    if len(_launchers) >= _MOST_LAUNCHERS:
        _launchers.clear()
    rest = [constants.get(parameter.name, parameter.default) for parameter in kernel.params[len(arguments) :]]
    _launchers[key] = compiled[programs, 1, 1], rest


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(count: int, lowest: int, highest: int) -> int:
    """The least power of two that holds `count`, kept within the limits."""
    return min(max(1 << max(count - 1, 0).bit_length(), lowest), highest)


def real_type(tensor: Tensor) -> Any:
    """The type that a tensor is accumulated in."""
    return tl.float64 if tensor.dtype == torch.float64 else tl.float32


@triton.jit
def block_range(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices of one block, widened first so that offsets made from them cannot overflow."""
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def exact_sqrt(x: tl.tensor) -> tl.tensor:
    """tl.sqrt is approximate in float32, and tl.sqrt_rn takes nothing else."""
    if x.dtype == tl.float32:
        root = tl.sqrt_rn(x)
    else:
        root = tl.sqrt(x)
    return root


@triton.jit
def one_minus_exp(t: tl.tensor) -> tl.tensor:
    """1 - exp(-t) for t >= 0, without cancellation near zero."""
    series = tl.zeros_like(t)
    for power in tl.static_range(12 if t.dtype == tl.float64 else 6, 0, -1):
        series = (1 - series) * t / power
    return tl.where(t < 0.25, series, 1 - tl.exp(-t))
