"""Each way in which CPU threads share the gradient by the nodes: by items, in copies, and by sorted bands."""

import math

import pytest
import torch

import geomops
from geomops import Grid, reference
from tests.field.test_second_derivatives import second_gradients
from tests.support import TOLERANCE, assert_close, deterministic_algorithms, with_gradients

SORTED = 4097  # Smaller sets of points are never sorted.


def scattered(*shape):
    return 2.2 * torch.rand(shape, dtype=torch.float64) - 1.1


def assert_both_orders_match(call, inputs, tolerance=TOLERANCE[torch.float64]):
    """Deterministic mode fills new tensors with NaN, which shows any node that is not cleared."""
    exact = [x.cpu().double() for x in inputs]
    for derivatives in with_gradients, lambda *given: second_gradients(*given, first=[0]):
        with deterministic_algorithms():
            found, again = (derivatives(lambda *x: call(geomops, *x), inputs) for _ in range(2))
        assert_close(found, again, 0)
        assert_close(found, derivatives(lambda *x: call(reference, *x), exact), tolerance)


@pytest.mark.parametrize(
    ("mode", "of_values", "shape", "of_points"),
    [
        ("linear", (), (70, 61, 67), (36_001,)),
        ("linear", (2,), (35, 7500), (2, 33_001)),
        ("cubic", (), (530, 500), (33_201,)),
        ("linear", (), (9, 8, 7), (3, 2000)),
        ("linear", (3, 1), (40, 50), (2, 700)),
    ],
    ids=["bands", "bands of a batch", "cubic bands", "copies", "items"],
)
def test_grids(fast_backend, threads, mode, of_values, shape, of_points):
    grid = Grid(-1, 1, shape)
    inputs = [scattered(*of_points, len(shape)), torch.randn(*of_values, *shape)]
    inputs = [fast_backend.tensor(x, torch.float64) for x in inputs]
    assert_both_orders_match(lambda api, p, v: api.grid_sdf(p, v, grid, mode=mode), inputs)


@pytest.mark.parametrize(
    ("mode", "outside", "shape", "order", "count"),
    [
        ("linear", "border", (1, 9, 33, 30, 31), (0, 2, 3, 4, 1), SORTED),
        ("linear", "border", (1, 9, 33, 30, 31), (0, 2, 3, 4, 1), SORTED - 1),
        ("cubic", "zeros", (2, 5, 37, 1450), (0, 2, 3, 1), 6801),
        ("linear", "zeros", (1, 3, 301, 300), (0, 1, 2, 3), 11_301),
        ("linear", "zeros", (1, 3, 20, 30), (0, 1, 2, 3), 3001),
        ("linear", "border", (4, 2, 90, 100), (0, 1, 2, 3), 1001),
        ("linear", "border", (4, 2, 90, 100), (1, 3, 0, 2), 1001),
    ],
    ids=["bands", "too few", "cubic bands", "planar bands", "copies", "items", "interleaved items"],
)
def test_maps(fast_backend, threads, mode, outside, shape, order, count):
    maps = torch.empty_permuted(shape, order, dtype=torch.float64).normal_()
    inputs = [x.to(fast_backend.device) for x in (scattered(shape[0], count, len(shape) - 2), maps)]
    options = {"coords": "centers", "mode": mode, "outside": outside}
    assert_both_orders_match(lambda api, p, f: api.sample_features(f, p, **options), inputs)


@pytest.mark.parametrize("channels", [1, 20])
def test_sorted_points_in_half_precision_maps_on_a_grid(fast_backend, threads, channels):
    grid = Grid(-1, 1, (3500 // channels, 160))
    maps = torch.randn(*grid.shape, channels).movedim(-1, 0).to(fast_backend.device, torch.float16)
    # Away from the borders of cells, float32 and float64 agree on the cell.
    cells = (torch.rand(maps[0].numel() // 8 + SORTED, 2) * (torch.tensor(grid.shape) - 1)).floor()
    points = (cells + 0.1 + 0.8 * torch.rand_like(cells)) * torch.tensor(grid.spacing) - 1
    found, expected = (
        with_gradients(lambda p, f, api=api: api.sample_features(f, p, coords=grid), inputs)
        for api, inputs in (
            (geomops, [points.to(maps.device), maps]),
            (reference, [points.double(), maps.cpu().double()]),
        )
    )
    assert_close(found, expected, TOLERANCE[torch.float16])


def test_more_points_than_one_sort_takes(threads):
    grid, points = Grid(-1, 1, (730, 720)), scattered(2**20 + 3, 2).float()

    def by_values(part):
        values = torch.zeros(grid.shape, requires_grad=True)
        return torch.autograd.grad(geomops.grid_sdf(part, values, grid).sum(), values)[0]

    assert_close(by_values(points), sum(map(by_values, points.split(60_000))))


def test_sorted_points_that_are_not_finite_spoil_only_themselves(fast_backend, threads):
    grid, points = Grid(-1, 1, (70, 61, 67)), scattered(40_001, 3)
    points[5, 0], points[6, 1], points[7, 2] = math.nan, math.inf, math.nan
    inputs = [fast_backend.tensor(x, torch.float64) for x in (points, torch.randn(grid.shape))]
    for lookup in (
        lambda p, v: geomops.grid_sdf(p, v, grid),
        lambda p, v: geomops.sample_features(v[None], p, coords="corners"),
    ):
        by_points, by_values = with_gradients(lookup, inputs)[1]
        assert by_values.isfinite().all()
        assert by_points[8:].isfinite().all()
