"""What is inside a mesh, by either sign."""

import copy
import math
import pickle

import pytest
import torch

import geomops
from geomops import Grid, MeshSDF, reference
from geomops.shapes import blob
from tests.meshes import box_distance, cube, joined, sheet, unwelded
from tests.messy_meshes import (
    HOUSEHOLD,
    MESSY,
    box,
    double_sided,
    judged_points,
    open_scan,
    panels,
    reversed_mesh,
    seat,
    soup,
    wound_at_random,
)
from tests.support import assert_close, assert_matches_reference


def distances(backend, mesh, points, **options):
    return MeshSDF(backend.tensor(mesh[0]), mesh[1], **options)(backend.tensor(points)).cpu()


def is_inside(backend, mesh, points, **options):
    return (distances(backend, mesh, points, **options) < 0).tolist()


CUBES = {
    "double-sided": lambda: double_sided(cube()),
    "double-sided on copies": lambda: double_sided(cube(), copied=True),
    "partly double-sided": lambda: double_sided(cube(), 7),
    "partly double-sided on copies": lambda: double_sided(cube(), 7, copied=True),
    "reversed and double-sided": lambda: double_sided(reversed_mesh(cube())),
    "other diagonals behind": lambda: joined(*panels((0.0, 0, 0), (1, 1, 1), overlap=0, back_to_back=True)),
    "one face 2,000 times": lambda: (cube()[0], torch.cat([cube()[1], cube()[1][:1].expand(2000, 3)])),
    "a soup": lambda: soup(cube(), 1e-7),
}


@pytest.mark.parametrize("name", CUBES)
def test_every_kind_of_cube_is_the_cube(backend, name):
    (vertices, faces), grid = CUBES[name](), Grid(-0.45, 1.45, (11, 11, 11))
    points, vertices = grid.points(), backend.tensor(vertices)
    expected = box_distance(points)
    assert_close(distances(backend, (vertices, faces), points), expected, 1e-6)
    assert_close(geomops.mesh_sdf(backend.tensor(points), vertices, faces), expected, 1e-6)
    assert_close(geomops.closest_points(backend.tensor(points), vertices, faces).distance, expected, 1e-6)
    assert torch.equal(geomops.voxelize(vertices, faces, grid).cpu(), expected < 0)


def test_loose_panels_that_overlap(backend):
    mesh = joined(*panels((0.0, 0, 0), (1, 1, 1)))
    assert distances(backend, mesh, [[0.5, 0.5, 0.5], [0.5, 0.5, 1.2]]).tolist() == pytest.approx([-0.5, 0.2])


@pytest.mark.parametrize("mirror", [1, -1])
def test_the_air_between_panels_that_cross_is_outside_in_a_mirror_too(backend, mirror):
    vertices, faces = joined(*panels((0.0, 0, 0), (1, 1, 1), overlap=0.1, back_to_back=True))
    points = mirror * torch.tensor([[0.5, 0.5, 0.5], [1.01, 1.01, 0.5], [1.01, 0.5, -0.01]])
    sdf = MeshSDF(backend.tensor(vertices), faces).update(backend.tensor(mirror * vertices))
    assert (sdf(backend.tensor(points)) < 0).tolist() == [True, False, False]
    assert (reference.mesh_sdf(points, mirror * vertices, faces) < 0).tolist() == [True, False, False]


def test_parts_that_face_either_way_overlap_or_touch(backend):
    other = box((0.5, 0.1, 0.1), (1.5, 1.1, 1.1))
    points = [[0.2, 0.5, 0.5], [0.7, 0.5, 0.5], [1.3, 0.5, 0.5], [1.7, 0.5, 0.5]]
    neighbour = box((1.0, 0, 0), (1.5, 1, 1))
    for second in reversed_mesh(other), neighbour, reversed_mesh(neighbour):
        assert is_inside(backend, joined(cube(), second), points) == [True, True, True, False]


