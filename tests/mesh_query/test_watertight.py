import numpy as np
import pytest
import torch

import geomops
from geomops.fields.watertight import enclosed_nodes
from tests.meshes import box_distance, cube, joined, sheet
from tests.messy_meshes import MESSY, box, judged_points, reversed_mesh

REAL = "chair_model.obj", "cycloidal.ply", "makehuman_with_helpers.obj", "open_bust.obj", "plate_holes.STL"


def components(count, first, second):
    sparse = pytest.importorskip("scipy.sparse")
    graph = sparse.coo_matrix((np.ones(len(first)), (first.numpy(), second.numpy())), shape=(count, count))
    return torch.from_numpy(sparse.csgraph.connected_components(graph, directed=False)[1]).long()


def shell_volumes(vertices, faces):
    """Asserts that the mesh is a closed, oriented manifold, and gives the signed volume of each component."""
    count, tails, heads = len(vertices), faces.flatten(), faces.roll(-1, 1).flatten()
    edges, order = (tails * count + heads).sort()
    assert (edges.diff() > 0).all()
    assert torch.equal((heads * count + tails).sort().values, edges)
    twins = order[torch.searchsorted(edges, heads * count + tails)]
    around_vertex = twins - twins % 3 + (twins + 1) % 3
    assert components(len(tails), torch.arange(len(tails)), around_vertex).max() + 1 == count
    assert len(np.unique(vertices.numpy(), axis=0)) == count
    volumes = (vertices.double() - vertices.double().mean(0))[faces].det() / 6
    return components(count, tails, heads)[faces[:, 0]].bincount(volumes)


def check_wrapping(vertices, faces, resolution):
    wrapped = geomops.make_watertight(vertices, faces, resolution)
    assert (shell_volumes(*wrapped) > 0).all()
    corners = vertices[faces].flatten(0, 1)
    cell = (corners.amax(0) - corners.amin(0)).max() / resolution
    on_result = torch.cat([wrapped[0], wrapped[0][wrapped[1]].mean(1)])
    assert geomops.mesh_sdf(on_result, vertices, faces, signed=False).max() < 2 * cell
    topology = geomops.Topology(faces, len(vertices))
    on_input = torch.cat([corners, geomops.sample_surface(vertices, topology, 5000).points])
    assert (geomops.winding_number(on_input, *wrapped) - 1).abs().max() < 0.01
    return wrapped


@pytest.mark.parametrize("kind", MESSY)
def test_a_messy_mesh_becomes_a_solid(kind):
    vertices, faces = MESSY[kind]()
    wrapped = check_wrapping(vertices, faces, 32)
    hidden, _ = judged_points(vertices, faces, 500)
    assert (geomops.winding_number(hidden, *wrapped) > 0.5).sum() >= 0.985 * len(hidden)


@pytest.mark.parametrize("name", REAL)
def test_real_meshes(real_mesh, name):
    check_wrapping(*real_mesh(name), 64)


@pytest.mark.parametrize("resolution", [1, 2, 7, 24])
def test_random_triangles_and_slivers(resolution):
    corners = torch.randn(40, 1, 3) + torch.randn(40, 3, 3) * torch.logspace(-4, 0, 40).view(-1, 1, 1)
    corners[::5, 2] = corners[::5, 1]
    check_wrapping(corners.flatten(0, 1), torch.arange(120).view(-1, 3), resolution)


@pytest.mark.parametrize("turned", [False, True])
def test_a_sheet_is_covered_without_holes(turned):
    vertices, faces = sheet(3, 3)
    turn = torch.linalg.qr(torch.randn(3, 3))[0] if turned else torch.eye(3)
    new_vertices, new_faces = check_wrapping(vertices @ turn, faces, 30)
    assert len(new_vertices) - len(new_faces) // 2 == 2  # Euler's number of a sphere.


def test_buried_faces_and_cavities_leave_no_trace(device_backend):
    inner = reversed_mesh(box((0.2, 0.2, 0.2), (0.8, 0.8, 0.8))), box((0.45, 0.45, 0.45), (0.55, 0.55, 0.55))
    vertices, faces = joined(cube(), *inner)
    wrapped = geomops.make_watertight(device_backend.tensor(vertices, grad=True), faces, 20)
    assert all(x.device.type == device_backend.device and not x.requires_grad for x in wrapped)
    new_vertices, new_faces = (x.cpu() for x in wrapped)
    assert len(shell_volumes(new_vertices, new_faces)) == 1
    assert (20 * box_distance(new_vertices) - 0.9).abs().max() < 0.1


def test_separate_parts_stay_apart():
    wrapped = check_wrapping(*joined(cube(), box((2.0, 0, 0), (3, 1, 1))), 30)
    assert len(shell_volumes(*wrapped)) == 2


def test_a_node_exactly_on_the_offset_gives_distinct_vertices():
    vertices, faces = joined(box((0.0, 0, 0), (10, 10, 1)), box((2.1, 2.1, 0), (6.1, 6.1, 9.1)), cube())
    check_wrapping(*joined((vertices, faces), box((9.0, 9, 9), (10, 10, 10))), 10)


@pytest.mark.parametrize(("scale", "shift"), [(1e-20, 0), (1e20, 0), (1, 4e6)])
def test_size_place_and_unused_vertices_do_not_matter(scale, shift):
    vertices, faces = cube(torch.float64)
    moved = torch.cat([vertices * scale + shift, torch.full((1, 3), 1e100, dtype=torch.float64)])
    found, _ = geomops.make_watertight(moved.numpy(), geomops.Topology(faces, 9), 10)
    assert found.dtype == torch.float64
    assert (10 * box_distance((found - shift) / scale) - 0.9).abs().max() < 0.1


@pytest.mark.parametrize("share", [0.2, 0.33, 0.6, 1])
def test_enclosed_nodes_are_those_that_scipy_fills(device_backend, share):
    ndimage = pytest.importorskip("scipy.ndimage")
    walls = np.pad((torch.rand(17, 12, 21) >= share).numpy(), 1)
    found = enclosed_nodes(torch.from_numpy(~walls).to(device_backend.device))
    assert np.array_equal(found.cpu().numpy(), ndimage.binary_fill_holes(walls) & ~walls)


def test_bad_input_is_named():
    vertices, faces = cube()
    for arguments, message in [
        ((vertices, faces, 0), "resolution"),
        ((vertices, faces[:0]), "empty"),
        ((vertices * 0, faces), "positive length"),
        ((vertices / 0, faces), "finite"),
        ((vertices[None], faces), "vertices"),
        ((vertices, faces + 1), "faces"),
    ]:
        with pytest.raises(ValueError, match=message):
            geomops.make_watertight(*arguments)
    with pytest.raises((MemoryError, ValueError), match="resolution of 100000"):
        geomops.make_watertight(vertices, faces, 100_000)
