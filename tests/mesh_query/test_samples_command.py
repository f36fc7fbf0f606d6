import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import geomops
from geomops.cli.main import main
from tests.meshes import box_distance, cube
from tests.messy_meshes import double_sided


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    pytest.importorskip("tqdm")
    monkeypatch.chdir(tmp_path)


def write_obj(path, vertices, faces):
    lines = [f"v {x} {y} {z}" for x, y, z in vertices.tolist()]
    lines += [f"f {a} {b} {c}" for a, b, c in (faces + 1).tolist()]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n")


def samples(path, output, *options, count=300):
    return main(["samples", path, "-o", output, "--count", str(count), *options])


def read(path):
    with np.load(path) as file:
        return {name: torch.from_numpy(file[name]) for name in file}


def contents(folder):
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def test_the_samples_of_a_double_sided_cube_far_from_the_origin(device_backend):
    vertices, faces = double_sided(cube(torch.float64))
    write_obj("cube.obj", torch.cat([vertices + 4e6, torch.zeros(1, 3)]), faces)
    state = torch.get_rng_state()
    assert samples("cube.obj", "out.npz", "--device", device_backend.device, count=4001) == 0
    assert torch.equal(state, torch.get_rng_state())
    file = read("out.npz")
    assert sorted(file) == ["center", "format_version", "points", "scale", "values"]
    points, values, scale = file["points"], file["values"], file["scale"]
    assert (points.shape, values.shape, file["format_version"]) == ((4001, 3), (4001,), 1)
    assert points.dtype == values.dtype == torch.float32
    assert file["center"].tolist() == [4e6 + 0.5] * 3
    assert scale.item() == pytest.approx(1.03 * 0.75**0.5)
    assert (values - box_distance(points.double() * scale + 0.5) / scale).abs().max() < 1e-6
    uniform = points[values > 0.25]
    assert (uniform.amin(0) < -0.9).all() and (uniform.amax(0) > 0.9).all() and uniform.abs().max() <= 1
    for half in values.chunk(2):
        assert 0.015 < (half.abs() > 0.2).float().mean() < 0.05
        assert 0.4 < (half < 0).float().mean() < 0.55
        assert 0.015 < half.abs().median() < 0.022


def test_both_commands_take_the_side_of_a_floor():
    write_obj("floor.obj", torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]]), torch.tensor([[0, 1, 2]]))
    assert samples("floor.obj", "solid.npz") == samples("floor.obj", "normal.npz", "--sign", "normal") == 0
    assert (read("solid.npz")["values"] >= 0).all()
    file = read("normal.npz")
    assert torch.equal(file["values"] < 0, file["points"][:, 2] < 0)
    assert main(["sdf", "floor.obj", "-o", "grid.npz", "--resolution", "6", "--sign", "normal"]) == 0
    values, grid = geomops.load_sdf("grid.npz")
    assert torch.equal(values < 0, grid.points()[..., 2] < 0)


def test_a_folder_goes_on_past_bad_meshes_and_resumes(capsys):
    for name in "in/a/b.obj", "in/a/b.OBJ.obj", "in/z.obj", "in/.hidden/c.obj":
        write_obj(name, *cube())
    write_obj("in/line.obj", torch.arange(9.0).view(3, 3)[:, :1] * torch.eye(3)[0], torch.tensor([[0, 1, 2]]))
    write_obj("in/point.obj", torch.zeros(3, 3), torch.tensor([[0, 1, 2]]))
    Path("in/a/broken.obj").write_text("v 0 0 0\n")
    Path("in/notes.txt").write_text("no mesh")
    Path("in/a/loop").symlink_to("..")
    assert samples("in", "out") == 1
    shown = capsys.readouterr().err
    for name, cause in (
        ("broken.obj", "no faces"),
        ("line.obj", "area"),
        ("point.obj", "size"),
        ("100%", "6/6"),
    ):
        assert any(name in line and cause in line for line in shown.splitlines()), shown
    first = contents("out")
    assert sorted(first) == ["a/b.OBJ.obj.npz", "a/b.obj.npz", "z.obj.npz"]
    assert len(set(first.values())) == 3

    for name in "a/broken.obj", "line.obj", "point.obj":
        Path("in", name).unlink()
    Path("out/z.obj.npz").write_bytes(first["z.obj.npz"][:-200])
    Path("out/a/b.OBJ.obj.npz").unlink()
    os.utime("out/a/b.obj.npz", (1, 1))
    assert samples("in", "out") == 0
    assert "2 written, 1 finished earlier" in capsys.readouterr().out
    assert Path("out/a/b.obj.npz").stat().st_mtime == 1
    assert contents("out") == first


def test_a_file_of_other_options_or_of_an_edited_mesh_is_not_finished():
    vertices, faces = cube()
    write_obj("cube.obj", vertices, faces)
    Path("out").mkdir()
    seen = set()
    for options in (), ("--seed", "-1"), ("--sign", "normal"), ("--count", "1"), ():
        assert samples("cube.obj", "out", *options) == 0
        seen.add(read("out/cube.obj.npz")["points"].numpy().tobytes())
    assert len(seen) == 4
    write_obj("cube.obj", vertices + 1, faces)
    assert samples("cube.obj", "out") == 0
    assert read("out/cube.obj.npz")["center"].tolist() == [1.5] * 3


def test_a_job_stopped_while_it_writes_leaves_nothing(monkeypatch):
    def stop(*_):
        assert signal.getsignal(signal.SIGTERM) is not earlier  # Else the signal would end the tests.
        signal.raise_signal(signal.SIGTERM)

    earlier = signal.getsignal(signal.SIGTERM)
    write_obj("in/cube.obj", *cube())
    monkeypatch.setattr(np, "save", stop)
    assert samples("in", "out") == 130
    assert contents("out") == {}
    assert signal.getsignal(signal.SIGTERM) is earlier


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.obj", "out.npz"), "missing.obj does not exist"),
        (("cube.obj", "cube.obj"), "different files"),
        (("cube.obj", "out.npz", "--count", "0"), "--count"),
        (("cube.obj", "out.npz", "--count", str(10**14)), "--count"),
        (("empty", "out"), "holds no"),
        ((".", "cube.obj"), "cube.obj"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(arguments, message, capsys):
    write_obj("cube.obj", *cube())
    Path("empty").mkdir()
    before = contents(".")
    assert samples(*arguments) == 1
    assert message in capsys.readouterr().err
    assert contents(".") == before


def test_two_ranks_write_what_one_process_does_though_one_of_them_only_fails():
    for i in range(0, 40, 2):
        write_obj(f"in/{i + 1:02}.obj", *geomops.icosphere(2))
        Path(f"in/{i:02}.obj").write_text("")
    torchrun = (
        "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 "
        "--local-addr=127.0.0.1 -m geomops samples in -o shared --count 20000"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(geomops.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *torchrun.split()], capture_output=True, text=True, env=environment
    )
    assert done.returncode != 0
    assert "rank 0: 0 written, 0 finished earlier, 20 failed" in done.stdout, done.stderr[-3000:]
    assert "rank 1: 20 written" in done.stdout
    assert samples("in", "alone", count=20_000) == 1
    assert contents("shared") == contents("alone")