@pytest.mark.parametrize("outer", ["plain", "reversed", "double-sided", "panels"])
def test_a_cavity_stays_empty_and_an_island_in_it_full(backend, outer):
    shells = {"double-sided": [double_sided(cube())], "panels": panels((0.0, 0, 0), (1, 1, 1))}.get(
        outer, [cube()]
    )
    cavity, island = reversed_mesh(box((0.2,) * 3, (0.8,) * 3)), box((0.4,) * 3, (0.6,) * 3)
    mesh = joined(*shells, cavity, island, double_sided(box((2.0, 0, 0), (3, 1, 1))))
    points = [[x, 0.5, 0.5] for x in (0.1, 0.3, 0.5, 1.5, 2.5)]
    found = is_inside(backend, reversed_mesh(mesh) if outer == "reversed" else mesh, points)
    assert found == [True, False, True, False, True]


@pytest.mark.parametrize("both_sides", [False, True])
def test_a_seat_has_solid_legs_and_air_above(backend, both_sides):
    shell, legs = seat()
    mesh = joined(double_sided(shell) if both_sides else shell, *legs)
    above = torch.rand(300, 3) * 0.98 + torch.tensor([0.01, 0.01, 1.01])
    assert not any(is_inside(backend, mesh, above))
    assert all(is_inside(backend, mesh, [[0.07, 0.07, 0.5], [0.9, 0.9, 0.99]]))


def test_a_sphere_as_a_soup(backend):
    points = torch.randn(3000, 3) * 0.6
    points = points[(points.norm(dim=1) - 0.998).abs() > 0.005]
    assert is_inside(backend, soup(geomops.icosphere(3)), points) == (points.norm(dim=1) < 1).tolist()


@pytest.mark.parametrize("name", ["generated", "open_bust.obj", "stanford-bunny.obj"])
def test_an_open_scan_is_full_up_to_its_opening(device_backend, real_mesh, name):
    vertices, faces = open_scan() if name == "generated" else real_mesh(name)
    points = Grid.around(vertices, 20).points().view(-1, 3)
    winding = geomops.winding_number(points, vertices, faces).abs()
    assert is_inside(device_backend, (vertices, faces), points) == (winding > 0.5).tolist()


@pytest.mark.parametrize("accessory", [False, True])
def test_an_arm_that_was_sunk_in_its_body_is_solid_once_free(backend, accessory):
    free, faces = geomops.icosphere(3)
    faces, reach = faces[free[faces[:, 0], 2] > -0.97], ((free[:, 0] - 0.8) / 0.2).relu()
    free = free + 2 * reach.unsqueeze(1) * torch.tensor([1.0, 0, 0])
    # The arm bends up and back, until its hand lies deep in the body.
    angle, lever = (1.3 * math.pi * reach).unsqueeze(1), free[:, 2:] - 0.5
    bent = torch.cat(
        [0.8 - lever * angle.sin() - 0.5 * reach.unsqueeze(1) ** 2, free[:, 1:2], 0.5 + lever * angle.cos()],
        1,
    )
    sunk = torch.where(reach.unsqueeze(1) > 0, bent, free)
    extra = [double_sided(box((0.0, 3, 0), (1, 4, 1)))] if accessory else []
    vertices, faces_of_all = joined((sunk, faces), *extra)
    sdf = MeshSDF(backend.tensor(vertices), faces_of_all)
    sdf.update(backend.tensor(joined((free, faces), *extra)[0]))
    points = backend.tensor([[x, 0, 0] for x in (0, 1.2, 1.8, 2.4, 2.8, 3.2)])
    assert (sdf(points) < 0).tolist() == [True] * 5 + [False]


def assert_right_by_sight(device, vertices, faces):
    hidden, in_the_open = judged_points(vertices, faces)
    assert min(len(hidden), len(in_the_open)) > 50
    sdf = MeshSDF(vertices.to(device), faces)
    assert (sdf(hidden.to(device)) < 0).float().mean() >= 0.985
    assert (sdf(in_the_open.to(device)) < 0).float().mean() <= 0.005


@pytest.mark.parametrize("name", MESSY)
def test_hidden_points_are_inside_and_open_ones_outside(device_backend, name):
    assert_right_by_sight(device_backend.device, *MESSY[name]())


@pytest.mark.parametrize("name", HOUSEHOLD)
def test_objects_as_data_sets_hold_them(name):
    assert_right_by_sight("cpu", *HOUSEHOLD[name]())


@pytest.mark.parametrize("name", ["chair_model.obj", "makehuman_with_helpers.obj"])
def test_a_named_mesh_is_right_by_sight(device_backend, real_mesh, name):
    assert_right_by_sight(device_backend.device, *real_mesh(name))


