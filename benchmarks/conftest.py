"""Options of the benchmarks, and their results file."""

import csv
import functools
import re
from pathlib import Path

import pytest
import torch

from .machine import machine, results_name
from .setting import Setting
from .works import all_works

RESULTS = Path(__file__).parent / "results"
GROUP = "op", "work", "input", "pass"


def pytest_addoption(parser):
    parser.addoption("--meshes", type=Path, help="a folder of meshes (default: generated shapes)")
    parser.addoption("--results", type=Path, help="the CSV file to update (default: one in results/)")
    parser.addoption("--tiny", action="store_true", help="rehearse at tiny sizes")
    parser.addoption(
        "--warm", action="store_true", help="only check results, which fills the compilers' caches"
    )
    parser.addoption("--without", help="a peer to leave out, such as compiled")
    parser.addoption("--threads", type=int, nargs="+", default=[], help="time each of these thread counts")
    parser.addoption("--seconds", type=float, default=0.8, help="how long each implementation is timed")
    parser.addoption(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda")
    )


@functools.cache
def setting_of(config):
    return Setting(config.getoption("device"), config.getoption("meshes"), config.getoption("tiny"))


@pytest.fixture
def setting(request):
    return setting_of(request.config)


@pytest.fixture
def options(request):
    return request.config.option


def pytest_generate_tests(metafunc):
    runs = []
    for work in all_works(setting_of(metafunc.config)):
        for passes in work.targets:
            label = re.sub(r"[^\w+.-]+", "_", f"{work.op}-{work.name}-{work.input}-{passes}", flags=re.ASCII)
            runs.append(pytest.param(work, passes, id=label))
    metafunc.parametrize(("work", "passes"), runs)


def update_results(path, device, rows):
    """The rows of one work and pass replace its earlier ones whole, so every ratio comes from one run."""
    if not rows or path is None:
        return
    facts, groups = machine(device), {}
    if path.exists():
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                if row["hardware"] == facts["hardware"]:
                    groups.setdefault(tuple(row[key] for key in GROUP), []).append(row)
    groups[tuple(rows[0][key] for key in GROUP)] = [row | facts for row in rows]
    path.parent.mkdir(parents=True, exist_ok=True)
    # A run that is stopped while it writes keeps the earlier file.
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], *facts], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for group in groups.values() for row in group)
    partial.replace(path)


@pytest.fixture
def record(setting, options):
    default = None if setting.tiny else RESULTS / results_name(setting.device, bool(options.threads))
    return functools.partial(update_results, options.results or default, setting.device)
