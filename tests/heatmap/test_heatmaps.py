import math

import numpy as np
import pytest
import torch

import geomops
from geomops import heatmap_confidence, heatmap_divergence, heatmap_moments, reference, soft_argmax
from tests.support import assert_close, assert_matches_reference, with_gradients

INF = math.inf


def position_and_gradient(backend, values, **options):
    (position,), (gradient,) = with_gradients(
        lambda x: soft_argmax(x, 1, **options), [backend.tensor(values)]
    )
    assert gradient.isfinite().all()
    return position.item(), gradient


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([0, 1, 1, 0, 0, 0, 0], {}, 2.50609),
        ([0, 1, 1, 0, 0, 0, 0], {"debias": True}, 1.5),
        ([50, 51, 51, 50, 50, 50, 50], {"debias": True}, 1.5),
        ([0, 1e-7, 1e-7, 0, 0, 0, 0], {"debias": True}, 1.5),
        ([0, 3e38, -3e38, 0], {"debias": True, "beta": 10}, 1),
        ([0, 1000], {}, 1),
        ([-1e4, -1e4], {}, 0.5),
        ([-INF, 0, 0, -INF], {}, 1.5),
        ([-INF, 0, 5, 9], {"beta": 0}, 2),
        ([-INF, 0, 50, 90], {"beta": -1}, 1),
        ([0, INF, 0], {}, 1),
        ([INF, 0, 0, INF, 0], {"debias": True}, 1.5),
        ([3.3] * 6, {"debias": True}, 2.5),
        ([-INF, 0.1, 0.1, 0.1], {"debias": True}, 2),
        ([0, 9, 0, 0, 0, 0, 8], {"window": 3}, 1),
        ([9, 9, 0, 0, 9], {"window": 3}, 0.5),
        ([0, 1, 3, 0], {"from_logits": False}, 1.75),
        ([0, 3e38, 3e38], {"from_logits": False}, 1.5),
        ([0, 0, 0, 0], {"from_logits": False, "window": 1}, 1.5),
    ],
)
def test_known_positions(backend, values, options, expected):
    position, gradient = position_and_gradient(backend, values, **options)
    assert position == pytest.approx(expected, abs=1e-4)
    assert reference.soft_argmax(torch.tensor(values).double(), 1, **options).item() == pytest.approx(
        expected, abs=1e-4
    )
    assert all(g == 0 for g, h in zip(gradient, values, strict=True) if h == -INF)


@pytest.mark.parametrize("options", [{}, {"debias": True}, {"window": 3}])
def test_an_invisible_joint_is_at_the_centre(backend, options):
    position, gradient = position_and_gradient(backend, [-INF] * 6, **options)
    assert position == 2.5
    assert not gradient.any()


def test_derivative_by_beta(backend):
    beta = backend.tensor(1, grad=True)
    position = soft_argmax(backend.tensor([0, 1]), 1, beta=beta)
    position.backward()
    assert (position.item(), beta.grad.item()) == pytest.approx((0.7311, 0.1966), abs=1e-4)


def test_debias_ignores_a_noisy_background(backend):
    pixels = geomops.Grid(0, 63, (64, 64)).points().flip(-1)
    peak = 0.5 * torch.exp(-(pixels - torch.tensor([10.0, 32])).square().sum(-1) / 8)
    logits = backend.tensor(peak + 0.05 * torch.randn(64, 64))
    assert soft_argmax(logits, 2, beta=10)[0].item() == pytest.approx(27, abs=1.5)
    assert soft_argmax(logits, 2, beta=10, debias=True)[0].item() == pytest.approx(10, abs=0.6)


def test_axis_order_and_conventions(backend):
    logits = torch.zeros(3, 5, device=backend.device)
    logits[2, 4] = 50
    assert soft_argmax(logits, 2).tolist() == pytest.approx([4, 2])
    assert soft_argmax(logits.T, 2).tolist() == pytest.approx([2, 4])
    grid = geomops.Grid((10, 0), (12, 8), (3, 5))
    for coords, expected in (
        ("corners", [1, 1]),
        ("centers", [0.8, 2 / 3]),
        ("unit", [0.8, 2 / 3]),
        (grid, [12, 8]),
    ):
        assert soft_argmax(logits, 2, coords=coords).tolist() == pytest.approx(expected)
    assert soft_argmax(logits[:, 4:], 2, coords="corners").tolist() == pytest.approx([0, 1])


