"""The options of the benchmarks. `python -m benchmarks` passes them here."""

import getpass
import os
import tempfile
from pathlib import Path

import pytest
import torch

from .runs import all_runs


def pytest_addoption(parser):
    add = parser.getgroup("benchmarks").addoption
    add("--meshes", type=Path, help="a folder of meshes (default: generated shapes)")
    add("--results", type=Path, help="the CSV file to update (default: this machine's, in results/)")
    add("--all", action="store_true", help="add every size, dtype, layout, pass and costly peer")
    add("--check", action="store_true", help="only check results")
    add("--warm", action="store_true", help="only check against compiled peers, which fills Inductor's cache")
    add("--resume", action="store_true", help="skip the runs that the results file has")
    add("--tiny", action="store_true", help="rehearse every step with each case's smallest size")
    add("--without", help="a peer to leave out, such as compiled")
    add("--threads", type=int, nargs="+", default=[], help="time each of these thread counts")
    add("--seconds", type=float, default=0.15, help="how long each implementation is timed")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda"))


def pytest_configure(config):
    # Inductor's cache ignores the instruction set, and a graph cached under AVX-512 computes garbage under AVX2.
    cache = f"geomops-inductor-{getpass.getuser()}-{torch.backends.cpu.get_cpu_capability().lower()}"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(tempfile.gettempdir(), cache)
    folder = config.getoption("meshes", None)
    if folder and not folder.is_dir():
        raise pytest.UsageError(f"--meshes: {folder} is no folder")


@pytest.fixture
def options(request):
    return request.config.option


def pytest_generate_tests(metafunc):
    options = metafunc.config.option
    runs = all_runs(options.device, options.all, options.threads)
    metafunc.parametrize("run", runs, ids=[run.id for run in runs])
