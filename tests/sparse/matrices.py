"""Checks of sparse products against torch.sparse in float64."""

import functools

import torch

from geomops import Topology, laplacian
from geomops.ops.sparse.laplacian import apply_factors
from tests.support import assert_matches_reference


def coo(rows, columns, values, shape):
    return torch.sparse_coo_tensor(
        torch.stack([rows, columns]), values, shape, check_invariants=True
    ).coalesce()


def uniform_matrix(topology):
    rows, columns = torch.cat([topology.edges, topology.edges.flip(1)]).T
    values, shape = 1 / rows.bincount()[rows].double(), (topology.num_vertices,) * 2
    return coo(rows, rows, values, shape) - coo(rows, columns, values, shape)


def assert_is_product(function, matrix, batch, channels, backend, dtype=torch.float32):
    x = backend.tensor(torch.randn(batch, matrix.shape[1], channels), dtype)
    assert_matches_reference(function, lambda x: torch.stack([matrix @ item for item in x]), [x])


def plus_laplacian(x, topology):
    return apply_factors(x, topology, (None, topology.inverse_degrees.like(x)), adds_input=True)


def assert_is_laplacian(topology, batch, channels, backend, dtype=torch.float32):
    moved, matrix = topology.to(backend.device), uniform_matrix(topology)
    diagonal = torch.arange(topology.num_vertices)
    identity = coo(diagonal, diagonal, torch.ones_like(diagonal).double(), matrix.shape)
    for function, expected in (laplacian, matrix), (plus_laplacian, matrix + identity):
        assert_is_product(
            functools.partial(function, topology=moved), expected, batch, channels, backend, dtype
        )


def random_graph(count, edges):
    return Topology.from_edges(torch.randint(count, (edges, 2)), count)
