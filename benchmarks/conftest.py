"""Options of the benchmarks, and their results file."""

import csv
import re
from pathlib import Path

import pytest
import torch

from .machine import machine
from .setting import Setting
from .work import BOTH, OURS
from .works import all_works

RESULTS = Path(__file__).parent / "results"
ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--meshes", type=Path, help="a folder of meshes (default: generated shapes)")
    parser.addoption("--results", type=Path, help="the CSV file to update (default: results/<device>.csv)")
    parser.addoption("--tiny", action="store_true", help="rehearse at tiny sizes")
    parser.addoption(
        "--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=("cpu", "cuda")
    )


def setting_of(config):
    return Setting(config.getoption("device"), config.getoption("meshes"), config.getoption("tiny"))


@pytest.fixture
def setting(request):
    return setting_of(request.config)


@pytest.fixture
def rows(request):
    return request.config.stash.setdefault(ROWS, [])


def pytest_generate_tests(metafunc):
    setting, runs = setting_of(metafunc.config), []
    for work in all_works(setting):
        launches = ("eager", "graph") if work.small and setting.device == "cuda" else ("eager",)
        for passes in work.targets:
            for name in OURS, *work.peers:
                if (passes == BOTH and name in work.forward_only) or (
                    setting.device == "cuda" and name in work.cpu_only
                ):
                    continue
                for launch in launches:
                    label = f"{work.op}-{work.name}-{work.input}-{passes}-{name}-{launch}"
                    runs.append(
                        pytest.param(
                            work, passes, name, launch, id=re.sub(r"[^\w+.-]+", "_", label, flags=re.ASCII)
                        )
                    )
    metafunc.parametrize(("work", "passes", "implementation", "launch"), runs)


def pytest_sessionfinish(session):
    rows, setting = session.config.stash.get(ROWS, []), setting_of(session.config)
    path = session.config.getoption("results") or (
        None if setting.tiny else RESULTS / f"{setting.device}.csv"
    )
    if not rows or path is None:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    facts = machine(setting.device)
    groups = {}
    if path.exists():
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                if row["hardware"] == facts["hardware"]:
                    groups.setdefault((row["op"], row["work"], row["input"], row["pass"]), []).append(row)
    # A group is replaced whole, so every ratio comes from one run.
    fresh = {}
    for row in rows:
        fresh.setdefault((row["op"], row["work"], row["input"], row["pass"]), []).append(row | facts)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], *facts], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for group in (groups | fresh).values() for row in group)
