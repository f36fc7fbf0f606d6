"""Builds, tests, sanitizes and benchmarks on a GPU, with the packages already installed and no network.

Run it as `python -m tools.gpu_check`. A failed stage does not stop the later ones, and a second call with the same
output folder and sources goes on where the first one stopped.
"""

import argparse
import hashlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

from tools.progress import Progress

ROOT = Path(__file__).resolve().parents[1]
STAGES = "smoke", "contract", "large", "memcheck", "racecheck", "warm", "bench", "threads"
# The benchmarks go by public names, where those differ from the op's.
BENCHMARK_NAMES = {"mesh_sdf": "MeshSDF", "face_geometry": "vertex_normals", "kinematic_chain": "BodyModel"}
# The large cases that are also timed on several thread counts, as an expression for -k.
BY_THREADS = (
    "first and (soft_argmax_2D or soft_argmax_3D or sparse-laplacian- or laplacian_loss_uniform or spiral-spiral_conv"
    " or sample_grid_a_MeshSDF or grid_sdf_3D_linear or gaussian_field_wide or marching_cubes or BodyModel)"
)
NO_TESTS = 5  # The exit status of pytest.


def sources_digest() -> str:
    folders = "benchmarks", "csrc", "geomops", "kernels", "tests"
    paths = sorted(path for folder in folders for path in (ROOT / folder).rglob("*"))
    contents = (path.read_bytes() for path in paths if path.suffix in (".py", ".h", ".cpp", ".cu"))
    return hashlib.sha256(b"".join(contents)).hexdigest()[:12]


