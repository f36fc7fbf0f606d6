"""extract_surface with coarse=: whole parts of the dense mesh, for a field with no bound."""

import math

import pytest
import torch

from geomops import Grid, extract_surface, marching_cubes, reference
from tests.field.surface_checks import assert_closed_manifold, assert_same_mesh, counted, distance

OCCUPANCY = {"level": 0.5, "inside": "above"}


def occupancy(*distances):
    return lambda p: torch.sigmoid(-200 * torch.stack([d(p) for d in distances]).amin(0))


def ball(center, radius):
    return lambda p: distance(p, center, radius)


def dense(field, grid, **options):
    return reference.marching_cubes(field(grid.points().view(-1, 3)).view(grid.shape), grid, **options)


def test_a_wire_that_touches_no_coarse_node_is_followed_to_its_end(backend):
    def wire(points):
        across = points[:, 1:] - 0.2 - 0.04 * torch.stack([(9 * points[:, 0]).sin(), 0 * points[:, 0]], 1)
        return torch.maximum(across.norm(dim=1) - 0.06, points[:, 0].abs() - 0.9)

    field, grid = occupancy(ball((-0.5, 0, 0), 0.4), wire), Grid(-1, 1, (65, 41, 70), device=backend.device)
    found = extract_surface(field, grid, coarse=5, **OCCUPANCY)
    assert found[0][:, 0].max() > 0.88
    assert_closed_manifold(*found)
    assert_same_mesh(found, dense(field, grid, **OCCUPANCY))
    assert backend.ran >= {"record_nodes", "request_neighbours"}


def test_which_small_parts_are_found():
    """The longest side has coarse nodes at multiples of 0.5, and so have the others."""
    grid, large = Grid((-1, -2, -1), (1, 2, 1), (41, 81, 41)), ball((0, -1, 0), 0.2)
    on_a_node, in_a_crossed_cell = ball((0.5, 1.5, -0.5), 0.03), ball((0.25, -0.75, 0.25), 0.03)
    between_nodes = ball((-0.25, 0.75, 0.25), 0.2)
    found = extract_surface(
        occupancy(large, on_a_node, in_a_crossed_cell, between_nodes), grid, coarse=9, **OCCUPANCY
    )
    assert_same_mesh(found, dense(occupancy(large, on_a_node, in_a_crossed_cell), grid, **OCCUPANCY))


def test_both_walls_of_a_thin_shell_are_found():
    field, grid = occupancy(lambda p: distance(p, 0, 0.75).abs() - 0.06), Grid(-1, 1, (65,) * 3)
    assert_same_mesh(extract_surface(field, grid, coarse=9, **OCCUPANCY), dense(field, grid, **OCCUPANCY))


@pytest.mark.parametrize("seed", range(8))
def test_every_part_found_in_a_random_field_is_whole_and_no_node_is_evaluated_twice(
    device_backend, monkeypatch, seed
):
    monkeypatch.setattr("geomops.ops.field.node_bits._NODES_PER_REQUEST", 1000)
    torch.manual_seed(seed)
    shape, coarse = torch.randint(2, 40, (3,)).tolist(), 2 + 3 * seed
    shape[2] += 50 * (seed % 2)
    values = torch.nn.functional.avg_pool3d(torch.randn(1, *(n + 2 for n in shape)), 3, 1)[0] + 0.25
    values[0, 0, 0], seen = -1, []
    values, grid = (
        values.to(device_backend.device),
        Grid(0, [n - 1 for n in shape], shape).to(device_backend.device),
    )

    def field(points):
        seen.append(points)
        return values[points.long().unbind(1)]

    vertices, faces = extract_surface(field, grid, coarse=coarse, close=True)
    assert len(faces) > 0
    assert_closed_manifold(vertices, faces)
    assert len(torch.cat(seen).cpu().unique(dim=0)) == sum(map(len, seen))
    all_vertices, all_faces = marching_cubes(values, close=True)
    found, expected = (
        {*map(tuple, x.flatten(1).tolist())} for x in (vertices[faces], all_vertices[all_faces])
    )
    assert found <= expected


@pytest.mark.parametrize("close", [False, True])
def test_undefined_values_give_no_faces(device_backend, close):
    def field(points):
        return torch.where(points.sum(1) > 0.21, math.nan, distance(points, -0.5, 0.7))

    grid = Grid(-1, 1, (30,) * 3, device=device_backend.device)
    assert_same_mesh(extract_surface(field, grid, coarse=5, close=close), dense(field, grid, close=close))


def test_a_field_with_no_surface_costs_one_lattice(device_backend):
    field = counted(ball(0, -1))
    mesh = extract_surface(field, Grid(0, (1, 4, 2), 50, device=device_backend.device), coarse=9)
    assert [x.shape for x in mesh] == [(0, 3), (0, 3)]
    assert field.count == 3 * 9 * 5
