"""Queries that lie close together, which the CPU sorts, and then searches and signs in clusters."""

import math

import pytest
import torch

import geomops
from geomops import Grid, MeshSDF
from tests.meshes import box_distance, cube, joined
from tests.messy_meshes import reversed_mesh, tiled_cube

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def assert_equal_distances(found, expected, size=1):
    torch.testing.assert_close(found.cpu().double(), expected, rtol=3e-7, atol=1e-6 * size, equal_nan=True)


@pytest.mark.parametrize("count", [3, 11, 12, 64, 65, 129, 1024, 1025, 9000, 2**19 + 1])
def test_every_size_of_cluster_packet_and_run(fast_backend, count, threads):
    points = (torch.rand(count, 3) - 0.5) * min(0.03 * count ** (1 / 3), 2) + torch.tensor([1, 0.98, 0.9])
    found = MeshSDF(fast_backend.tensor(tiled_cube(9)[0]), tiled_cube(9)[1])(fast_backend.tensor(points))
    assert_equal_distances(found, box_distance(points.double()))


@DTYPES
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_signs_among_solids_that_cross_and_a_cavity(fast_backend, dtype, size):
    vertices, faces = tiled_cube(5, dtype)
    turn = torch.linalg.matrix_exp(
        torch.tensor([[0, 0.3, 0.5], [-0.3, 0, 0.2], [-0.5, -0.2, 0]], dtype=dtype)
    )
    mesh = joined(
        (vertices, faces), (vertices @ turn + 0.7, faces), reversed_mesh((0.3 * vertices + 0.1, faces))
    )
    points = 2 * torch.rand(30_000, 3, dtype=dtype) - 0.2
    first, second, cavity = (
        box_distance(points),
        box_distance((points - 0.7) @ turn.T),
        box_distance((points - 0.1) / 0.3),
    )
    distance = torch.stack([first, second, 0.3 * cavity]).abs().amin(0).double()
    expected = distance.where(((first > 0) | (cavity < 0)) & (second > 0), -distance)
    found = MeshSDF(fast_backend.tensor(mesh[0] * size, dtype), mesh[1])(
        fast_backend.tensor(points * size, dtype)
    )
    assert_equal_distances(found, expected * size, size)


@DTYPES
@pytest.mark.parametrize("nodes", [25, 26, 28])
def test_signs_where_nodes_and_the_centres_of_clusters_lie_on_faces_and_edges(fast_backend, dtype, nodes):
    vertices, faces = tiled_cube(5, dtype)
    sdf = MeshSDF(fast_backend.tensor(vertices, dtype), faces)
    for lower in -0.25, -3 / 32, -7 / 32:
        grid = Grid(lower, lower + (nodes - 1) / 16, (nodes,) * 3)
        points = grid.points(dtype=dtype)
        for found in geomops.sample_grid(sdf, grid), sdf(points.to(fast_backend.device)):
            assert torch.equal(found.sign().cpu(), box_distance(points).sign())


@pytest.mark.parametrize("stray", [1e6, 1e19, 3e38, math.nan])
@pytest.mark.parametrize("max_distance", [math.inf, 0.1])
def test_stray_queries_do_not_disturb_their_clusters(fast_backend, stray, max_distance):
    points = 1.4 * torch.rand(5000, 3) - 0.2
    points[1:400:2, 0], points[-200:] = stray, points[0]
    sdf = MeshSDF(fast_backend.tensor(cube()[0]), cube()[1], max_distance=max_distance)
    expected = box_distance(points.double()).clamp(-max_distance, max_distance)
    assert_equal_distances(sdf(fast_backend.tensor(points)), expected)


def test_sparse_queries_on_a_fine_sphere_and_dense_ones_at_its_centre(fast_backend):
    vertices, faces = geomops.icosphere(5)
    points = torch.cat([torch.randn(2000, 3), 1e-3 * torch.randn(300, 3)])
    found = MeshSDF(fast_backend.tensor(vertices), faces)(fast_backend.tensor(points)).cpu()
    assert (found - (points.norm(dim=1) - 1 + 1.5e-4)).abs().max() < 1.6e-4


def test_ties_go_to_the_lowest_face_in_clusters_too(fast_backend):
    vertices, faces = joined(cube(), cube())
    points = 0.2 * torch.rand(3000, 3) + torch.tensor([0.6, 0.1, 1])
    assert MeshSDF(fast_backend.tensor(vertices), faces).closest(fast_backend.tensor(points)).face.max() < 12
