"""The build, the GPU check and the benchmarks, as their commands run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import geomops
from benchmarks import report, sweep
from geomops._runtime import native

ROOT = Path(__file__).parents[1]


def python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


def test_a_missing_compiler_gives_the_fix(tmp_path):
    status, output = python(
        "setup.py", "build_ext", "-t", tmp_path, "-b", tmp_path, CXX="no-such-compiler", GEOMOPS_CUDA="0"
    )
    assert status != 0
    assert "needs a C++17 compiler" in output


def test_a_missing_native_module_gives_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "geomops._runtime._cuda", None)
    with pytest.raises(ImportError, match="put nvcc on PATH"):
        native.cuda_module.__wrapped__()
    for name in native.instruction_sets():
        monkeypatch.setitem(sys.modules, f"geomops._runtime._{name}", None)
    with pytest.raises(ImportError, match="pip install"):
        native.cpu_module.__wrapped__()


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF files")
def test_the_native_modules_link_to_no_torch_or_cuda_library():
    for module in (ROOT / "geomops" / "_runtime").glob("*.so"):
        linked = subprocess.run(["ldd", module], capture_output=True, text=True, check=True).stdout
        assert not any(name in linked for name in ("libtorch", "libc10", "libcudart"))


def test_importing_loads_no_heavy_module():
    heavy = "torch._dynamo", "sympy", "triton", "trimesh", "matplotlib", "scipy"
    code = "import sys, torch, geomops; geomops.soft_argmax(torch.ones(3), 1)"
    code += f"; print([name for name in {heavy} if name in sys.modules])"
    assert python("-c", code) == (0, "[]\n")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_check_of_the_card_fails_without_one():
    status, output = python("-m", "tools.gpu_check")
    assert status != 0
    assert "needs a GPU" in output


def rehearse_check(out, op, *arguments, **environment):
    return python("-m", "tools.gpu_check", "--rehearse", "--op", op, "--out", out, *arguments, **environment)


def test_the_check_of_the_card_goes_on_after_a_failure_and_resumes(tmp_path):
    stages = "bench", "smoke"
    status, output = rehearse_check(tmp_path, "soft_argmax", *stages, "--meshes", tmp_path / "missing")
    assert status != 0
    assert "bench FAILED" in output
    assert "smoke passed in" in output
    status, output = rehearse_check(tmp_path, "soft_argmax", *stages, "contract", "threads")
    assert status == 0, output
    assert "smoke passed earlier" in output
    assert re.search(r"^\d+ skipped", output, re.MULTILINE), "the contract stage repeated the smoke tests"
    assert "| 64 × 17 × 64 × 48 | F+B |" in (tmp_path / "log.txt").read_text(encoding="utf-8")
    assert "| soft_argmax, 64 × 17 × 64 × 48 |" in report.tables(tmp_path / "cpu-threads.csv")


def test_the_check_of_the_card_takes_an_op_without_a_benchmark(tmp_path):
    status, output = rehearse_check(tmp_path, "heatmap_moments", "memcheck", "bench")
    assert status == 0, output
    assert "bench had nothing to run" in output


def test_every_benchmark_agrees_with_its_peers():
    status, output = python("-m", "pytest", "-q", "benchmarks", "--tiny", "--without", "compiled")
    assert status == 0, output


def test_every_public_name_is_swept_or_left_out_for_a_reason():
    public = {*geomops.__all__, *geomops.nn.__all__} - {"nn", "reference"}
    swept = {re.match(r"\w+", name)[0] for name in sweep.PAIRS}
    assert swept | set(" ".join(sweep.LEFT_OUT.values()).split()) == public


def test_every_row_of_the_sweep_agrees_with_its_peer():
    status, output = python("-m", "benchmarks.sweep", "--check", "--variants", "tiny", "strided")
    assert status == 0, output


def test_the_benchmark_tables_are_those_of_the_results_files():
    for page, text in report.updated_pages().items():
        assert page.read_text(encoding="utf-8") == text