def test_a_scan_beside_a_small_part_is_full_up_to_its_opening(device_backend):
    mesh = joined((cube()[0], cube()[1][:-2]), double_sided(box((2.0, 0, 0), (2.5, 0.5, 0.5))))
    assert is_inside(device_backend, mesh, [[0.5, 0.5, 0.99], [0.5, 0.5, 1.01]]) == [True, False]


def test_the_hidden_space_between_clean_parts_stays_outside(device_backend):
    boards = [
        box(*corners)
        for axis in torch.eye(3)
        for corners in (((0.0,) * 3, (1 - 0.8 * axis).tolist()), ((0.8 * axis).tolist(), (1.0,) * 3))
    ]
    mesh = joined(*[(vertices + 1e-3 * i, faces) for i, (vertices, faces) in enumerate(boards)])
    assert is_inside(device_backend, mesh, [[0.5, 0.5, 0.5], [0.1, 0.5, 0.5]]) == [False, True]
    assert is_inside(device_backend, double_sided(mesh), [[0.5, 0.5, 0.5], [0.1, 0.5, 0.5]]) == [True, True]


@pytest.mark.parametrize("sign", ["solid", "normal"])
def test_the_sign_survives_updates_batches_packs_and_copies(device_backend, sign, threads):
    vertices, faces = MESSY["mixed furniture"]()
    vertices, points = device_backend.tensor(vertices), device_backend.tensor(0.6 * torch.randn(2000, 3))
    state = torch.get_rng_state()
    sdf = MeshSDF(vertices, faces, sign=sign)
    expected = sdf(points)
    assert torch.equal(state, torch.get_rng_state()) and (expected < 0).sum() > 10
    pack = MeshSDF.pack([(vertices[:8], cube()[1]), (vertices, faces)], sign=sign)
    assert torch.equal(pack(points, mesh_index=1), expected)
    for copied in pickle.loads(pickle.dumps(sdf)), copy.deepcopy(sdf), MeshSDF(vertices, faces, sign=sign):
        assert copied.sign == sign and torch.equal(copied(points), expected)
    found = sdf.update(torch.stack([vertices, 2 * vertices]))(torch.stack([points, 2 * points]))
    assert_close(found, torch.stack([expected, 2 * expected]), 1e-7)


def test_the_winding_number_still_counts_every_face(device_backend):
    shell, legs = seat()
    vertices, faces = joined(shell, double_sided(legs[0]), (legs[1][0], legs[1][1].repeat(3, 1)))
    sdf = MeshSDF.pack(
        [(device_backend.tensor(vertices), faces), (device_backend.tensor(cube()[0]), cube()[1])]
    )
    inputs = [device_backend.tensor(x, torch.float64) for x in (2 * torch.rand(200, 3) - 0.2, vertices)]
    assert_matches_reference(
        lambda p, v: sdf.update([v, v[:8].detach()]).winding_number(p, mesh_index=0),
        lambda p, v: reference.winding_number(p, v, faces),
        inputs,
    )


@pytest.mark.parametrize("holes", [80, 90, 300, 600])
def test_many_small_holes_keep_the_exact_signs(device_backend, holes):
    vertices, faces = geomops.icosphere(4)
    faces, grid = (
        faces[torch.randperm(len(faces))[holes:]],
        Grid((0.5, -0.3, -0.3), (1.2, 0.3, 0.3), (30, 28, 26)),
    )
    found = geomops.sample_grid(MeshSDF(device_backend.tensor(vertices), faces), grid).cpu().flatten()
    chosen = torch.cat([torch.randint(len(found), (150,)), found.abs().argsort()[:150]])
    winding = reference.winding_number(grid.points().view(-1, 3)[chosen], vertices, faces)
    clear = (winding - 0.5).abs() > 0.01
    assert torch.equal(found[chosen][clear] < 0, winding[clear] > 0.5)


def test_a_stray_face_far_away_changes_nothing_near(backend):
    mesh = joined(double_sided(cube()), (1e6 + torch.eye(3), torch.tensor([[0, 1, 2]])))
    points = 2 * torch.rand(500, 3) - 0.5
    assert_close(distances(backend, mesh, points), box_distance(points), 1e-6)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_inside_does_not_depend_on_the_unit(scale):
    (vertices, faces), points = MESSY["mixed furniture"](), 0.6 * torch.randn(3000, 3)
    unit = 2.0 ** round(math.log2(scale))
    assert_close(
        MeshSDF(vertices * unit, faces)(points * unit) / unit, MeshSDF(vertices, faces)(points), 1e-6
    )


