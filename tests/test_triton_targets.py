"""Triton kernels compile for real cards, in the configurations that their launchers pick."""

import importlib
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import geomops.kernels

from .rehearsal import library

pytestmark = pytest.mark.skipif(
    library.obstacle() is not None and not torch.cuda.is_available(),
    reason="needs a GPU or the rehearsal device",
)


def compile_for(*arguments):
    command = [sys.executable, "-m", "tests.compile_triton", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def launched_kernels():
    for module in pkgutil.walk_packages(geomops.kernels.__path__, "geomops.kernels."):
        source = Path(importlib.import_module(module.name).__file__).read_text(encoding="utf-8")
        for name in set(re.findall(r"launch\(\s*(_\w+),", source)):
            yield f"{module.name}.{name}"


# The shared memory that a block may use, in KB. Cards of sm_86 and sm_89 run the code of sm_80 with 99.
SHARED_MEMORY = {"75": 64, "80": 99, "90": 227, "100": 227, "120": 99, "gfx942": 64}
WITH_TENSOR_CORES = "80", "90", "100", "120"  # Triton does not use those of sm_75.


@pytest.mark.parametrize(
    "target",
    [pytest.param(name, marks=() if name == "80" else pytest.mark.exhaustive) for name in SHARED_MEMORY],
)
def test_full_sizes_fit_the_card(target):
    kernels = compile_for(target)
    assert {kernel["kernel"] for kernel in kernels} == set(launched_kernels())
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[target] * 1024] == []
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    for kernel in kernels if target in WITH_TENSOR_CORES else ():
        # In float32 these take three TF32 products. test_gpu_hardware.py checks the accuracy of that.
        multiplies = kernel["op"] == "spiral_conv" and not kernel["kernel"].endswith("_sum_splits")
        if kernel["dtype"] != "torch.float64":  # For that, Triton uses them where the card has any.
            assert kernel["tensor_cores"] == multiplies, kernel
        assert kernel["tf32"] == (multiplies and kernel["dtype"] in ("tf32", "torch.float32")), kernel


@pytest.mark.exhaustive
def test_every_contract_case_compiles():
    """Their sizes of one and odd strides make Triton specialise in ways that full sizes do not."""
    assert len(compile_for("90", "--contract")) > 50
