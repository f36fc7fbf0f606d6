"""Compiles, for one CUDA architecture, every kernel that some cases launch. Needs no GPU.

Run as `python -m tests.compile_triton ARCH [--contract | OP ...]`, without TRITON_INTERPRET. The cases are
those of FULL_SIZE, or of the contract suite. Prints one JSON object per kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from geomops._runtime import native

from .cases import CASES, FULL_SIZE
from .support import with_gradients


class OfflineDriver:
    """Lets Triton specialise and compile a launch exactly as it would on a card."""

    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    products = re.findall(r"\b(?:wg)?mma\.\S+", compiled.asm["ptx"])
    return {
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": bool(products),
        "tf32": any("tf32" in product for product in products),
    }


def main():
    triton.runtime.driver.set_active(OfflineDriver(int(sys.argv[1])))
    run, launched = JITFunction.run, {}

    def compile_only(kernel, *arguments, grid, warmup, **constants):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **constants)
        launched[compiled.hash] = f"{kernel.fn.__module__}.{kernel.fn.__name__}", compiled

    JITFunction.run = compile_only
    if sys.argv[2:] == ["--contract"]:
        inputs = [(case, [x.shape for x in case.make(batch=())]) for case in CASES if not case.cuda_module]
        entries = [(case.id, case.function(), shapes, (torch.float32,)) for case, shapes in inputs]
    else:
        entries = [entry for entry in FULL_SIZE if entry[0] in sys.argv[2:] or not sys.argv[2:]]
    for op, function, shapes, dtypes in entries:
        for dtype in dtypes:
            launched.clear()
            torch.backends.cuda.matmul.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
            with native.rehearse_gpu():
                with_gradients(
                    function,
                    [torch.rand(shape).to(torch.float32 if dtype == "tf32" else dtype) for shape in shapes],
                )
            for name, compiled in launched.values():
                print(
                    json.dumps(
                        {
                            "op": op,
                            "shapes": shapes,
                            "dtype": str(dtype),
                            "kernel": name,
                            **describe(compiled),
                        }
                    )
                )


if __name__ == "__main__":
    main()