class Check:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.out = options, options.out.resolve()
        self.out.mkdir(parents=True, exist_ok=True)
        self.deadline = time.monotonic() + 60 * options.minutes
        self.progress, self.digest = Progress(self.out / "progress.txt"), sources_digest()
        workers = min(os.cpu_count() or 1, 16)
        parallel = importlib.util.find_spec("xdist") and not options.rehearse
        self.parallel = ["-n", str(workers), "--dist", "worksteal"] if parallel else []

    def run(self, *command: str, **environment: str) -> int:
        """Copies the output to the log as it comes, and stops the command at the deadline."""
        with (
            (self.out / "log.txt").open("ab", buffering=0) as log,
            subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | environment | {"PYTHONUNBUFFERED": "1"},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            ) as process,
        ):
            assert process.stdout is not None
            stop = threading.Timer(self.deadline - time.monotonic(), os.killpg, (process.pid, signal.SIGKILL))
            stop.start()
            try:
                log.write(f"+ {' '.join(command)}\n".encode())
                while text := os.read(process.stdout.fileno(), 2**16):
                    log.write(text)
                    sys.stdout.buffer.write(text)
                    sys.stdout.flush()
                return process.wait()
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
            finally:
                stop.cancel()

    def pytest(self, stage: str, *arguments: str) -> list[str]:
        resume = [
            "-p",
            "tools.progress",
            f"--progress={self.progress.path}",
            f"--stage={self.digest} {stage}",
        ]
        return [sys.executable, "-m", "pytest", "-q", "--tb=short", "--no-summary", *resume, *arguments]

    def selection(self, tests: str) -> list[str]:
        parts = "gpu", tests, self.options.op, "values and float32" if self.options.rehearse else None
        return ["-k", " and ".join(f"({part})" for part in parts if part)]

    def build(self) -> int:
        if not self.options.rehearse:  # In a rehearsal, other tests are using the modules.
            card = "".join(map(str, torch.cuda.get_device_capability()))
            command = sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"
            if status := self.run(*command, GEOMOPS_CUDA_ARCHS=card):
                return status
        return self.run(sys.executable, "-m", "geomops", "info")

    def smoke(self) -> int:
        return self.run(*self.pytest("test", *self.parallel, *self.selection("values and float32")))

    def contract(self) -> int:
        return self.run(*self.pytest("test", *self.parallel, *self.selection("not (tooling or alone)")))

    def large(self) -> int:
        """Each of these tests takes much of the card's memory."""
        return self.run(*self.pytest("test", *self.selection("alone")))

    def sanitize(self, tool: str, tests: str) -> int:
        sanitizer = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--target-processes",
            "all",
        ]
        sanitizer += ["--kernel-name-exclude", "kns=at6native", "--print-limit", "20"]
        if not self.options.rehearse and shutil.which(sanitizer[0]) is None:
            print("gpu-check needs compute-sanitizer, from the CUDA toolkit, on PATH")
            return 1
        # Only the exit status tells of an error, so no test counts as passed in a later call.
        command = self.pytest(
            f"{tool} {time.time():.0f}", *self.parallel, "-m", "small", *self.selection(tests)
        )
        # Torch's allocator hides overruns inside its large blocks.
        uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}
        return self.run(*([] if self.options.rehearse else sanitizer), *command, **uncached)

    def memcheck(self) -> int:
        return self.sanitize("memcheck", "float32 or corrupt or nan")

    def racecheck(self) -> int:
        return self.sanitize("racecheck", "values and float32")

    def benchmarks(self, stage: str, *arguments: str, cases: str | None = None, **environment: str) -> int:
        options, given = self.options, [*arguments]
        if names := [name for name in (cases, BENCHMARK_NAMES.get(options.op, options.op)) if name]:
            given += ["-k", " and ".join(f"({name})" for name in names)]
        if options.meshes:
            given += [f"--meshes={options.meshes.resolve()}"]
        if options.rehearse:
            given += ["--tiny", "--device=cpu", "--without=compiled"]
        return self.run(*self.pytest(stage, "benchmarks", *given), **environment)

    def warm(self) -> int:
        """Checks the benchmarks' results, and compiles their peers on all cores before anything is timed."""
        return self.benchmarks("warm", "--check", *self.parallel, OMP_NUM_THREADS="2")

    def bench(self) -> int:
        from benchmarks.machine import results_name

        results = self.out / results_name("cpu" if self.options.rehearse else "cuda")
        status = self.benchmarks("bench", "--seconds=0.08", f"--results={results}")
        return (
            results.exists() and self.run(sys.executable, "-m", "benchmarks.report", str(results))
        ) or status

    def threads(self) -> int:
        """The CPU kernels, since a machine with a card usually has many cores."""
        from benchmarks.machine import results_name

        counts = map(str, sorted({min(count, os.cpu_count() or 1) for count in (1, 4, 16)}))
        results = self.out / results_name("cpu")
        arguments = "--device=cpu", "--without=compiled", "--seconds=0.08", f"--results={results}"
        return self.benchmarks("threads", *arguments, "--threads", *counts, cases=BY_THREADS)

    def outcome(self, stage: str) -> str:
        finished = f"{self.digest} {stage} of {self.options.op or 'all ops'}"
        if finished in self.progress.finished:
            return "passed earlier"
        start = time.monotonic()
        status = getattr(self, stage)() if start < self.deadline else None
        if status in (0, NO_TESTS):
            self.progress.add(finished)
            return "had nothing to run" if status else f"passed in {time.monotonic() - start:.0f} s"
        return "UNFINISHED: the time ran out" if time.monotonic() >= self.deadline else "FAILED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="stage", help=f"of {', '.join(STAGES)}; default: all")
    parser.add_argument("--op", help="only this op")
    parser.add_argument("--meshes", type=Path, help="a folder of meshes for the benchmarks")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check", help="where results go")
    parser.add_argument("--minutes", type=float, default=24 * 60, help="stop after this long")
    parser.add_argument("--rehearse", action="store_true", help="run the steps on CPU at tiny sizes")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}; choose from {', '.join(STAGES)}")
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} sees none")
    check = Check(options)
    if check.build():
        sys.exit("gpu-check: the build failed")
    outcomes = {stage: check.outcome(stage) for stage in options.stages or STAGES}
    for stage, outcome in outcomes.items():
        print(f"gpu-check: {stage} {outcome}")
    if all(outcome == "had nothing to run" for outcome in outcomes.values()):
        sys.exit("gpu-check: no test or benchmark was selected")
    sys.exit(any(outcome.startswith(("FAILED", "UNFINISHED")) for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