@pytest.mark.parametrize("sign", ["solid", "normal"])
def test_tangles_of_random_faces_keep_their_distances(device_backend, sign):
    for count in 1, 2, 5, 40, 300:
        vertices, faces = torch.randint(3, (12, 3)).float(), torch.randint(12, (count, 3))
        points = 3 * torch.rand(40, 3)
        found = distances(device_backend, (vertices, faces), points, sign=sign)
        assert_close(found.abs(), reference.mesh_sdf(points.double(), vertices.double(), faces, signed=False))


def test_a_floor_and_a_room_by_their_normals(backend):
    points = 3 * torch.rand(500, 3) - 1
    assert is_inside(backend, sheet(2, 2), points, sign="normal") == (points[:, 2] < 0).tolist()
    assert_close(
        distances(backend, reversed_mesh(cube()), points, sign="normal"), -box_distance(points), 1e-6
    )
    clamped = distances(backend, reversed_mesh(cube()), points, sign="normal", max_distance=(0.1, 0.2))
    assert_close(clamped, (-box_distance(points)).clamp(-0.1, 0.2), 1e-6)


def spiky():
    vertices, faces = geomops.icosphere(1)
    return vertices * torch.where(
        torch.arange(len(vertices)) < 12, 4.0, 0.5 + 0.5 * torch.rand(len(vertices))
    ).unsqueeze(1), faces


def lopsided_cone():
    """Its tip has 200 faces on one side, and two on the other."""
    angles = torch.cat([torch.linspace(0, 2, 200), torch.tensor([4.0])])
    rim = torch.stack([0.2 * angles.cos(), 0.2 * angles.sin(), torch.zeros(201)], 1)
    ring = torch.stack([torch.arange(201), torch.arange(1, 202) % 201], 1)
    walls, base = (torch.cat([ring, torch.full((201, 1), end)], 1) for end in (201, 202))
    return torch.cat([rim, torch.tensor([[0, 0, 1.0], [0, 0, 0]])]), torch.cat([walls, base.flip(1)])


@pytest.mark.parametrize("make", [spiky, lopsided_cone, lambda: blob(1)], ids=["spiky", "cone", "blob"])
@pytest.mark.parametrize("spoil", ["clean", "unwelded", "repeated"])
def test_normals_agree_with_the_solid_at_sharp_edges_and_corners(backend, make, spoil):
    vertices, faces = make()
    points = (vertices[torch.randint(len(vertices), (300,))] + 0.3 * torch.randn(300, 3)).double()
    points[:100] = vertices[vertices[:, 2].argmax()] + 0.3 * torch.randn(100, 3)
    expected = (reference.winding_number(points, vertices.double(), faces) > 0.5).tolist()
    assert (reference.mesh_sdf(points, vertices.double(), faces, sign="normal") < 0).tolist() == expected
    mesh = {
        "clean": (vertices, faces),
        "unwelded": wound_at_random(unwelded(vertices, faces), 0.1),
        "repeated": joined((vertices, faces.repeat(2, 1)), (vertices, faces[::3].roll(1, 1))),
    }[spoil]
    assert is_inside(backend, mesh, points, sign="normal") == expected
    assert is_inside(backend, reversed_mesh(mesh), points, sign="normal") == [not x for x in expected]


def test_on_the_surface_the_gradient_is_the_given_normal(backend):
    sdf = MeshSDF(backend.tensor(cube()[0]), cube()[1].flip(1), sign="normal")
    assert sdf.closest(backend.tensor([[0.3, 0.4, 1]])).gradient.tolist() == [[0, 0, -1]]


@pytest.mark.parametrize("sign", ["winding", "none", True])
def test_an_unknown_sign(sign):
    for call in MeshSDF, lambda *mesh, **options: geomops.mesh_sdf(torch.ones(1, 3), *mesh, **options):
        with pytest.raises(ValueError, match="sign must be one of 'solid', 'normal'"):
            call(*cube(), sign=sign)
