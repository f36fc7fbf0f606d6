import math

import pytest
import torch

import geomops
from geomops import weld
from geomops.shapes import blob
from tests.meshes import cube, unwelded

NO_FACES = torch.empty(0, 3, dtype=torch.int64)


def by_every_pair(points, tolerance):
    kept, index = [], []
    for point in points:
        near = [i for i, other in enumerate(kept) if math.dist(point, other) <= tolerance]
        index.append(near[0] if near else len(kept))
        kept += [] if near else [point]
    return kept, index


@pytest.mark.parametrize("tolerance", [0, 5e-324, 1e-20, 0.01, 0.25, 0.4, 3, 1e308])
@pytest.mark.parametrize("offset", [0, 4e6])
def test_each_vertex_joins_the_first_kept_one_in_reach(tolerance, offset):
    lattice = torch.randint(-3, 4, (300, 3)).double() / 4
    points = torch.cat([lattice, lattice + 0.01 * torch.randn(300, 3), -0.0 * lattice[:9]]) - offset
    points, faces = points[torch.randperm(len(points))], torch.randint(len(points), (50, 3))
    kept, index = by_every_pair(points.tolist(), tolerance)
    welded = weld(points, faces, tolerance=tolerance)
    assert (welded.vertices.tolist(), welded.index.tolist()) == (kept, index)
    assert torch.equal(welded.faces, torch.tensor(index)[faces])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_soup_closes_on_its_own_device_and_gradients_reach_first_occurrences(device_backend, dtype):
    soup, faces = unwelded(*cube())
    vertices = device_backend.tensor(soup, dtype, grad=True)
    welded = weld(vertices, geomops.Topology(faces))
    assert {tensor.device for tensor in welded} == {vertices.device}
    assert welded.vertices.shape == (8, 3)
    assert torch.equal(welded.vertices[welded.faces].flatten(0, 1), vertices)
    welded.vertices.sum().backward()
    rows = soup.tolist()
    assert vertices.grad[:, 0].tolist() == [rows.index(row) == i for i, row in enumerate(rows)]


def test_a_tolerance_closes_a_jittered_soup():
    vertices, faces = blob(3)
    soup, corners = unwelded(vertices, faces)
    welded = weld((soup + 1e-6 * torch.randn_like(soup)).numpy(), corners.numpy(), tolerance=1e-4)
    assert len(welded.vertices) == len(vertices)
    assert geomops.MeshSDF(welded.vertices, welded.faces).is_closed


@pytest.mark.parametrize("spread", [0, 1e-4])
def test_half_a_million_vertices_in_two_places(spread):
    """Comparing every pair would not end."""
    places = torch.arange(500_000) % 2
    welded = weld(places[:, None] + spread * torch.rand(len(places), 3), NO_FACES, tolerance=2 * spread)
    assert torch.equal(welded.index, places)


def test_an_empty_mesh():
    assert [x.shape for x in weld(torch.empty(0, 3), NO_FACES)] == [(0, 3), (0, 3), (0,)]


@pytest.mark.parametrize(
    ("vertices", "tolerance", "message"),
    [
        (cube()[0], -1, "tolerance"),
        (cube()[0], math.nan, "tolerance"),
        (cube()[0].log(), 0, "finite"),
        (cube()[0][:7], 0, "index 7"),
        (cube()[0][None], 0, "shape"),
    ],
)
def test_bad_input(vertices, tolerance, message):
    with pytest.raises(ValueError, match=message):
        weld(vertices, cube()[1], tolerance=tolerance)
