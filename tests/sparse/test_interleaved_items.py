"""The CPU's products of a batch of few channels, on both sides of each size at which it interleaves the items."""

import pytest
import torch

import geomops
from geomops import SparseMatrix, Topology, laplacian, sparse_product
from tests.meshes import sheet
from tests.support import assert_close, assert_matches_reference

from .matrices import assert_is_laplacian, assert_is_product, coo, random_graph
from .meshes import scan


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [1, 2, 63, 64, 65, 700])
def test_any_batch_on_any_number_of_rows(fast_backend, threads, dtype, count):
    topology = random_graph(count, 3 * count)
    for batch in 2, 3, 5, 6, 8, 17, 18, 23, 24, 25, 43:
        assert_is_laplacian(topology, batch, 3, fast_backend, dtype)


@pytest.mark.parametrize(("rows", "columns"), [(301, 77), (77, 301), (130, 130), (9, 0)])
def test_any_number_of_channels_of_a_matrix_of_any_shape(fast_backend, threads, rows, columns):
    places = (torch.randint(max(count, 1), (3 * columns,)) for count in (rows, columns))
    matrix = coo(*places, torch.randn(3 * columns, dtype=torch.float64), (rows, columns))
    prepared = SparseMatrix(matrix).to(fast_backend.device)
    for channels in range(1, 10):
        assert_is_product(lambda x: sparse_product(x, prepared), matrix, 23, channels, fast_backend)


def test_each_item_has_its_own_upstream_gradient_and_perhaps_its_own_weights(fast_backend, threads):
    vertices, faces = scan()
    topology, poses = Topology(faces, len(vertices)), vertices + 0.003 * torch.randn(23, *vertices.shape)
    for weights in "uniform", "cotangent":
        assert_matches_reference(
            lambda v, w=weights: torch.vmap(
                lambda x: geomops.laplacian_loss(x, topology.to(v.device), weights=w)
            )(v),
            lambda v, w=weights: torch.stack(
                [geomops.reference.laplacian_loss(x, topology, weights=w) for x in v]
            ),
            [fast_backend.tensor(poses, torch.float64)],
        )


def test_a_nan_stays_in_its_item(fast_backend):
    x = torch.randn(15, 50, 3)
    x[14], x[3] = torch.nan, torch.inf
    found = laplacian(fast_backend.tensor(x), random_graph(50, 200).to(fast_backend.device))
    assert found.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [3, 14]


@pytest.mark.parametrize("height", [292, 293])
def test_the_largest_mesh_that_is_interleaved(fast_backend, threads, height):
    """Eight items of 7 channels take 16 MB at 74,899 vertices."""
    topology = Topology(sheet(256, height)[1]).to(fast_backend.device)
    x = fast_backend.tensor(torch.randn(18, 256 * height, 7))
    assert_close(laplacian(x, topology)[[0, 17]], laplacian(x[[0, 17]], topology))
