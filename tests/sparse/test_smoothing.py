import functools

import pytest
import torch

import geomops
from geomops import Topology, laplacian_smooth, taubin_smooth
from tests.support import assert_close, assert_matches_reference

from .meshes import dense_laplacian, for_meshes, named_mesh


def rough_sphere():
    """Rough enough to have negative cotangent weights."""
    vertices, faces = geomops.icosphere(1, dtype=torch.float64)
    return vertices + 0.15 * torch.randn_like(vertices), faces


@pytest.mark.parametrize("weights", ["uniform", "cotangent"])
def test_smoothing_takes_the_steps_that_it_is_given(weights):
    vertices, faces = rough_sphere()
    topology, identity = Topology(faces), torch.eye(len(vertices))
    matrix = dense_laplacian(vertices, faces, weights, clamp=True)
    assert weights == "uniform" or not torch.allclose(matrix, dense_laplacian(vertices, faces, weights))
    smoothed = laplacian_smooth(vertices, topology, iterations=3, step=0.3, weights=weights)
    assert_close(smoothed, (identity - 0.3 * matrix).matrix_power(3) @ vertices, 1e-11)
    smoothed = taubin_smooth(vertices, topology, iterations=2, step=0.3, inflate=0.4, weights=weights)
    both = (identity + 0.4 * matrix) @ (identity - 0.3 * matrix)
    assert_close(smoothed, both @ both @ vertices, 1e-11)


def test_a_step_and_its_gradient_on_every_back_end(backend):
    vertices, faces = rough_sphere()
    topology = Topology(faces).to(backend.device)
    step = torch.eye(len(vertices)) - 0.3 * dense_laplacian(vertices, faces, "uniform")
    poses = backend.tensor(vertices + torch.randn(5, 1, 3))
    assert_matches_reference(lambda v: laplacian_smooth(v, topology, step=0.3), step.matmul, [poses])


def test_cotangent_smoothing_has_derivatives_of_every_kind():
    vertices, faces = rough_sphere()
    smooth = functools.partial(taubin_smooth, topology=Topology(faces), iterations=1, weights="cotangent")
    assert torch.autograd.gradcheck(smooth, vertices.requires_grad_(), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(smooth, vertices, fast_mode=True, check_fwd_over_rev=True)


def test_the_defaults_are_those_of_the_manual():
    vertices, faces = rough_sphere()
    topology, identity = Topology(faces), torch.eye(len(vertices))
    matrix = dense_laplacian(vertices, faces, "uniform")
    assert_close(laplacian_smooth(vertices, topology), vertices - 0.5 * matrix @ vertices, 1e-11)
    both = (identity + 0.53 * matrix) @ (identity - 0.5 * matrix)
    assert_close(taubin_smooth(vertices, topology), both.matrix_power(10) @ vertices, 1e-11)
    assert torch.equal(taubin_smooth(vertices, topology, iterations=0), vertices)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"inflate": -0.53}, "inflate"), ({"iterations": -1}, "iterations"), ({"weights": "cot"}, "weights")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        taubin_smooth(torch.eye(3), Topology([[0, 1, 2]]), **options)


@pytest.mark.parametrize("weights", ["uniform", "cotangent"])
def test_taubin_smoothing_removes_noise_without_shrinking(weights):
    sphere, faces = geomops.icosphere(3)
    noisy, topology = sphere * (1 + 0.02 * torch.randn(len(sphere), 1)), Topology(faces)
    taubin = taubin_smooth(noisy, topology, weights=weights).norm(dim=1)
    assert taubin.std() < 0.01
    assert taubin.mean().item() == pytest.approx(1, abs=0.01)
    assert 0.9 < laplacian_smooth(noisy, topology, iterations=10, weights=weights).norm(dim=1).mean() < 0.96


@for_meshes("blob", "stanford-bunny.obj")
def test_long_cotangent_smoothing_of_a_noisy_scan_lowers_its_largest_error(name):
    vertices, faces = named_mesh(name)
    topology, sdf = Topology(faces, len(vertices)), geomops.MeshSDF(vertices, faces, signed=False)
    edge = vertices[topology.edges].diff(dim=1).norm(dim=-1).mean()
    noisy = vertices + 0.3 * edge * torch.randn_like(vertices)
    smoothed = taubin_smooth(noisy, topology, iterations=100, weights="cotangent")
    assert sdf(smoothed[faces.unique()]).max() < 0.75 * sdf(noisy[faces.unique()]).max()
