"""The CPU's tiled products, on both sides of each of their thresholds, against torch.sparse in float64."""

import contextlib

import pytest
import torch

import geomops
from geomops import SparseMatrix, Topology, laplacian, sparse_product
from tests.meshes import sheet
from tests.support import assert_matches_reference

from .matrices import assert_is_laplacian, assert_is_product, coo, random_graph
from .meshes import scan

# Around one, two, three and four vectors of each instruction set.
CHANNELS = [1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 24, 25, 32, 33, 49, 70]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("is_well_ordered", [False, True])
def test_any_number_of_channels(fast_backend, threads, dtype, is_well_ordered):
    topology = Topology(sheet(20, 30)[1]) if is_well_ordered else random_graph(1300, 2200)
    assert topology.neighbors.tiles[-3] == is_well_ordered
    for channels in CHANNELS:
        assert_is_laplacian(topology, 5 if channels <= 4 else 2, channels, fast_backend, dtype)


@pytest.mark.parametrize(
    ("count", "edges"), [(383, 900), (384, 900), (385, 900), (1500, 300), (1100, 25_000), (300, 9000)]
)
def test_tiles_that_end_by_their_rows_sources_or_entries(fast_backend, count, edges):
    for batch, channels in (2, 3), (3, 3), (4, 3), (6, 3), (1, 20):
        assert_is_laplacian(random_graph(count, edges), batch, channels, fast_backend)


@pytest.mark.parametrize("degree", [4094, 4095, 4096])
def test_a_hub_that_fills_a_tile_or_fits_none(fast_backend, degree):
    spokes = torch.arange(degree) + 10
    path = torch.arange(9)
    topology = Topology.from_edges(
        torch.cat([torch.stack([0 * spokes + 9, spokes], 1), torch.stack([path, path + 1], 1)[:-1]])
    )
    assert (topology.neighbors.tiles is None) == (degree >= 4096)
    for batch, channels in (5, 3), (1, 1), (2, 41):
        assert_is_laplacian(topology, batch, channels, fast_backend, torch.float64)


@pytest.mark.parametrize(
    ("rows", "columns", "entries"),
    [(1000, 250, 3000), (250, 1000, 3000), (800, 800, 4000), (800, 800, 3000), (500, 900, 1200), (9, 0, 0)],
)
def test_matrices_of_any_shape(fast_backend, threads, rows, columns, entries):
    places = (torch.randint(max(count, 1), (entries,)) for count in (rows, columns))
    matrix = coo(*places, torch.randn(entries, dtype=torch.float64), (rows, columns))
    prepared = SparseMatrix(matrix).to(fast_backend.device)
    for channels in CHANNELS:
        assert_is_product(lambda x: sparse_product(x, prepared), matrix, 5, channels, fast_backend)


@pytest.mark.parametrize(("batch", "channels"), [(10, 3), (20, 64), (430, 3)])
def test_a_batch_that_is_prefetched_or_interleaved(fast_backend, threads, batch, channels):
    """It takes over 12 MB, and each item must have the bits that it has alone."""
    vertices, faces = sheet(330, 330) if batch == 10 else scan()
    topology = Topology(faces, len(vertices)).to(fast_backend.device)
    x = fast_backend.tensor(torch.randn(len(vertices), channels))
    assert (laplacian(x.expand(batch, -1, -1), topology) == laplacian(x, topology)).all()


@pytest.mark.parametrize("channels", [3, 20])
def test_weights_that_a_batch_shares_or_not(fast_backend, threads, channels):
    vertices, faces = scan()
    topology, options = Topology(faces, len(vertices)), {"weights": "cotangent", "normalize": None}
    for shapes in vertices, vertices + 0.003 * torch.randn(6, *vertices.shape):
        assert_matches_reference(
            lambda x, v: laplacian(x, topology.to(x.device), vertices=v, **options),
            lambda x, v: geomops.reference.laplacian(x, topology, vertices=v, **options),
            [
                fast_backend.tensor(x, torch.float64)
                for x in (torch.randn(6, len(vertices), channels), shapes)
            ],
        )


def test_the_losses_of_a_shuffled_mesh_with_weights_for_each_item(fast_backend, threads):
    vertices, faces = scan()
    topology, poses = Topology(faces, len(vertices)), vertices + 0.003 * torch.randn(5, *vertices.shape)
    for weights in "uniform", "cotangent":
        assert_matches_reference(
            lambda v, weights=weights: geomops.laplacian_loss(v, topology.to(v.device), weights=weights),
            lambda v, weights=weights: geomops.reference.laplacian_loss(v, topology, weights=weights),
            [fast_backend.tensor(poses, torch.float64)],
        )


def test_tiles_with_one_wrong_number_raise_or_stay_in_bounds():
    """Reads out of bounds that do not crash show under `make sanitize`."""
    rows, refused = random_graph(12, 30).neighbors, 0
    weights = torch.ones(len(rows.columns))
    for place in range(len(rows.tiles)):
        for change in -1, 1, 2**20, -(2**30):
            tiles = rows.tiles.clone()
            tiles[place] += change
            refused += 1
            with contextlib.suppress(ValueError):
                for x in torch.ones(12, 3), torch.ones(12, 9):
                    torch.ops.geomops.laplacian(
                        x, rows.starts, rows.columns, tiles, weights, None, False, False
                    )
                refused -= 1
    assert 2 * len(rows.tiles) - 6 <= refused < 4 * len(rows.tiles)
