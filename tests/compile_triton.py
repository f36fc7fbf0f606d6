"""Compiles, for one card, every Triton kernel that some cases launch. The rehearsal device stands in for it.

Run as `python -m tests.compile_triton TARGET [--contract | OP ...]`. TARGET is a CUDA architecture, such as 90,
or an AMD one, such as gfx942. The cases are those of FULL_SIZE, or of the contract suite. Prints one JSON object
per kernel.
"""

# ruff: noqa: E402
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile

from .rehearsal import library

os.environ["TRITON_INTERPRET"] = "0"
library.load()

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from geomops._runtime import native
from geomops.prepared.base import Prepared

from .cases import CASES, FULL_SIZE
from .rehearsal import device as rehearsal
from .support import matmul_precision, with_gradients


class OfflineDriver:
    """Lets Triton specialise and compile a launch exactly as it would on a card."""

    def __init__(self, target):
        self.target = target

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe_for_nvidia(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    products = re.findall(r"\b(?:wg)?mma\.\S+", compiled.asm["ptx"])
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": bool(products),
        "tf32": any("tf32" in product for product in products),
    }


def describe_for_amd(compiled):
    assembly = compiled.asm["amdgcn"]
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", assembly)[1]),
        "spilled": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", assembly)[1]),
    }


def move_prepared_objects(function):
    """An entry of FULL_SIZE refers to objects that its module built on the CPU."""
    for name in function.__code__.co_names:
        if isinstance(function.__globals__.get(name), Prepared):
            function.__globals__[name] = function.__globals__[name].to("cuda")
    for cell in function.__closure__ or ():
        if isinstance(cell.cell_contents, Prepared):
            cell.cell_contents = cell.cell_contents.to("cuda")
    return function


def calls(selection):
    """(op, function, inputs, dtype) for each call whose kernels are wanted."""
    if selection == ["--contract"]:
        for case in CASES:
            if not case.cuda_module:
                yield case.id, case.function("cuda"), case.make((), torch.float32, "cuda"), torch.float32
        return
    for op, function, shapes, dtypes in FULL_SIZE:
        for dtype in dtypes if op in selection or not selection else ():
            stored = torch.float32 if dtype == "tf32" else dtype
            inputs = [torch.rand(shape, device="cuda").to(stored) for shape in shapes]
            yield op, move_prepared_objects(function), inputs, dtype


def main(target, *selection):
    if target.isdigit():
        triton.runtime.driver.set_active(OfflineDriver(GPUTarget("cuda", int(target), 32)))
        rehearsal.PROPERTIES.major, rehearsal.PROPERTIES.minor = divmod(int(target), 10)
        describe = describe_for_nvidia
    else:
        triton.runtime.driver.set_active(OfflineDriver(GPUTarget("hip", target, 64)))
        torch.version.hip, describe = "7.0", describe_for_amd
    run, launched = JITFunction.run, {}

    def compile_only(kernel, *arguments, grid, warmup, **constants):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **constants)
        launched[compiled.hash] = f"{kernel.fn.__module__}.{kernel.fn.__name__}", compiled

    JITFunction.run = compile_only
    native.run_cuda = lambda *_: 0  # They would read what the Triton kernels never wrote.
    for op, function, inputs, dtype in calls(list(selection)):
        launched.clear()
        with matmul_precision("tf32" if dtype == "tf32" else "ieee"):
            with_gradients(function, inputs)
        call = {"op": op, "shapes": [x.shape for x in inputs], "dtype": str(dtype)}
        for name, compiled in launched.values():
            print(
                json.dumps({**call, "kernel": name, "shared": compiled.metadata.shared, **describe(compiled)})
            )


if __name__ == "__main__":
    with contextlib.nullcontext() if library.obstacle() else rehearsal.attached():
        main(*sys.argv[1:])
