import math

import numpy as np
import pytest
import torch

import geomops
from geomops.shapes import blob
from tests.meshes import bowl, cube, joined, sheet, unwelded
from tests.support import assert_close


def topology_of(faces):
    """The pieces, holes and Euler characteristic of an oriented manifold. Anything else fails."""
    csgraph, sparse = pytest.importorskip("scipy.sparse.csgraph"), pytest.importorskip("scipy.sparse")

    def pieces(pairs):
        nodes, pairs = np.unique(np.array(pairs, int).ravel(), return_inverse=True)
        graph = sparse.coo_array((np.ones(len(pairs) // 2), (pairs[::2], pairs[1::2])), [len(nodes)] * 2)
        return csgraph.connected_components(graph, directed=False)[0] if len(nodes) else 0

    corners = [(*face[k:], *face[:k]) for face in faces.tolist() for k in range(3)]
    sides, count = {(a, b) for a, b, _ in corners}, int(faces.max()) + 1
    assert len(sides) == len(corners) == 3 * len({frozenset(corner) for corner in corners})
    used = len(faces.unique())
    assert pieces([(a * count + b, a * count + c) for a, b, c in corners]) == used, "a vertex has two fans"
    boundary = [(a, b) for a, b in sides if (b, a) not in sides]
    return pieces(list(sides)), pieces(boundary), used - (len(sides) + len(boundary)) // 2 + len(faces)


def torus(around=40, across=16):
    u, v = (torch.cartesian_prod(torch.arange(around) / around, torch.arange(across) / across) * math.tau).T
    vertices = torch.stack([(2 + v.cos()) * u.cos(), (2 + v.cos()) * u.sin(), v.sin()], 1)
    faces = sheet(around + 1, across + 1)[1]
    return vertices, faces // (across + 1) % around * across + faces % (across + 1) % across


def cone(count=3000):
    angles, rim = torch.arange(count) * math.tau / count, torch.arange(count)
    vertices = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    faces = torch.stack([rim, rim.roll(-1), torch.full_like(rim, count)], 1)
    return torch.cat([vertices, torch.tensor([[0, 0, 1.0]])]), faces


def noisy_scan():
    vertices, faces = blob(4)
    is_seen = (vertices[faces].mean(1)[:, 2].abs() < 0.8 * vertices[:, 2].max()) | (
        vertices[faces[:, 0], 2] < 0
    )
    return vertices + 0.005 * torch.randn_like(vertices), faces[is_seen]


SHAPES = {
    "torus": torus,
    "flat sheet": lambda: sheet(24, 31),
    "strip": lambda: sheet(2, 200),
    "cone": cone,
    "scan": noisy_scan,
    "head with eyes": lambda: joined(blob(3), *[(0.1 * blob(1)[0] + x, blob(1)[1]) for x in (-0.3, 0.3)]),
    "far away": lambda: (blob(3)[0].double() + 4e6, blob(3)[1]),
    "half": lambda: (blob(3)[0].half(), blob(3)[1]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_levels_have_the_sizes_asked_for_and_the_topology_of_the_mesh(name):
    vertices, faces = SHAPES[name]()
    levels = geomops.mesh_hierarchy(vertices, faces, (4, 2.5, 3))
    count, expected = len(faces.unique()), topology_of(faces)
    for factor, coarse, triangles, down in zip(
        (4, 2.5, 3), levels.vertices[1:], levels.faces[1:], levels.down, strict=True
    ):
        count = round(count / factor)
        assert len(coarse) == len(triangles.unique()) == len(down.indices()[1].unique()) == count
        assert topology_of(triangles) == expected


def test_a_flat_sheet_keeps_its_outline_and_does_not_fold():
    levels = geomops.mesh_hierarchy(*sheet(24, 31), (4, 4, 4))
    for vertices, faces in zip(levels.vertices, levels.faces, strict=True):
        a, b, c = vertices[faces].unbind(1)
        areas = torch.linalg.cross(b - a, c - a)[:, 2] / 2
        assert areas.min() > 0
        assert areas.sum() == 23 * 30


@pytest.mark.parametrize("scale", [1e-5, 1e3])
def test_the_hierarchy_keeps_the_shape(scale):
    vertices, faces = blob(4)
    levels = geomops.mesh_hierarchy(vertices * scale, faces, (4, 4))
    assert [len(v) for v in levels.vertices] == pytest.approx([2562, 642, 162], rel=0.05)
    for fine, coarse, down, up in zip(
        levels.vertices, levels.vertices[1:], levels.down, levels.up, strict=False
    ):
        assert_close(down @ fine, coarse, 0)
        assert_close(up @ coarse, fine, 0.04)
        assert_close(up.to_dense().sum(1), torch.ones(len(fine)))


def assert_near_qslim(levels):
    """qslim may move vertices off the surface, and ours stay on it."""
    igl = pytest.importorskip("igl")
    for level, faces in enumerate(levels.faces[1:]):
        used, triangles = levels.faces[level].unique(return_inverse=True)
        fine = levels.vertices[level][used].double().numpy()
        theirs = igl.qslim(fine, triangles.numpy(), len(faces))[:2]
        ours = levels.vertices[level + 1].double().numpy(), faces.numpy()
        errors = [np.sqrt(igl.point_mesh_squared_distance(fine, *mesh)[0]).mean() for mesh in (ours, theirs)]
        assert errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("make", [lambda: blob(4), torus, noisy_scan])
def test_generated_meshes_are_decimated_about_as_well_as_by_qslim(make):
    assert_near_qslim(geomops.mesh_hierarchy(*make(), (4, 4)))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("makehuman_body.obj", [3345, 836, 209, 52]),
        ("stanford-bunny.obj", [8708, 2177, 544, 136]),
        ("spot.obj", [732, 183, 46]),
        ("CesiumMan.glb", [584, 146, 36]),
        ("open_bust.obj", [429, 107, 27]),
        ("canonical_face_model.obj", [117, 29]),
    ],
)
def test_real_bodies_and_scans(data_file, name, sizes):
    levels = geomops.mesh_hierarchy(*geomops.load_mesh(data_file(name)), [4] * len(sizes))
    assert [len(vertices) for vertices in levels.vertices[1:]] == sizes
    (topology,) = {topology_of(faces) for faces in levels.faces}
    assert topology[0] == 1
    assert_near_qslim(levels)


def test_faces_that_repeat_a_vertex_go_and_a_vertex_that_joins_two_parts_stays():
    vertices, faces = blob(3)
    touching = geomops.weld(*joined((vertices - vertices[0], faces), (vertices[0] - vertices, faces.flip(1))))
    levels = geomops.mesh_hierarchy(
        touching.vertices, torch.cat([touching.faces, faces[:1, [0, 0, 1]]]), (4, 4)
    )
    assert levels.vertices[2][0].tolist() == [0, 0, 0]
    # Without that vertex, each part is a disc.
    assert topology_of(levels.faces[2][(levels.faces[2] != 0).all(1)]) == (2, 2, 2)


def test_each_level_but_the_coarsest_has_spirals_with_the_options_given():
    levels = geomops.mesh_hierarchy(*blob(2), (2, 2))
    plain, dilated = levels.spirals(6, order="nearest"), levels.spirals(3, order="nearest", dilation=2)
    assert [tuple(spirals.shape) for spirals in plain] == [(162, 6), (81, 6)]
    assert [x.tolist() for x in dilated] == [x[:, ::2].tolist() for x in plain]


def test_a_topology_gives_the_same_levels_without_drawing_random_numbers():
    vertices, faces = bowl()
    state = torch.get_rng_state()
    first, second = (geomops.mesh_hierarchy(vertices, f, [2]) for f in (faces, geomops.Topology(faces)))
    assert_close(first.vertices + first.faces, second.vertices + second.faces, 0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("mesh", "factor", "message"),
    [
        (cube(), 3, "to 3: .* need 4"),
        (torus(), 128, "to 5: .* need"),
        (unwelded(*blob(1)), 2, "weld"),
        (cube(), 1, "above 1"),
        ((cube()[0], [[0, 0, 1]]), 2, "three different"),
    ],
)
def test_a_size_out_of_reach_is_an_error(mesh, factor, message):
    with pytest.raises(ValueError, match=message):
        geomops.mesh_hierarchy(*mesh, [factor])
