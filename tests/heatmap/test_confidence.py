import math

import numpy as np
import pytest
import torch

import geomops
from geomops import heatmap_confidence, reference
from tests.support import assert_close, with_gradients

# Pixel i of n in each convention, as docs/heatmaps.md gives it.
CONVENTIONS = {
    "pixel": lambda i, n: i,
    "corners": lambda i, n: 2 * i / (n - 1) - 1,
    "centers": lambda i, n: (2 * i + 1) / n - 1,
    "unit": lambda i, n: i / n,
}


def by_numpy(logits, pixels, radii, beta):
    """Each map's confidence, and its gradient by the logits."""
    values, gradients = [], []
    for one, pixel, radius in zip(logits.double().numpy(), pixels.numpy(), radii.numpy(), strict=True):
        p = np.exp(beta * one) / np.exp(beta * one).sum()
        inside = np.linalg.norm(np.stack(np.indices(one.shape)[::-1], -1) - pixel, axis=-1) <= radius
        values.append(p[inside].sum())
        gradients.append(beta * p * (inside - values[-1]))
    return np.array(values), np.array(gradients)


@pytest.mark.parametrize(
    ("sizes", "coords"),
    [
        ((37,), "unit"),
        ((4097,), "pixel"),
        ((64, 64), "centers"),
        ((70, 67), "corners"),
        ((5, 30, 31), "unit"),
    ],
    ids=str,
)
def test_values_and_gradients_against_numpy(backend, sizes, coords, threads):
    logits, extent = 2 * torch.randn(4, *sizes), torch.tensor(sizes[::-1], dtype=torch.float64)
    pixels = torch.rand(4, len(sizes), dtype=torch.float64) * (extent - 1)
    pixels[1] = -1.3  # This ball hangs over a corner, and the last crosses every tile.
    radii = torch.tensor([2.5, 4.2, 0.9, 0.6 * max(sizes)])
    expected = by_numpy(logits, pixels, radii, beta=-0.7)
    positions = CONVENTIONS[coords](pixels, extent)
    for api, device in (geomops, backend.device), (reference, "cpu"):
        x = logits.to(device).requires_grad_()
        found = api.heatmap_confidence(x, positions.to(device), radii.to(device), coords=coords, beta=-0.7)
        assert_close((found, *torch.autograd.grad(found.sum(), x)), expected)


@pytest.mark.parametrize("coords", CONVENTIONS)
def test_pixels_at_exactly_the_radius_count_in_every_convention(device_backend, coords):
    pixels = torch.cartesian_prod(torch.arange(2.0, 21, 3), torch.arange(2.0, 11, 2))
    positions, flat = CONVENTIONS[coords](pixels, torch.tensor([23, 13])), torch.zeros(len(pixels), 13, 23)
    for api, device in (geomops, device_backend.device), (reference, "cpu"):
        for radius, count in (0, 1), (2, 13):
            found = api.heatmap_confidence(flat.to(device), positions.to(device), radius, coords=coords)
            assert_close(found * 13 * 23, [count] * len(pixels))


def test_a_grid_gives_positions_in_the_world_and_the_radius_stays_in_pixels(backend):
    grid, logits = geomops.Grid((10, 0), (12, 8), (3, 5)), torch.arange(1.0, 16).view(3, 5).log()
    for api, device in (geomops, backend.device), (reference, "cpu"):
        found = api.heatmap_confidence(logits.to(device), torch.tensor([12.0, 2]).to(device), 1, coords=grid)
        assert_close(found, (7 + 11 + 12 + 13) / 120)


@pytest.mark.parametrize(
    ("values", "position", "radius", "expected"),
    [
        ([0, 1, 2], 1e30, 1, 0),
        ([0, 1, 2], -7, math.inf, 1),
        ([0, 0, 0], 0.5, 0.4, 0),
        ([-math.inf, 0, 0], 0, 1, 0.5),
        ([-math.inf] * 4, 0, 1, 0.5),
        ([math.inf, 0, 9, math.inf], 0, 1, 0.5),
        ([0, 1000, 0], 1, 0, 1),
        ([0, 0, math.nan], 0, 1, math.nan),
        ([0, 0, 0], math.nan, 1, math.nan),
        ([0, 0, 0], math.inf, 1, math.nan),
        ([0, 0, 0], 0, math.nan, math.nan),
    ],
)
def test_known_confidences(backend, values, position, radius, expected):
    for api, device in (geomops, backend.device), (reference, "cpu"):
        inputs = [torch.tensor(x, dtype=torch.float32).to(device) for x in (values, [position], radius)]
        (found,), (by_logits, by_position, by_radius) = with_gradients(
            lambda *x, api=api: api.heatmap_confidence(*x, coords="pixel"), inputs
        )
        assert found.item() == pytest.approx(expected, nan_ok=True)
        assert by_logits.isfinite().all() or math.isnan(expected)
        assert by_position == 0 and by_radius == 0


def test_an_estimate_that_requires_a_gradient_adds_nothing_to_any_derivative():
    logits = torch.randn(5, 6, dtype=torch.float64)

    def at(detach):
        return lambda x: heatmap_confidence(x, detach(geomops.soft_argmax(x, 2)), 1.5, coords="pixel")

    for derivative in torch.autograd.functional.jacobian, torch.autograd.functional.hessian:
        assert_close(derivative(at(torch.clone), logits), derivative(at(torch.detach), logits), 1e-12)


def test_a_negative_radius_gives_nan_on_a_gpu(gpu):
    found = heatmap_confidence(gpu.tensor([[0, 0]] * 2), gpu.tensor([0]), gpu.tensor([-1, 1]), coords="pixel")
    assert found.tolist() == pytest.approx([math.nan, 1], nan_ok=True)
