"""The build, the GPU check and the benchmarks, as their commands run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import geomops
from benchmarks import checks, report, results
from benchmarks.case import BOTH, OURS, Case, Peer, Problem
from benchmarks.harness import Trial
from benchmarks.machine import results_name
from benchmarks.runs import Run, all_cases, all_runs, left_out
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
    with pytest.raises(AttributeError, match=r"lacks the kernel 'absent'.*make build"):
        native.run_cpu("absent")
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


@pytest.mark.exhaustive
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
    assert "| soft_argmax, 2D | 1 × 2 × 7 × 5, F+B |" in (tmp_path / "log.txt").read_text(encoding="utf-8")
    assert ("soft_argmax, 2D", "1 × 2 × 7 × 5", "1 thread", BOTH) in results.read(
        tmp_path / results_name("cpu")
    )


def test_the_check_of_the_card_takes_an_op_without_a_benchmark(tmp_path):
    status, output = rehearse_check(tmp_path, "heatmap_moments", "memcheck", "threads")
    assert status == 0, output
    assert "threads had nothing to run" in output


def test_every_public_name_has_a_benchmark_or_a_reason():
    public = {*geomops.__all__, *geomops.nn.__all__} - {"nn", "reference"}
    names = [case.name for case in all_cases()]
    covered = {re.match(r"\w+", name)[0] for name in names} - {"job"}
    assert len(set(names)) == len(names)
    assert public - covered == set(left_out())


def tiny_runs():
    """The first case of each file is the sample that every test run takes."""
    files = set()
    for case in all_cases():
        run = Run(case, case.tiny, "tiny", case.passes[-1])
        marks = [pytest.mark.exhaustive] * (case.build.__module__ in files)
        files.add(case.build.__module__)
        yield pytest.param(run, id=run.id, marks=marks)


def times(factor, result):
    if isinstance(result, Path):  # A folder of samples.
        copy = result.with_name(f"{result.name} times {factor}")
        copy.mkdir(exist_ok=True)
        for path in result.iterdir():
            with np.load(path) as file:
                np.savez(copy / path.name, **{**file, "values": factor * file["values"]})
        return copy
    if isinstance(result, tuple | list):
        return [times(factor, part) for part in result]
    return (result * factor).to(result.dtype) if isinstance(result, torch.Tensor) else result


def geomops_calls(function):
    folder, calls = str(Path(geomops.__file__).parent), []
    sys.setprofile(
        lambda frame, *_: frame.f_code.co_filename.startswith(folder) and calls.append(frame.f_code)
    )
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("run", list(tiny_runs()))
def test_a_benchmark_accepts_our_result_and_no_wrong_one_and_has_fair_peers(run):
    trial = Trial(run)
    (_, (result, *gradients)), *others = trial.results()
    if not others and not trial.problem.verify:
        assert trial.problem.peers, "nothing checks this case"
        pytest.skip("none of its peers is installed")
    trial.compare([result, *gradients], others)
    wrong = [[times(0, result), *gradients]]
    if isinstance(result, torch.Tensor) and result.is_floating_point():
        wrong.append(
            [result.flatten().index_fill(0, torch.tensor(0), torch.nan).view(result.shape), *gradients]
        )
    if gradients:
        wrong += [[result, *gradients[:-1], factor * gradients[-1]] for factor in (0, 1.1, torch.nan)]
    for each in wrong:
        with pytest.raises((AssertionError, ValueError)):
            trial.compare(each, others)
    for side in trial.sides[1:]:
        assert not (side.step and geomops_calls(lambda side=side: side.step(side.inputs))), side.name


def test_the_check_of_distances_fails_on_flipped_signs():
    distances = torch.randn(1000)
    flipped = torch.cat([-distances[:90], distances[90:]])
    assert checks.distance_error(distances, distances) == 0
    assert checks.distance_error(distances, flipped) == pytest.approx(0.09)
    assert checks.distance_error(distances, flipped, lambda places: distances[places] < 0) == pytest.approx(
        0.09
    )
    assert checks.distance_error(flipped, distances, lambda places: distances[places] < 0) == 0


def test_the_check_of_surfaces_ignores_order_and_fails_on_another_shape():
    vertices, faces = sphere = geomops.icosphere(2)
    order = torch.randperm(len(vertices))
    assert checks.surface_error(sphere, (vertices[order], order.argsort()[faces.flip(0)])) < 1e-12
    collapsed = vertices.mean(0).expand_as(vertices)
    for wrong in (
        (collapsed, faces),
        (vertices + 0.1, faces),
        (vertices, faces[::2]),
        (vertices * torch.nan, faces),
    ):
        assert checks.surface_error(sphere, wrong) > 0.4


def test_a_missing_peer_is_shown_as_missing(tmp_path):
    def build(setting, count):
        peers = {"eager": torch.sin, "absent": Peer(lambda: __import__("no_such_library"))}
        peers["miscompiled"] = Peer(lambda: torch.cos, compiled=True)
        return Problem([torch.randn(count)], torch.sin, peers)

    run = Run(Case("sine", tiny=(3,), build=build, family="field"), (3,), "first", BOTH)
    trial, path = Trial(run), tmp_path / "results.csv"
    with pytest.warns(UserWarning, match="off miscompiled's"):
        trial.check()
    results.update(path, run.key, list(trial.rows(0)), [run.key[:2]])
    assert [row["implementation"] for row in results.read(path)[run.key]] == [
        OURS,
        "eager",
        "absent",
        "miscompiled",
    ]
    assert "- Missing: absent (not installed), for sine." in report.section(path)
    assert "- Missing: miscompiled (its result is wrong), for sine." in report.section(path)


def test_every_size_of_a_benchmark_has_its_own_name():
    for device in "cpu", "cuda":
        runs = all_runs(device, everything=True)
        assert len({run.id for run in runs}) == len(runs)
    for case in all_cases():
        sizes = {*case.sizes, case.odd or case.tiny, case.tiny, *case.more, *case.gpu}
        assert len(set(map(case.size_name, sizes))) == len(sizes), case.name


@pytest.mark.skipif("avx2" not in native.instruction_sets(), reason="needs AVX2")
def test_the_benchmarks_hold_to_avx2_and_resume(tmp_path):
    path = tmp_path / "results.csv"
    command = (
        "-m",
        "benchmarks",
        "--cpu=avx2",
        "--device=cpu",
        "--tiny",
        "--resume",
        f"--results={path}",
        "-k",
    )
    assert python(*command, "dct_basis and tiny")[0] == 0
    assert "1 passed, 1 skipped" in python(*command, "(dct_basis or Grid.points) and tiny")[1]
    assert {row["instructions"] for rows in results.read(path).values() for row in rows} == {"avx2"}


def test_the_benchmark_tables_are_those_of_the_results_files():
    for page, text in report.updated_pages().items():
        assert page.read_text(encoding="utf-8") == text
