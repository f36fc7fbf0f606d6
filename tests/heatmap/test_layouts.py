"""The CPU kernels choose their loops by a map's shape and layout, so these try both sides of each choice."""

import math

import numpy as np
import pytest
import torch

import geomops
from geomops import heatmap_moments, reference, soft_argmax
from tests.support import assert_close, assert_matches_reference, with_gradients


def test_random_shapes_against_numpy(fast_backend):
    shapes = [(n,) for n in (15, 16, 31, 32, 33, 63, 384, 385, 4096)] + [
        (3, 2048),
        (3, 2049),
        (2, 32, 64),
        (2, 33, 63),
    ]
    shapes += [tuple(torch.randint(1, most, (ndim,)).tolist()) for ndim, most in [(2, 90), (3, 24)] * 15]
    for shape in shapes:
        logits, weights = 2 * torch.randn(shape), torch.randn(len(shape))
        p = np.exp(logits.double().numpy().ravel())
        p, positions = p / p.sum(), np.indices(shape)[::-1].reshape(len(shape), -1).T
        away = positions - p @ positions
        # Short maps have a path of their own, unless beta is a tensor.
        x, beta = fast_backend.tensor(logits, grad=True), fast_backend.tensor(1)
        found = (soft_argmax(x, len(shape)) + soft_argmax(x, len(shape), beta=beta)) / 2
        assert_close(found, p @ positions, 2e-6)
        (gradient,) = torch.autograd.grad(found, x, weights.to(found))
        assert_close(gradient.flatten(), p * (away @ weights.numpy()))
        assert_close(heatmap_moments(x, len(shape)).covariance, (p * away.T) @ away)


@pytest.mark.parametrize("beta", [1.0, 2.0**19, 2.0**20, 3e38])
def test_a_single_peak_is_found_exactly_and_has_no_gradient(fast_backend, beta):
    peaks = torch.randint(57 * 43, (50,))
    heights = 200 + 50 * torch.rand(50, 1, 1)
    logits = fast_backend.tensor(heights * torch.nn.functional.one_hot(peaks, 57 * 43).view(50, 57, 43))
    (position,), (gradient,) = with_gradients(lambda x: soft_argmax(x, 2, beta=beta), [logits])
    assert torch.equal(position.cpu(), torch.stack([peaks % 43, peaks // 43], -1).float())
    assert not gradient.any()


@pytest.mark.parametrize(("offset", "beta"), [(-131e3, 1), (131e3, 1), (132e3, 1), (1e3, -37.3), (-3e38, 0)])
def test_a_large_offset_costs_no_digits(fast_backend, offset, beta):
    logits = torch.randn(3, 40, 37) / max(abs(beta), 1) + offset
    logits[:, 5:9] = -math.inf
    functions = [lambda x, api=api: api.soft_argmax(x, 2, beta=beta) for api in (geomops, reference)]
    assert_matches_reference(*functions, [fast_backend.tensor(logits)], 2e-6)


@pytest.mark.parametrize(("length", "top"), [(2, 0), (400, 0), (400, -3)])
def test_weights_are_accurate_down_to_underflow(fast_backend, length, top):
    below, logits = torch.linspace(-80, 0, 4097), torch.full((4097, length), -math.inf)
    logits[:, 0], logits[:, 1] = top, top + below
    found = soft_argmax(fast_backend.tensor(logits), 1)
    error = found[:, 0].cpu() / below.double().sigmoid() - 1
    assert (error.abs() < 1e-6 - 1.2e-7 * below).all()  # Rounding the exponent costs the second term.


@pytest.mark.parametrize("gap", [0.99 * math.log(2), 1.01 * math.log(2)])
def test_debias_on_both_sides_of_a_nearly_flat_map(fast_backend, gap):
    logits = torch.rand(3, 40, 37)
    logits *= 2 * gap / (logits.amax((1, 2), keepdim=True) - logits.mean((1, 2), keepdim=True))
    functions = [lambda x, api=api: api.soft_argmax(x, 2, debias=True) for api in (geomops, reference)]
    assert_matches_reference(*functions, [fast_backend.tensor(logits)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("sizes", [(3,), (33,), (16, 24), (7, 55), (2, 3, 5)], ids=str)
def test_degenerate_maps_in_a_batch_of_short_ones(fast_backend, sizes, from_logits, dtype, threads):
    maps, lowest = 3 * torch.rand(37, math.prod(sizes)), -math.inf if from_logits else 0
    maps[2], maps[9, 1], maps[15, :2], maps[36, -1] = lowest, math.inf, lowest, 1e38
    options = {"from_logits": from_logits, "beta": 1.5 if from_logits else 1, "coords": "centers"}
    functions = [lambda x, api=api: api.soft_argmax(x, len(sizes), **options) for api in (geomops, reference)]
    assert_matches_reference(*functions, [fast_backend.tensor(maps.view(37, *sizes), dtype)])
    maps[20, 1] = math.nan
    (position,), (gradient,) = with_gradients(
        functions[0], [fast_backend.tensor(maps.view(37, *sizes), dtype)]
    )
    for found in position, gradient:
        assert found.flatten(1).isnan().any(1).nonzero().tolist() == [[20]]


def every_op(logits, target):
    center = logits.new_full((2,), 2.5)
    return (
        soft_argmax(logits, 2, beta=-1.5),
        soft_argmax(logits, 2, debias=True, window=5),
        heatmap_moments(logits, 2).covariance,
        geomops.heatmap_confidence(logits, center, 2, coords="pixel"),
        geomops.heatmap_divergence(logits, target=target, ndim=2),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("channels", [3, 4, 17, 31, 32, 53])
def test_channels_last_maps_give_the_results_of_contiguous_ones(fast_backend, channels, dtype, threads):
    logits, target = (fast_backend.tensor(3 * torch.rand(2, channels + 2, 9, 15), dtype) for _ in range(2))
    expected = with_gradients(every_op, [logits[:, 1:-1], target[:, 1:-1]])
    whole = [x[:, 1:-1].contiguous(memory_format=torch.channels_last) for x in (logits, target)]
    sliced = logits.contiguous(memory_format=torch.channels_last)[:, 1:-1]
    for inputs in whole, [sliced, target[:, 1:-1]]:
        assert_close(with_gradients(every_op, inputs), expected, 1e-6)


@pytest.mark.parametrize("height", [512, 513])
def test_channels_last_maps_on_both_sides_of_the_largest_that_is_transposed(fast_backend, height, threads):
    logits = fast_backend.tensor(torch.randn(1, 4, height, 512))
    found, expected = (
        with_gradients(lambda x: soft_argmax(x, 2), [logits.contiguous(memory_format=layout)])
        for layout in (torch.channels_last, torch.contiguous_format)
    )
    assert_close(found, expected, 1e-6)
