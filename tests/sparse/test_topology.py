"""The tables of a Topology, against those that Python finds one face at a time."""

import collections
import itertools

import pytest
import torch

import geomops
from geomops import Topology
from tests.support import assert_close


def listed(rows, signs=None):
    entries = (
        rows.columns.tolist()
        if signs is None
        else list(zip(rows.columns.tolist(), signs.tolist(), strict=True))
    )
    return [entries[first:end] for first, end in itertools.pairwise(rows.starts.tolist())]


def transposed(rows, count):
    columns = [[] for _ in range(count)]
    for row, entries in enumerate(rows):
        for column, sign in entries:
            columns[column].append((row, sign))
    return columns


def soup(vertices, faces, hub=0):
    """Many faces share edges or repeat a vertex. The first `hub` faces meet at vertex 1."""
    first = torch.randint(vertices, (faces, 1))
    triangles = (first + torch.randint(4, (faces, 3))) % vertices
    triangles[:hub, 0] = 1
    return triangles


MESHES = {
    "sphere": lambda: geomops.icosphere(2)[1][5:],
    "empty": lambda: torch.zeros(0, 3, dtype=torch.int64),
    "one task": lambda: soup(1023, 1500),
    "three tasks": lambda: soup(2048, 3000),
    "a hub that is sorted by counting": lambda: soup(500, 60, hub=60),
    "a larger hub": lambda: soup(500, 300, hub=70),
}


@pytest.mark.parametrize("name", MESHES)
def test_every_table(fast_backend, threads, name):
    faces = MESHES[name]()
    topology = Topology(faces, faces.max() + 2 if len(faces) else 3)
    count, sides = topology.num_vertices, collections.defaultdict(list)
    for (face, corners), k in itertools.product(enumerate(faces.tolist()), range(3)):
        start, end = corners[k - 2], corners[k - 1]
        if start != end:
            sides[min(start, end), max(start, end)].append((3 * face + k, 1 if start < end else -1))
    edges = sorted(sides)
    entries = sorted(edges + [edge[::-1] for edge in edges])
    assert (topology.faces.tolist(), topology.edges.tolist()) == (faces.tolist(), list(map(list, edges)))
    assert [(i, j) for i, row in enumerate(listed(topology.neighbors)) for j in row] == entries
    assert listed(topology.entry_vertices) == [[i] for i, _ in entries]
    of_entries = [sides[min(entry), max(entry)] for entry in entries]
    assert [sorted(row) for row in listed(topology.entry_sides)] == [
        [side for side, _ in row] for row in of_entries
    ]
    assert listed(topology.side_entries) == [
        [entry for entry, _ in row] for row in transposed(of_entries, faces.numel())
    ]
    hinges = [
        sorted((side // 3, sign) for side, sign in sides[edge]) for edge in edges if len(sides[edge]) > 1
    ]
    differences = [[(i, 1), (j, -1)] for i, j in edges]
    for table, rows, size in (
        (topology.edge_vectors, differences, count),
        (topology.hinges, hinges, len(faces)),
    ):
        assert list(map(sorted, listed(table.rows, table.signs))) == rows
        assert list(map(sorted, listed(table.columns, table.transposed_signs))) == transposed(rows, size)


def test_a_topology_built_in_inference_mode_serves_a_backward():
    with torch.inference_mode():
        topology = Topology([[0, 1, 2]])
    vertices = torch.eye(3, requires_grad=True)
    geomops.face_areas(vertices, topology).backward()
    assert_close(vertices.grad, (3 * torch.eye(3) - 1) / 12**0.5)
