"""Runs each implementation of each work: checks its result, times it, and measures its memory."""

import importlib.metadata
import math
import statistics

import pytest
import torch

from . import measure
from .work import BOTH, OURS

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


def checked_steps(problem, inputs, passes, implementations):
    """Each installed implementation's name, step, and error against ours, which comes first."""
    for name in implementations:
        try:
            step = measure.step_of(problem.prepare[name](), inputs, passes)
            found, error = step(inputs), math.nan
        except ImportError as missing:
            if name == OURS:
                raise
            print(f"{name} is not usable: {missing}")
            continue
        found = [x.detach() if isinstance(x, torch.Tensor) else x for x in found]
        if name == OURS:
            ours = found
        else:
            compare = problem.error or measure.relative_error
            errors = [compare(theirs, mine) for theirs, mine in zip(found, ours, strict=True)]
            assert all(error <= problem.tolerance for error in errors), f"{name} differs by {errors}"
            error = max(errors)
        del found
        yield name, step, error


def limits(problem, passes, setting):
    moved, flops = (sum(part) for part in zip(*problem.floor[: 2 if passes == BOTH else 1], strict=True))
    dtype, threads = problem.inputs[0].dtype if flops else torch.float32, torch.get_num_threads()
    bandwidth = measure.copy_bandwidth(setting.device, setting.tiny, threads)
    rate = measure.matmul_rate(setting.device, dtype, setting.tiny, threads)
    return {
        "floor_ms": max(moved / bandwidth, flops / rate) * 1e3,
        "copy_gb_per_s": bandwidth / 1e9,
        "matmul_gflop_per_s": rate / 1e9,
    }


def measured_rows(work, passes, setting, options, launches):
    problem, device = problem_of(work), setting.device
    inputs = [x.detach().requires_grad_(passes == BOTH) for x in problem.inputs]
    names = [name for name in work.implementations(passes, device) if options.without not in name.split(", ")]
    for name, step, error in checked_steps(problem, inputs, passes, names):
        if options.warm:
            continue
        feed = measure.rotated(inputs, device)

        def run(step=step, feed=feed):
            step(next(feed))

        for launch in launches:
            timed = measure.as_cuda_graph(run) if launch == "graph" else run
            times = measure.rounds(timed, device, setting.size(options.seconds, 0))
            quartiles = statistics.quantiles(times * 2 if len(times) == 1 else times, method="inclusive")
            figures = {
                "median_ms": quartiles[1] * 1e3,
                "q1_ms": quartiles[0] * 1e3,
                "q3_ms": quartiles[2] * 1e3,
                "error": error,
                "peak_mb": measure.peak_extra_bytes(run, device) / 1e6,
                **limits(problem, passes, setting),
                "target": work.targets[passes] if device == "cpu" else math.nan,
            }
            yield {
                "op": work.op,
                "work": work.name,
                "input": work.input,
                "pass": passes,
                "implementation": name,
                "launch": launch,
                "version": version_of(name),
                "rounds": len(times),
            } | {figure: f"{value:.4g}" for figure, value in figures.items()}


def test_speed(setting, options, record, work, passes):
    launches = ["eager", "graph"] if work.small and setting.device == "cuda" else ["eager"]
    rows = [] if options.threads else list(measured_rows(work, passes, setting, options, launches))
    for count in options.threads:
        with measure.on_threads(count):
            rows += measured_rows(work, passes, setting, options, [f"threads={count}"])
    record(rows)