def test_a_grid_gives_world_positions_in_a_sampled_volume():
    grid, center = geomops.Grid((-1, 0, 2), (1, 3, 4), (21, 31, 17)), torch.tensor([0.3, 1.9, 2.8])
    volume = geomops.sample_grid(lambda points: -40 * (points - center).square().sum(-1), grid)
    assert_close(soft_argmax(volume, 3, coords=grid), center, 1e-4)


def test_divergence_of_disjoint_and_far_targets(backend):
    def divergence(logits, center, sigma, kind="js"):
        inputs = [backend.tensor(logits), backend.tensor([center])]
        (value,), gradients = with_gradients(
            lambda x, c: heatmap_divergence(x, c, sigma, coords="pixel", kind=kind), inputs
        )
        assert all(tensor.isfinite().all() for tensor in (value, *gradients))
        return value.item()

    assert divergence([0, -200], 1, 0.01) == pytest.approx(math.log(2))
    assert divergence([0, 0], 1e6, 1, "mse") == pytest.approx(0.5)
    assert divergence([0, 0], -1e6, 1, "kl") == pytest.approx(0.5e6, rel=1e-4)
    assert divergence([-INF, 0, -INF], 1e6, 1) == pytest.approx(math.log(2))


def test_a_target_is_normalised_and_may_be_empty(backend):
    logits, target = backend.tensor(torch.randn(2, 4, 5)), backend.tensor(torch.rand(2, 4, 5).round())
    target[1] = 0
    expected = target + (target.sum((1, 2), keepdim=True) == 0)
    assert_close(
        heatmap_divergence(logits, target=7 * target, ndim=2),
        heatmap_divergence(logits, target=expected, ndim=2),
    )
    for kind in "js", "mse":
        functions = [
            lambda x, t, api=api, kind=kind: api.heatmap_divergence(x, target=t, ndim=2, kind=kind)
            for api in (geomops, reference)
        ]
        assert_matches_reference(*functions, [logits, target])


APIS = pytest.mark.parametrize("api", [geomops, reference], ids=["op", "reference"])


@APIS
def test_moments_by_hand(api):
    # With beta = -2 the weights are 1 at (x, y) = (0, 0), 2 at (2, 0) and 5 at (2, 1), over a total of 8.
    logits = torch.tensor([[1.0, 0, 2], [0, 0, 5]]).log().nan_to_num(neginf=INF) / -2
    mean, covariance = torch.tensor([14 / 8, 5 / 8]), torch.tensor([[28.0, 10], [10, 15]]) / 64
    assert_close(api.heatmap_moments(logits, 2, beta=-2), (mean, covariance, 5 / 8, math.log(8)))
    found = api.heatmap_moments(logits, 2, beta=-2, coords=geomops.Grid((1, 0), (4, 1), (2, 3)))
    assert_close(found.mean, [1 + 3 * 5 / 8, 7 / 8])
    assert_close(found.covariance * 64, [[9 * 15, 15], [15, 7]])


@APIS
@pytest.mark.parametrize("kind", ["js", "kl", "mse"])
def test_divergences_against_scipy(api, kind):
    special, logits = pytest.importorskip("scipy.special"), torch.randn(4, 5, dtype=torch.float64)
    p = special.softmax(1.5 * logits.numpy())
    row, column = np.indices((4, 5))
    gaussian = np.exp(-((row - 0.5) ** 2 + (column - 3.25) ** 2) / (2 * 1.2**2))
    q = gaussian / gaussian.sum()
    terms = {
        "js": (special.rel_entr(p, (p + q) / 2) + special.rel_entr(q, (p + q) / 2)) / 2,
        "kl": special.rel_entr(p, q),
        "mse": (p - q) ** 2,
    }
    for given in (
        {"centers": torch.tensor([3.25, 0.5]), "sigma": 1.2, "coords": "pixel"},
        {"centers": torch.tensor([2, 6.5]), "sigma": 1.2, "coords": geomops.Grid((1, 0), (7, 8), (4, 5))},
        {"target": torch.from_numpy(gaussian), "ndim": 2},
    ):
        assert_close(api.heatmap_divergence(logits, **given, kind=kind, beta=1.5), terms[kind].sum(), 1e-11)


