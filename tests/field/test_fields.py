import math

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicHermiteSpline, make_interp_spline

import geomops
from geomops import Grid, grid_sdf, reference
from tests.support import (
    TOLERANCE,
    assert_close,
    assert_matches_reference,
    deterministic_algorithms,
    with_gradients,
)

MODES = pytest.mark.parametrize("mode", ["linear", "cubic"])


@MODES
def test_the_upper_corner(backend, mode):
    grid = Grid(0, (1, 2, 3), (2, 3, 4))
    values = backend.tensor(grid.points() @ torch.tensor([100.0, 10, 1]))
    assert grid_sdf(backend.tensor([[1, 2, 3]]), values, grid, mode=mode).item() == pytest.approx(123)


@MODES
@pytest.mark.parametrize("shape", [(2, 2, 2), (3, 4, 9), (7, 5), (5, 1, 6)], ids=str)
def test_a_linear_field_is_exact_up_to_the_border(backend, mode, shape):
    upper, slope = (
        torch.tensor(shape).double().sub(1).sign() * 2,
        torch.randn(len(shape), dtype=torch.float64),
    )
    grid, points = Grid(0, upper, shape), torch.rand(200, len(shape)) * upper
    values = backend.tensor(grid.points(dtype=torch.float64) @ slope, torch.float64)
    assert_close(
        grid_sdf(backend.tensor(points, torch.float64), values, grid, mode=mode), points @ slope, 1e-13
    )


def test_linear_mode_is_grid_sample_inside_the_box():
    points, values = 2 * torch.rand(500, 3) - 1, torch.randn(4, 5, 6)
    expected = torch.nn.functional.grid_sample(
        values[None, None], points.flip(-1).view(1, 1, 1, -1, 3), align_corners=True
    )
    assert_close(grid_sdf(points, values, Grid(-1, 1, values.shape)), expected.flatten())


def by_scipy(point, values, lower, upper, mode):
    """Catmull-Rom is the Hermite spline whose slopes are central differences, and one-sided at the ends."""
    nearest = np.clip(point, lower, upper)
    for coordinate, low, high in zip(nearest, lower, upper, strict=True):
        axis = np.linspace(low, high, len(values))
        if mode == "cubic":
            values = CubicHermiteSpline(axis, values, np.gradient(values, axis, axis=0))(coordinate)
        else:
            values = make_interp_spline(axis, values, k=1)(coordinate)
    return values + np.linalg.norm(point - nearest)


@MODES
@pytest.mark.parametrize("shape", [(5, 3, 6), (2, 7)], ids=str)
def test_a_batch_of_grids_matches_scipy_inside_the_box_and_outside(mode, shape):
    lower, upper = (-1, -0.5, -2)[: len(shape)], (1, 2, 0.7)[: len(shape)]
    points, values = torch.randn(25, len(shape)).double(), torch.randn(2, *shape).double()
    expected = [[by_scipy(p, item, lower, upper, mode) for p in points.numpy()] for item in values.numpy()]
    for api in geomops, reference:
        assert_close(api.grid_sdf(points, values, Grid(lower, upper, shape), mode=mode), expected, 1e-13)


def test_the_cubic_gradient_is_continuous_across_cells():
    grid, values = Grid(0, 5, (6, 6, 6)), torch.randn(6, 6, 6, dtype=torch.float64)
    on_faces = torch.randint(1, 5, (50, 3)).double()
    sides = [
        torch.func.grad(lambda p: grid_sdf(p, values, grid, mode="cubic").sum())(on_faces + step)
        for step in (-1e-9, 1e-9)
    ]
    assert_close(*sides, 1e-7)


def test_far_queries_keep_growing(backend):
    grid = Grid(-1, 1, (9, 9, 9))
    points = backend.tensor([[2, 0, 0], [30, 0, 0], [0, -1e6, 0], [math.inf, 0, 0]])
    values = grid_sdf(points, backend.tensor(grid.points().norm(dim=-1) - 0.5), grid)
    assert values.tolist() == pytest.approx([1.5, 29.5, 1e6 - 0.5, math.inf])


