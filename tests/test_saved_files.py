"""Files that a released geomops wrote still open. Each format version keeps its files in saved/, for good."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import geomops

from .meshes import box_distance
from .scene import CONSTANTS
from .support import assert_close

SAVED = Path(__file__).parent / "saved"


def results_of(objects):
    x = torch.arange(24.0).sin().view(8, 3)
    return [
        geomops.laplacian_loss(torch.cat([x, 2 * x]), objects["packed"]),
        geomops.laplacian(x, objects["graph"]),
        objects["matrix"](x),
        objects["conv"](x),
        objects["pool"](x),
        objects["sdf"](x, mesh_index=torch.arange(2)),
        objects["body"](x[0, :1], x[:2].flatten()).vertices,
        objects["grid"].points(),
        geomops.PCA.from_state_dict(objects["pca state"])(x),
        geomops.BilinearModel.from_state_dict(objects["bilinear state"])(x),
    ]


def test_pickles_and_state_dicts_of_version_1():
    objects = pickle.loads((SAVED / "objects-1.pickle").read_bytes())
    assert_close(results_of(objects), objects["results"])


def test_an_autoencoder_of_version_1():
    x = torch.arange(24.0).sin().view(8, 3)
    expected = pickle.loads((SAVED / "objects-1.pickle").read_bytes())["autoencoder result"]
    assert_close(geomops.nn.MeshAutoencoder.load(SAVED / "autoencoder-1.pt")(x), expected)


def test_an_sdf_file_of_version_1():
    values, grid = geomops.load_sdf(SAVED / "cube-1.npz")
    assert_close(values, box_distance(grid.points()))


def test_a_samples_file_of_version_1():
    with np.load(SAVED / "cube-samples-1.npz") as file:
        assert file["format_version"] == 1
        points, values = file["points"] * file["scale"] + file["center"], file["values"] * file["scale"]
    assert_close(torch.from_numpy(values).float(), box_distance(torch.from_numpy(points)).float())


def test_a_newer_pickle_is_refused():
    with pytest.raises(ValueError, match="format version 2"):
        object.__new__(geomops.Topology).__setstate__({"version": 2})


def test_a_pca_state_of_version_2():
    samples = torch.arange(40.0).sin().view(8, 5)  # Of rank 2.
    pca = geomops.PCA.from_state_dict(torch.load(SAVED / "pca-2.pt"))
    assert pca.empty.tolist() == [False, False, True]
    assert_close(pca(samples), samples)


def test_every_released_class_and_function_opens_under_its_former_module():
    """In a new process, where the pickle itself is the first to import geomops."""
    code = f"""
import pickle
saved = pickle.load(open({str(SAVED / "names-1.pickle")!r}, "rb"))
import geomops
assert [name for name, found in saved["functions"].items() if found is not eval(name)] == []
assert type(saved["closest"]) is geomops.Closest and saved["closest"].point.tolist() == [[0, 1, 2]]
assert type(saved["moments"]) is geomops.HeatmapMoments and type(saved["samples"]) is geomops.SurfaceSamples
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(geomops.__file__).parents[1], check=True)


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_pickle_names_only_stable_paths(name):
    modules = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    original = CONSTANTS[name]()
    assert type(Spy(io.BytesIO(pickle.dumps(original))).load()) is type(original)
    assert {m for m in modules if m.startswith("geomops")} <= {"geomops", "geomops.nn", "geomops.prepared"}