def every_op(api, ndim):
    def call(logits, beta):
        center = torch.full((ndim,), 0.3, dtype=beta.dtype, device=beta.device)
        return (
            api.soft_argmax(logits, ndim, beta=beta),
            api.soft_argmax(logits, ndim, beta=beta, debias=True, window=41),
            api.soft_argmax(logits.clamp_min(0), ndim, from_logits=False),
            *api.heatmap_moments(logits, ndim, beta=beta, coords="unit"),
            api.heatmap_divergence(logits, center, 9.0, coords="unit", beta=beta),
            api.heatmap_confidence(logits, center, 7.31, coords="unit", beta=beta),
        )

    return call


@pytest.mark.parametrize(
    ("sizes", "layout"),
    [
        *((sizes, torch.contiguous_format) for sizes in [(64, 64), (17, 241), (9, 12), (12, 9)]),
        *((sizes, torch.channels_last) for sizes in [(16, 16), (17, 23), (9, 12), (12, 9)]),
        *(
            pytest.param(sizes, torch.channels_last, marks=pytest.mark.exhaustive)
            for sizes in [(64, 64), (17, 241)]
        ),
    ],
    ids=str,
)
def test_maps_that_fill_a_tile_or_a_vector_and_maps_that_do_not(device_backend, sizes, layout):
    logits = device_backend.tensor(3 * torch.randn(1, 3, *sizes)).contiguous(memory_format=layout)
    inputs = [logits, device_backend.tensor([0.7, -1.2, 1])]
    assert_matches_reference(every_op(geomops, 2), every_op(reference, 2), inputs)


@pytest.mark.parametrize("tiles", [2, 64, 65, 1024, 1025])
def test_the_peaks_of_any_number_of_tiles_are_merged(fast_backend, tiles):
    logits = torch.full((tiles * 4096,), -INF, device=fast_backend.device)
    logits[6], logits[-2] = 0, math.log(3)
    moments, span = heatmap_moments(logits, 1), len(logits) - 8
    assert_close(soft_argmax(logits, 1), [6 + 0.75 * span])
    assert_close(moments.covariance, [[0.25 * 0.75 * span**2]])
    assert_close(soft_argmax(logits, 1, window=3), [len(logits) - 2])
    assert_close(heatmap_confidence(logits, fast_backend.tensor([4]), 2, coords="pixel"), 0.25)


@pytest.mark.parametrize(
    "sizes", [(4500,), (2, 2500), (70, 67), (3, 50, 46), (33, 9, 17), (1, 1, 1)], ids=str
)
def test_masked_maps_of_several_tiles(backend, sizes, threads):
    logits = 3 * torch.randn(2, *sizes, dtype=torch.float64)
    logits.flatten(1)[0, 1:2100] = -INF
    inputs = [backend.tensor(logits, torch.float64), backend.tensor([0.7, 1.2], torch.float64)]
    assert_matches_reference(every_op(geomops, len(sizes)), every_op(reference, len(sizes)), inputs)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((1, 2048, 2048), marks=pytest.mark.exhaustive),
        (1, 300, 2048),
        (1, 64, 64, 64),
        (200, 57, 43),
        (9000, 8, 8),
        (40, 512),
    ],
    ids=str,
)
def test_large_maps_are_within_a_thousandth_of_a_pixel(fast_backend, shape, threads):
    logits, ndim = fast_backend.tensor(4 * torch.randn(shape)), len(shape) - 1
    for options in {}, {"debias": True}:
        exact = reference.soft_argmax(logits.double(), ndim, **options)
        assert (soft_argmax(logits, ndim, **options) - exact).abs().max() < 1e-3
    assert_matches_reference(
        lambda x: soft_argmax(x, ndim), lambda x: reference.soft_argmax(x, ndim), [logits]
    )