@MODES
def test_an_eikonal_loss_trains_the_values(mode):
    grid = Grid(-1, 1, (12, 12))
    values = (3 * (grid.points().norm(dim=-1) - 0.5)).requires_grad_()
    optimizer, losses = torch.optim.Adam([values], lr=0.03), []
    for _ in range(120):
        points = (2 * torch.rand(500, 2) - 1).requires_grad_()
        (slopes,) = torch.autograd.grad(
            grid_sdf(points, values, grid, mode=mode).sum(), points, create_graph=True
        )
        optimizer.zero_grad()
        losses.append((slopes.norm(dim=-1) - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 30


@MODES
def test_many_points_on_threads_in_deterministic_mode(backend, mode, threads):
    grid = Grid(-1, 1, (9, 8, 7))
    functions = [lambda p, v, api=api: api.grid_sdf(p, v, grid, mode=mode) for api in (geomops, reference)]
    with deterministic_algorithms():
        assert_matches_reference(
            *functions,
            [backend.tensor(x, torch.float64) for x in (torch.randn(3, 4000, 3), torch.randn(3, 9, 8, 7))],
        )


@MODES
@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 3)], ids=str)
def test_kept_slopes_give_the_gradients_of_a_second_lookup(backend, mode, shape):
    bounds = [-1.0] * len(shape), [1.0] * len(shape)
    inputs = [backend.tensor(x) for x in (torch.randn(37, len(shape)), torch.randn(shape))]
    kept, looked_up = (
        with_gradients(
            lambda p, v, keeps=keeps: torch.ops.geomops.grid_sdf(p, None, v, *bounds, mode == "cubic", keeps)[
                0
            ],
            inputs,
        )
        for keeps in (True, False)
    )
    assert_close(kept, looked_up)
    assert "scale_slopes" in backend.ran


@MODES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("count", [30, 600])
def test_strided_and_16_bit_values_for_few_points_and_many(backend, mode, dtype, count):
    grid, points = Grid(-1, 1, (9, 10, 11)), backend.tensor(0.7 * torch.randn(2, count, 3))
    whole = backend.tensor(torch.randn(3, 11, 12, 11), dtype)
    for values in (
        whole[:2, :9, :10],
        whole[::2, :, 2:, :9].permute(0, 3, 2, 1),
        whole[0, :1, :10].expand(9, -1, -1),
    ):
        expected = with_gradients(
            lambda p, v: reference.grid_sdf(p, v, grid, mode=mode),
            [x.cpu().double() for x in (points, values)],
        )
        found = with_gradients(lambda p, v: grid_sdf(p, v, grid, mode=mode), [points, values])
        assert_close(found, expected, TOLERANCE[dtype])
        assert_close([grid_sdf(points, values, grid, mode=mode)], expected[0])


def test_a_box_thinner_than_the_rounding_of_its_bounds_reads_only_its_own_nodes(backend):
    halfway = 1 + 2.0**-24  # The bounds round to neighbouring float32 numbers.
    grid = Grid((halfway - 1e-15, 0), (halfway + 1e-15, 1), (3000, 2))
    found = grid_sdf(backend.tensor([[1 + 2.0**-23, 0.5]]), backend.tensor(torch.zeros(grid.shape)), grid)
    assert found.item() == 0


POINTS, CUBE = torch.ones(5, 3), Grid(0, 1, (2, 3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grid_sdf(POINTS, torch.ones(4, 3, 2), CUBE), r"\(\.\.\., 2, 3, 4\), got \(4, 3, 2\)"),
        (lambda: grid_sdf(POINTS[:, :2], torch.ones(2, 3, 4), CUBE), "points must have shape"),
        (lambda: grid_sdf(POINTS, torch.ones(2, 3, 4), CUBE, mode="nearest"), "mode"),
        (lambda: reference.grid_sdf(POINTS, torch.ones(2, 3, 4), CUBE, mode="nearest"), "mode"),
        (lambda: grid_sdf(POINTS[:, :1], torch.ones(4), Grid(0, 1, 4)), "2 or 3 axes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
