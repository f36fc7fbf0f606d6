"""What is built once."""

import math

import torch

import geomops

from .meshes import face_pairs
from .pair import Pair, row


def builder(ours, plain, **options):
    return Pair(ours, plain, [], differentiable=False, compiles=False, sizes_only=True, **options)


def adjacency(faces, count):
    start, end = faces.flatten(), faces.roll(1, 1).flatten()
    keys = torch.cat([start * count + end, end * count + start]).unique()
    indices, values = torch.stack([keys // count, keys % count]), torch.ones(len(keys))
    return torch.sparse_coo_tensor(indices, values, (count, count), is_coalesced=True, check_invariants=False)


@row("Topology")
def _(scale):
    mesh = scale.mesh(large=10**6)

    def plain():
        """Only the two tables that the plain Laplacian and normal loss are given."""
        face_pairs(mesh.faces.T, len(mesh.vertices))
        return adjacency(mesh.faces, len(mesh.vertices)).to_sparse_csr().col_indices()

    return builder(lambda: geomops.Topology(mesh.faces).neighbors.columns, plain)


@row("SparseMatrix")
def _(scale):
    mesh = scale.mesh(large=10**6)
    matrix = adjacency(mesh.faces, len(mesh.vertices))
    return builder(
        lambda: geomops.SparseMatrix(matrix).columns.columns,
        lambda: (matrix.to_sparse_csr(), matrix.t().coalesce().to_sparse_csr())[1].col_indices(),
    )


@row("weld")
def _(scale):
    mesh = scale.mesh(large=10**5)
    soup, faces = mesh.vertices[mesh.faces].flatten(0, 1), torch.arange(mesh.faces.numel()).view(-1, 3)

    def corners(vertices, faces, *_):
        """The two number their vertices differently."""
        return vertices[faces]

    def plain():
        vertices, index = soup.unique(dim=0, return_inverse=True)
        return corners(vertices, index[faces])

    return builder(lambda: corners(*geomops.weld(soup, faces)), plain)


@row("dct_basis")
def _(scale):
    frames, count = scale.pick((4, 2), (331, 77), (2000, 500))

    def plain():
        angles = torch.outer(torch.arange(frames, dtype=torch.float64) + 0.5, torch.arange(count) * 1.0)
        return torch.nn.functional.normalize((angles * (math.pi / frames)).cos(), dim=0).float()

    return builder(lambda: geomops.dct_basis(frames, count), plain)
