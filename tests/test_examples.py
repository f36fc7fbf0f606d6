import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import geomops

from .meshes import unwelded

ROOT = Path(__file__).parents[1]


def run_example(tmp_path, name, *arguments, launcher=()):
    command = [sys.executable, *launcher, ROOT / "examples" / f"{name}.py", *arguments, "--output", tmp_path]
    environment = os.environ | {"PYTHONPATH": str(Path(geomops.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000
    return done


def figures(tmp_path, name, *arguments, launcher=()):
    """Runs an example, and returns the number in each line that it prints."""
    done = run_example(tmp_path, name, *arguments, launcher=launcher)
    return [float(number) for number in re.findall(r": (-?[\d.]+)", done.stdout)]


def test_keypoints(tmp_path):
    plain, debiased = figures(tmp_path, "keypoints", "--quick")
    assert debiased < plain / 2


def test_two_ranks_train_the_autoencoders_as_one_process_does(tmp_path):
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    alone, shared = (
        figures(tmp_path, "autoencoder", "--quick", launcher=launcher) for launcher in ((), torchrun)
    )
    assert len(alone) == len(shared) == 6
    assert shared[:4] == pytest.approx(
        alone[:4], rel=1e-3
    )  # The last two draw noise of the size of their part.


def test_the_autoencoder_on_a_folder_names_the_meshes_that_differ(tmp_path):
    (vertices, faces), data = geomops.shapes.blob(3), tmp_path / "data"
    for index in range(14):
        (data / f"subject {index % 2}").mkdir(parents=True, exist_ok=True)
        geomops.save_mesh(
            data / f"subject {index % 2}" / f"{index}.ply", (90 + index) * vertices + 500, faces
        )
    geomops.save_mesh(data / "a first.obj", vertices, faces.flip(1))
    geomops.save_mesh(data / "coarse.obj", *geomops.shapes.blob(2))
    done = run_example(tmp_path, "autoencoder", data, "--quick")
    assert re.findall(r"data.(.*) is left out", done.stderr) == ["a first.obj", "coarse.obj"]
    model = geomops.nn.MeshAutoencoder.load(tmp_path / "autoencoder.pt")
    assert model.faces.equal(faces)
    shape = 100 * vertices + 500
    assert (model(shape) - shape).norm(dim=1).mean() < 10


@pytest.mark.exhaustive
def test_fit_body(tmp_path):
    pytest.importorskip("anny")
    start, from_keypoints, from_scan = figures(tmp_path, "fit_body", "--quick")
    assert from_keypoints < start / 3
    assert from_scan < from_keypoints / 2


def test_neural_sdf_on_a_users_soup(tmp_path):
    vertices, faces = unwelded(*geomops.shapes.blob(3))
    geomops.save_mesh(tmp_path / "mine.stl", 100 * vertices + 500, faces)
    assert figures(tmp_path, "neural_sdf", tmp_path / "mine.stl", "--quick")[0] < 2
    assert geomops.load_mesh(tmp_path / "neural_sdf.obj")[0].mean().item() == pytest.approx(500, abs=20)


def test_shape_from_image(tmp_path):
    seeing, blind = figures(tmp_path, "shape_from_image", "--quick")
    assert seeing > max(1.5 * blind, 0.35)


def test_fit_template(tmp_path):
    before, after = figures(tmp_path, "fit_template", "--quick")
    assert after < before / 5


def test_fit_template_of_a_cloud_to_a_users_scan(tmp_path):
    points = 100 * geomops.shapes.blob(3)[0] + 500
    np.save(tmp_path / "template.npy", points)
    np.savetxt(tmp_path / "scan.xyz", points + 10)
    arguments = tmp_path / "template.npy", "--scan", tmp_path / "scan.xyz", "--quick"
    before, after = figures(tmp_path, "fit_template", *arguments)
    assert after < before / 5
    assert (geomops.load_points(tmp_path / "fitted.xyz").points - points - 10).norm(dim=1).mean() < 2


def test_large_steps(tmp_path):
    pytest.importorskip("qdldl")
    _, _, distance, flipped = figures(tmp_path, "large_steps", "--quick")
    assert distance < 0.2
    assert flipped == 0


def test_the_basis_of_real_motion_approaches_the_dct(tmp_path, data_file):
    assert min(figures(tmp_path, "motion_basis", *sorted(data_file("mocap").glob("*.bvh")))) > 0.9


def test_heatmap_bias(tmp_path):
    plain, debiased, _, _, dragged, windowed = figures(tmp_path, "heatmap_bias")
    assert min(plain, dragged) > 10
    assert max(debiased, windowed) < 1
