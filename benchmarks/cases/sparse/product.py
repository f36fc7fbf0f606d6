import torch

import geomops
from benchmarks.case import FORWARD, Problem, case

from .peers import product_peers


def pooling(setting, batch, count, channels, prepare):
    """Each of V rows mixes three of V / 4, as an up-sampling does."""
    columns = (torch.arange(count)[:, None] // 4 + torch.tensor([0, 1, 7])) % (count // 4 + 8)
    indices = torch.stack([torch.arange(count).repeat_interleave(3), columns.flatten()])
    matrix = torch.sparse_coo_tensor(indices, torch.rand(3 * count), check_invariants=True).coalesce()
    x = torch.randn(batch, matrix.shape[1], channels)
    return Problem([x], prepare(matrix.to(setting.device)), product_peers(setting, matrix, batch))


@case("sparse_product", tiny=(1, 12, 3), odd=(7, 4321, 3), more=[(32, 50_000, 3)])
def product(setting, *size):
    def prepare(matrix):
        prepared = geomops.SparseMatrix(matrix)
        return lambda x: geomops.sparse_product(x, prepared)

    return pooling(setting, *size, prepare)


@case("MeshPool", tiny=(1, 12, 21), odd=(7, 4321, 21), more=[(32, 50_000, 21)])
def layer(setting, *size):
    return pooling(setting, *size, geomops.nn.MeshPool)


def adjacency(faces, count):
    start, end = faces.flatten(), faces.roll(1, 1).flatten()
    keys = torch.cat([start * count + end, end * count + start]).unique()
    indices, values = torch.stack([keys // count, keys % count]), torch.ones(len(keys))
    return torch.sparse_coo_tensor(indices, values, (count, count), is_coalesced=True, check_invariants=False)


BUILT = {"tiny": (12,), "odd": (4321,), "more": [(10**6,)], "passes": (FORWARD,), "variants": ("1 thread",)}


@case("SparseMatrix", "{} vertices", **BUILT)
def building(setting, count):
    vertices, faces = setting.mesh_of(count)
    matrix = adjacency(faces, len(vertices))

    def both_ways():
        return (matrix.to_sparse_csr(), matrix.t().coalesce().to_sparse_csr())[1].col_indices()

    return Problem(
        [], lambda: geomops.SparseMatrix(matrix).columns.columns, {"torch CSR": both_ways}, tolerance=0
    )


def face_pairs(faces, vertex_count):
    """Of (3, F) faces, those that share an edge."""
    start, end = faces.flatten(), faces.roll(1, 0).flatten()
    edges, order = (start.minimum(end) * vertex_count + start.maximum(end)).sort()
    paired = (edges[1:] == edges[:-1]).nonzero()[:, 0]
    return order[paired] % faces.shape[1], order[paired + 1] % faces.shape[1]


@case("Topology", "{} vertices", **BUILT)
def topology(setting, count):
    vertices, faces = setting.mesh_of(count)

    def tables():
        """Only the two tables that the plain Laplacian and normal loss are given."""
        face_pairs(faces.T, len(vertices))
        return adjacency(faces, len(vertices)).to_sparse_csr().col_indices()

    return Problem([], lambda: geomops.Topology(faces).neighbors.columns, {"eager": tables}, tolerance=0)
