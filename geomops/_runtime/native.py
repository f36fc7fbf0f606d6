"""Loads the native modules, and decides whether a tensor goes to the CPU or the GPU kernels."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .torch_private import current_stream

_NARROW = (torch.float16, torch.bfloat16)
HOST = -1  # The device index of host memory.


def is_built(name: str) -> bool:
    return importlib.util.find_spec(f"{__package__}._{name}") is not None


def _load(name: str, fix: str) -> ModuleType:
    try:
        module = importlib.import_module(f"{__package__}._{name}")
    except ImportError as error:
        raise ImportError(f"geomops cannot load its native module {name!r} ({error}). {fix}") from error

    def missing(kernel: str) -> NoReturn:
        raise AttributeError(f"this build of geomops lacks the kernel {kernel!r}. {_REINSTALL}")

    vars(module)["__getattr__"] = missing
    return module


_REINSTALL = "Run `pip install .` in the geomops source folder, or `make build` to use that folder in place."


# What each CPU module needs of the processor, slowest first. setup.py has the matching compiler flags.
_AVX2 = "avx2", "fma3", "f16c", "bmi", "bmi2", "popcnt"
_FEATURES = {
    "baseline": (),
    "avx2": _AVX2,
    "avx512": (*_AVX2, "avx512_f", "avx512_dq", "avx512_bw", "avx512_vl"),
}


def instruction_sets() -> list[str]:
    """The CPU modules that are built and that this processor runs, slowest first."""
    has = torch.cpu.get_capabilities().get
    usable = [name for name, features in _FEATURES.items() if all(map(has, features)) and is_built(name)]
    if not usable:
        raise ImportError(f"geomops has no native module for this processor. {_REINSTALL}")
    return usable


@functools.cache
def cpu_module() -> ModuleType:
    usable = instruction_sets()
    name = os.environ.get("GEOMOPS_CPU") or usable[-1]
    if name not in usable:
        raise ValueError(f"GEOMOPS_CPU is {name!r}; the usable modules here are {', '.join(usable)}")
    # OpenMP's threads do not survive a fork, and a child that waited for them would hang.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    return _load(name, _REINSTALL)


# The values of cudaError_t for a driver too old for the runtime or for its PTX, and for a card too old.
_OLD_DRIVER, _OLD_DRIVER_FOR_PTX, _OLD_CARD = 35, 222, 209
_REBUILD = "`pip install --force-reinstall --no-deps --no-cache-dir .` in the geomops source folder"


def cuda_release(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


def _check_driver(module: ModuleType) -> None:
    toolkit, driver = module.toolkit_version(1, HOST, 0), module.driver_version(1, HOST, 0)
    if not driver:
        return  # Then there is no CUDA tensor either.
    status = module.load_status(1, HOST, 0)
    if status == _OLD_CARD:
        raise RuntimeError(
            "this card is too old for geomops's CUDA module, which needs compute capability 7.5"
        )
    if status in (_OLD_DRIVER, _OLD_DRIVER_FOR_PTX):
        raise RuntimeError(
            f"the NVIDIA driver is too old for geomops's CUDA module: it supports {cuda_release(driver)}, and the "
            f"module was built with {cuda_release(toolkit)}. Update the driver, or set CUDA_HOME to a toolkit "
            f"no newer than {cuda_release(driver)} and run {_REBUILD}."
        )


@functools.cache
def cuda_module() -> ModuleType:
    if torch.version.hip:
        raise RuntimeError("this op is written in CUDA C++, which AMD cards do not run. Give it CPU tensors.")
    module = _load(
        "cuda",
        "This op needs it for CUDA tensors. Set GEOMOPS_CUDA=pypi to fetch NVIDIA's compiler, or install the "
        f"CUDA toolkit and put nvcc on PATH. Then run {_REBUILD}.",
    )
    _check_driver(module)
    return module


def signature(arguments: tuple[Any, ...]) -> Hashable | None:
    """Equal for calls that differ only in their tensors' values. None unless all are ordinary dense tensors."""
    return cpu_module().signature(arguments)


def run_cpu(kernel: str, *arguments: Any) -> int:
    return getattr(cpu_module(), kernel)(torch.get_num_threads(), HOST, 0, *arguments)


def run_cuda(kernel: str, first: Tensor, *arguments: Any) -> int:
    """Launch on the first tensor's device and that device's current stream."""
    device = first.get_device()
    stream = current_stream(device)
    if stream is None:
        with torch.cuda.device(device):
            return run_cuda(kernel, first, *arguments)
    return getattr(cuda_module(), kernel)(1, device, stream, first, *arguments)


def run_native(kernel: str, *arguments: Any) -> int:
    """Run a kernel that the CPU and CUDA modules both have."""
    return (run_cuda if arguments[0].is_cuda else run_cpu)(kernel, *arguments)


@functools.cache
def _triton_kernels(module: str) -> ModuleType:
    try:
        return importlib.import_module(f"geomops.kernels.{module}")
    except ModuleNotFoundError as error:
        raise ImportError("geomops needs Triton for CUDA tensors. Run `pip install triton`.") from error


def run(module: str, kernel: str, *arguments: Any) -> None:
    """Run a CPU kernel, or the Triton launcher of the same name and arguments in `geomops.kernels.<module>`."""
    if arguments[0].is_cuda:
        getattr(_triton_kernels(module), kernel)(*arguments)
    else:
        run_cpu(kernel, *arguments)


class Kernel(NamedTuple):
    """A kernel that takes its inputs, and then its outputs."""

    name: str
    triton: str | None = None  # Its module under geomops.kernels, or None if it is in the CUDA module.
    widened: bool = False  # The CPU kernel does not read or write the 16-bit types itself.
    narrow: str | None = None  # A CPU kernel to try first for those. It returns whether it ran.

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[Tensor | None]) -> None:
        first = inputs[0]
        if first.is_cuda and self.triton:
            run(self.triton, self.name, *inputs, *outputs)
        elif first.is_cuda:
            run_cuda(self.name, *inputs, *outputs)
        elif not (self.widened and first.dtype in _NARROW):
            run_cpu(self.name, *inputs, *outputs)
        elif not (self.narrow and run_cpu(self.narrow, *inputs, *outputs)):
            self._run_in_float32(inputs, outputs)

    def _run_in_float32(self, inputs: Sequence[Any], outputs: Sequence[Tensor | None]) -> None:
        wide = [
            y if y is None or y.dtype not in _NARROW else torch.empty_like(y, dtype=torch.float32)
            for y in outputs
        ]
        given = [x.float() if isinstance(x, Tensor) and x.dtype in _NARROW else x for x in inputs]
        run_cpu(self.name, *given, *wide)
        for output, result in zip(outputs, wide, strict=True):
            if output is not None and result is not None:
                output.copy_(result)