def test_the_covariance_of_a_sharp_far_peak_keeps_its_digits(backend):
    logits = torch.full((64, 64), -60.0)
    logits[60, 60:62] = torch.tensor([0, -9.0])
    assert_close(
        heatmap_moments(backend.tensor(logits), 2).covariance,
        reference.heatmap_moments(logits.double(), 2).covariance,
        1e-4,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_channels_last_halves_are_read_in_place(fast_backend, dtype):
    logits = fast_backend.tensor(torch.randn(3, 5, 20, 19), dtype).contiguous(
        memory_format=torch.channels_last
    )
    (position,), (gradient,) = with_gradients(lambda x: soft_argmax(x, 2), [logits])
    assert position.dtype == torch.float32
    assert gradient.stride() == logits.stride()
    assert_matches_reference(lambda x: soft_argmax(x, 2), lambda x: reference.soft_argmax(x, 2), [logits])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_converts_as_in_torch(fast_backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(fast_backend.device)
    torch.testing.assert_close(
        heatmap_moments(values[:, None], 1).logsumexp, values.float(), rtol=0, atol=0, equal_nan=True
    )
    logits = torch.zeros(20_000, 1, dtype=dtype, device=fast_backend.device, requires_grad=True)
    upstream = fast_backend.tensor(torch.randn(20_000) * 2 ** torch.randint(-28, 18, (20_000,)).float())
    assert torch.equal(
        torch.autograd.grad(heatmap_moments(logits, 1).logsumexp, logits, upstream)[0][:, 0],
        upstream.to(dtype),
    )


def test_parity_with_kornia():
    subpix = pytest.importorskip("kornia.geometry.subpix")
    logits = 2 * torch.randn(2, 3, 9, 14)
    for normalized, coords in (True, "corners"), (False, "pixel"):
        expected = subpix.spatial_soft_argmax2d(logits, normalized_coordinates=normalized)
        assert_close(soft_argmax(logits, 2, coords=coords), expected)


def test_parity_with_dsntnn():
    dsntnn = pytest.importorskip("dsntnn")
    logits, centers = 2 * torch.randn(2, 3, 9, 14), torch.rand(2, 3, 2) - 0.5
    maps = dsntnn.flat_softmax(logits)
    assert_close(soft_argmax(logits, 2, coords="centers"), dsntnn.dsnt(maps))
    assert_close(soft_argmax(maps, 2, coords="centers", from_logits=False), dsntnn.dsnt(maps))
    squared_error = (maps - dsntnn.make_gauss(centers, (9, 14), 1.5)).square().sum((2, 3))
    for kind, theirs in ("js", dsntnn.js_reg_losses(maps, centers, 1.5)), ("mse", squared_error):
        assert_close(heatmap_divergence(logits, centers, 1.5, coords="centers", kind=kind), theirs)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (1 + 2 * 2 + 3 * 4) / 8),
        ({"beta": 2.0}, (1 + 2 * 4 + 3 * 16) / 22),
        ({"beta": torch.tensor(2.0)}, (1 + 2 * 4 + 3 * 16) / 22),
        ({"window": 3}, (2 * 2 + 3 * 4) / 6),
        ({"coords": "unit"}, 17 / 8 / 4),
        ({"debias": True}, 3),
        ({"from_logits": False}, (2 * 1 + 3 * 2) / 3),
    ],
    ids=str,
)
def test_the_module_passes_on_each_option(options, expected):
    logits = torch.tensor([1.0, 1, 2, 4]).log()
    assert_close(geomops.nn.SoftArgmax(1, **options)(logits), [expected])


def test_the_module_learns_beta():
    layer = geomops.nn.SoftArgmax(2, beta=torch.ones(3), learn_beta=True, coords="unit")
    logits = torch.randn(2, 3, 4, 5)
    assert_close(layer(logits), soft_argmax(logits, 2, coords="unit"))
    layer(logits).sum().backward()
    assert layer.beta.grad.all()
    assert not list(geomops.nn.SoftArgmax(2, beta=3).parameters())
    assert dict(geomops.nn.SoftArgmax(2, beta=3, learn_beta=True).named_parameters()) == {"beta": 3}
    assert dict(geomops.nn.SoftArgmax(2, beta=torch.tensor(3.0)).named_buffers()) == {"beta": 3}
