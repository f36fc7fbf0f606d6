"""Runs each implementation of each work: checks its result, times it, and measures its memory."""

import importlib.metadata
import math

import pytest
import torch

from . import measure
from .work import BOTH, OURS

SECONDS_PER_RUN = 0.8
SECONDS_PER_ROUND = 0.002
PACKAGES = {"Open3D": "open3d", "FCPW": "fcpw", "libigl": "libigl", "SciPy": "scipy", "VTK": "vtk"}
_current = {}


def problem_of(work):
    """One problem is alive at a time, and all its implementations get the same inputs."""
    if _current.get("work") is not work:
        _current.clear()
        torch.manual_seed(0)
        try:
            _current.update(problem=work.setup(), work=work)
        except ImportError as missing:
            pytest.skip(str(missing))
    return _current["problem"]


def version_of(implementation):
    word = implementation.replace(",", " ").split()[0]
    try:
        return importlib.metadata.version(PACKAGES.get(word, word))
    except importlib.metadata.PackageNotFoundError:
        return ""


def test_speed(benchmark, setting, rows, work, passes, implementation, launch):
    problem, device = problem_of(work), setting.device
    inputs = [x.detach().requires_grad_(passes == BOTH) for x in problem.inputs]
    try:
        step = measure.step_of(problem.prepare[implementation](), inputs, passes)
        found, error = step(inputs), math.nan
    except ImportError as missing:
        if implementation == OURS:
            raise
        pytest.skip(f"{implementation} is not usable: {missing}")
    if implementation != OURS:
        ours = measure.step_of(problem.prepare[OURS](), inputs, passes)(inputs)
        error = max((problem.error or measure.relative_error)(a, b) for a, b in zip(found, ours, strict=True))
        assert error <= problem.tolerance
        del ours
    del found

    feed = measure.rotated(inputs, device)

    def run():
        step(next(feed))

    timed = measure.as_cuda_graph(run) if launch == "graph" else run
    once = measure.seconds(timed, device)
    for _ in range(int(setting.size(0.05, 0) / once)):
        once = min(once, measure.seconds(timed, device))
    iterations = setting.size(math.ceil(SECONDS_PER_ROUND / once), 1)
    rounds = setting.size(
        max(round(SECONDS_PER_RUN / (once * iterations)), 5 if once < 0.5 else 3 if once < 3 else 1), 1
    )
    benchmark.group = f"{work.op}: {work.name}, {work.input}, {passes}"
    benchmark._timer = measure.timer(device)
    benchmark.pedantic(timed, rounds=rounds, iterations=iterations)

    moved, flops = (sum(part) for part in zip(*problem.floor[: 2 if passes == BOTH else 1], strict=True))
    bandwidth = measure.copy_bandwidth(device, setting.tiny)
    rate = measure.matmul_rate(device, inputs[0].dtype if flops else torch.float32, setting.tiny)
    stats = benchmark.stats.stats
    figures = {
        "median_ms": stats.median * 1e3,
        "q1_ms": stats.q1 * 1e3,
        "q3_ms": stats.q3 * 1e3,
        "error": error,
        "peak_mb": measure.peak_extra_bytes(run, device) / 1e6,
        "floor_ms": max(moved / bandwidth, flops / rate) * 1e3,
        "copy_gb_per_s": bandwidth / 1e9,
        "matmul_gflop_per_s": rate / 1e9,
        "target": work.targets[passes] if device == "cpu" else math.nan,
    }
    names = {
        "op": work.op,
        "work": work.name,
        "input": work.input,
        "pass": passes,
        "implementation": implementation,
    }
    details = {"launch": launch, "version": version_of(implementation), "rounds": rounds}
    rows.append(names | details | {name: f"{value:.4g}" for name, value in figures.items()})
