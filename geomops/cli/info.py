"""Name the back ends in use."""

import argparse
import importlib.util

import torch

from geomops import __version__
from geomops._runtime import native


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes none."""


def cpu_backend() -> str:
    return native.cpu_module().__name__.rsplit("._", 1)[1]


def cuda_backend() -> str:
    if not native.is_built("cuda"):
        return "not built (it needs nvcc at install time; GEOMOPS_CUDA=pypi fetches one)"
    try:
        module = native.cuda_module()
    except (ImportError, RuntimeError) as error:
        return f"unusable: {error}"
    return f"built with {native.cuda_release(module.toolkit_version(1, native.HOST, 0))}"


def backends() -> dict[str, str]:
    has_triton = importlib.util.find_spec("triton") is not None
    return {
        "geomops": __version__,
        "torch": torch.__version__,
        "CPU kernels": f"{cpu_backend()} (usable here: {', '.join(native.instruction_sets())})",
        "threads": str(torch.get_num_threads()),
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "Triton kernels": "Triton " + importlib.import_module("triton").__version__
        if has_triton
        else "Triton is not installed",
        "CUDA module": cuda_backend(),
    }


def run(options: argparse.Namespace) -> None:
    for name, value in backends().items():
        print(f"{name + ':':16}{value}")
