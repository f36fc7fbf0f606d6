"""Builds, tests, sanitizes and benchmarks on a GPU, with the packages already installed and no network."""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q"]
STAGES = ("build", "contract", "sanitize", "bench")
# The benchmarks go by public names, where those differ from the op's.
BENCHMARK_NAMES = {"mesh_sdf": "MeshSDF", "face_geometry": "vertex_normals", "kinematic_chain": "BodyModel"}


def run(*command: str, **environment: str) -> None:
    print("+", *command, flush=True)
    if subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode:
        sys.exit("gpu-check failed")


def build(options: argparse.Namespace) -> None:
    if options.rehearse:
        return run(sys.executable, "-m", "geomops", "info")  # Other tests are using the modules.
    architecture = "".join(map(str, torch.cuda.get_device_capability()))
    run(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", GEOMOPS_CUDA_ARCHS=architecture)
    run(sys.executable, "-c", "from geomops._runtime import native; native.cuda_module()")


def selection(options: argparse.Namespace, tests: str) -> str:
    tests = f"gpu and {tests}" + (f" and {options.op}" if options.op else "")
    return tests + (" and values and float32" if options.rehearse else "")


def contract(options: argparse.Namespace) -> None:
    parallel = ["-n", "8"] if importlib.util.find_spec("xdist") and not options.rehearse else []
    run(*PYTEST, *parallel, "-k", selection(options, "not (tooling or alone)"))
    if not options.rehearse:
        run(*PYTEST, "-k", "gpu and alone")  # These take much of the card's memory.


def sanitize(options: argparse.Namespace) -> None:
    if not options.rehearse and shutil.which("compute-sanitizer") is None:
        sys.exit("gpu-check needs compute-sanitizer, from the CUDA toolkit, on PATH")
    for tool, tests in ("memcheck", "(float32 or corrupt or nan)"), ("racecheck", "values and float32"):
        wrapper = [] if options.rehearse else ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        # Torch's allocator hides overruns inside its large blocks.
        run(
            *wrapper,
            *PYTEST,
            "-m",
            "small",
            "-k",
            selection(options, tests),
            PYTORCH_NO_CUDA_MEMORY_CACHING="1",
        )


def bench(options: argparse.Namespace) -> None:
    card = "cpu" if options.rehearse else torch.cuda.get_device_name().lower().replace(" ", "-")
    results = str((options.results or ROOT / "benchmarks" / "results" / f"{card}.csv").resolve())
    arguments = (
        ["--tiny", "--device", "cpu", "-k", f"{options.op} and not compiled"] if options.rehearse else []
    )
    if options.op and not options.rehearse:
        arguments += ["-k", BENCHMARK_NAMES.get(options.op, options.op)]
    if options.meshes:
        arguments += ["--meshes", str(options.meshes.resolve())]
    run(*PYTEST, "benchmarks", "--benchmark-quiet", "--results", results, *arguments)
    run(sys.executable, "-m", "benchmarks.report", results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", nargs="?", choices=STAGES, help="default: all")
    parser.add_argument("--op", help="only this op")
    parser.add_argument("--meshes", type=Path, help="a folder of meshes for the benchmarks")
    parser.add_argument("--results", type=Path, help="default: benchmarks/results/<card>.csv")
    parser.add_argument("--rehearse", action="store_true", help="run the steps on CPU at tiny sizes")
    options = parser.parse_args()
    if options.rehearse and not (options.results and options.op):
        parser.error("--rehearse needs --op and --results")
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} sees none")
    build(options)  # Incremental, and every stage needs it.
    for stage in contract, sanitize, bench:
        if options.stage in (None, stage.__name__):
            stage(options)
    print(
        "gpu-check: rehearsed on CPU"
        if options.rehearse
        else f"gpu-check passed on {torch.cuda.get_device_name()}"
    )


if __name__ == "__main__":
    main()
