"""What an interrupted check has passed. As a pytest plugin, it leaves those tests out and notes new ones."""

from pathlib import Path
from typing import Any

import pytest


class Progress:
    """A file with one line per finished stage or test."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.finished = set(path.read_text(encoding="utf-8").splitlines()) if path.exists() else set()

    def add(self, line: str) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(line, file=file)


class _Resume:
    def __init__(self, config: pytest.Config) -> None:
        self.progress, self.stage = Progress(config.option.progress), config.option.stage
        self.is_worker = hasattr(config, "workerinput")

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if f"{self.stage} {item.nodeid}" in self.progress.finished:
            pytest.skip("passed in an earlier call")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed and not self.is_worker:
            self.progress.add(f"{self.stage} {report.nodeid}")
        elif report.failed and not self.is_worker:
            # The summary never comes if the time runs out.
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-1500:]}", flush=True)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--progress", type=Path)
    parser.addoption("--stage")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Resume(config))
