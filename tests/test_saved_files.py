"""Files that a released geomops wrote still open. Each format version keeps its files in saved/, for good."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import geomops

from .meshes import box_distance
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
