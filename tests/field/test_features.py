import itertools
import math

import pytest
import torch
from scipy.ndimage import map_coordinates
from torch.nn.functional import grid_sample

from geomops import Grid, reference, sample_features, soft_argmax
from tests.rehearsal.device import launches
from tests.support import (
    TOLERANCE,
    assert_close,
    assert_matches_reference,
    deterministic_algorithms,
    with_gradients,
)

MODES = pytest.mark.parametrize("mode", ["linear", "cubic"])
PADDINGS = pytest.mark.parametrize("outside", ["border", "zeros"])


def channels_last(features):
    return features.movedim(1, -1).contiguous().movedim(-1, 1)


def torch_lookup(coords, mode, outside):
    def lookup(features, points):
        sampled = grid_sample(
            features,
            points.view(len(points), *[1] * (points.shape[-1] - 1), *points.shape[1:]),
            mode=f"bi{mode}",
            padding_mode=outside,
            align_corners=coords == "corners",
        )
        return sampled.flatten(2).mT

    return lookup


def assert_matches_torch(features, points, coords="centers", mode="linear", outside="zeros", tolerance=None):
    assert_matches_reference(
        lambda f, p: sample_features(f, p, coords=coords, mode=mode, outside=outside),
        torch_lookup(coords, mode, outside),
        [features, points],
        tolerance,
    )


@pytest.mark.small
@PADDINGS
@pytest.mark.parametrize("coords", ["corners", "centers"])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("linear", (5, 7)), ("linear", (1, 4)), ("linear", (3, 6, 2)), ("cubic", (5, 7)), ("cubic", (2, 1))],
    ids=str,
)
def test_values_and_gradients_are_those_of_grid_sample(backend, mode, sizes, coords, outside):
    features, points = torch.randn(2, 5, *sizes), 1.2 * torch.randn(2, 300, len(sizes))
    inputs = [backend.tensor(x, torch.float64) for x in (features, points)]
    assert_matches_torch(*inputs, coords, mode, outside)


@PADDINGS
@MODES
def test_points_on_nodes_and_borders_take_the_slopes_of_grid_sample(backend, mode, outside):
    points = torch.cartesian_prod(*[torch.arange(-16, 17) / 4] * 2)[None]
    assert_matches_torch(
        backend.tensor(torch.randn(1, 2, 5, 9)), backend.tensor(points), "corners", mode, outside
    )


@PADDINGS
def test_tricubic_is_bicubic_along_each_axis_in_turn(backend, outside):
    bicubic = torch_lookup("centers", "cubic", outside)

    def in_two_steps(features, points):
        planes = bicubic(features.flatten(1, 2), points[..., :2]).reshape(-1, 3, 1, 5)
        depth = points[0, :, None, 2:]
        return bicubic(planes, torch.cat([depth, torch.zeros_like(depth)], -1)).transpose(0, 1)

    assert_matches_reference(
        lambda f, p: sample_features(f, p, coords="centers", mode="cubic", outside=outside),
        in_two_steps,
        [backend.tensor(torch.randn(shape), torch.float64) for shape in ((1, 3, 5, 4, 6), (1, 200, 3))],
    )


@pytest.mark.small
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 4, 23, 40, 260])
def test_every_width_and_layout_for_few_points_and_many(backend, channels, dtype):
    for count, layout in itertools.product((3, 90), (torch.clone, channels_last)):
        features = layout(backend.tensor(torch.randn(2, channels, 6, 9), dtype))
        points = backend.tensor(0.7 * torch.randn(2, count, 2), torch.promote_types(dtype, torch.float32))
        assert_matches_torch(features, points)
        (output,), (gradient, _) = with_gradients(
            lambda f, p: sample_features(f, p, coords="unit"), [features, points]
        )
        assert (output.dtype, gradient.dtype) == (dtype, dtype)
        assert channels == 1 or gradient.stride() == features.stride()


@pytest.mark.small
def test_slices_of_channels_last_maps(backend):
    whole, points = (
        channels_last(backend.tensor(torch.randn(2, 12, 6, 9))),
        backend.tensor(torch.randn(2, 50, 2)),
    )
    for part in whole[:, 1:9], whole[:, 4:], whole[:, :8, 1:, ::2], whole[:, ::3], whole[:1].expand_as(whole):
        assert_matches_torch(part, points)


@pytest.mark.small
@MODES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("channels", [1, 2, 7])
def test_planar_maps_read_in_place(fast_backend, mode, channels, dtype):
    """The first points lie in the interior, where whole vectors of them skip the padding."""
    features = fast_backend.tensor(torch.randn(2, channels, 70, 41), dtype)
    points = torch.cat([1.8 * torch.rand(2, 170, 2) - 0.9, torch.randn(2, 91, 2)], dim=1)
    assert_matches_torch(features, fast_backend.tensor(points), mode=mode)


@MODES
@PADDINGS
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_an_infinite_node_beside_the_border_spoils_no_point_that_does_not_use_it(
    backend, mode, outside, layout
):
    features = torch.ones(1, 5, 30, 30)
    features[..., [1, -2]] = math.inf
    points = backend.tensor([[[31.5, 4.5], [30.5, 9.5]]])
    (found,), (by_features, slopes) = with_gradients(
        lambda f, p: sample_features(f, p, coords="pixel", mode=mode, outside=outside),
        [layout(backend.tensor(features)), points],
    )
    assert found[0, 0].tolist() == pytest.approx([float(outside == "border")] * 5)
    assert found.isfinite().all() and slopes.isfinite().all()
    assert not by_features[..., :-1].any()


@pytest.mark.small
@MODES
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("count", [0, 2, 200])
def test_deterministic_mode_gives_the_same_gradients(device_backend, mode, dtype, layout, count):
    features = layout(device_backend.tensor(torch.randn(2, 6, 11, 9), dtype))
    with deterministic_algorithms():
        assert_matches_torch(features, device_backend.tensor(0.7 * torch.randn(2, count, 2)), mode=mode)
    assert ("sum_sorted_terms" in device_backend.ran) == (device_backend.is_gpu and count > 0)


@PADDINGS
@pytest.mark.parametrize(
    ("coords", "to_point"),
    [
        ("pixel", lambda d, h, w: (w, h, d)),
        ("unit", lambda d, h, w: (w / 6, h / 4, d / 3)),
        (Grid((0, 5, -2), (1, 11, 3), (3, 4, 6)), lambda d, h, w: (d / 2, 5 + 2 * h, w - 2)),
    ],
    ids=["pixel", "unit", "grid"],
)
def test_the_conventions_that_grid_sample_lacks_match_scipy(coords, to_point, outside):
    volume, indices = torch.randn(3, 4, 6).double(), 2 + 2 * torch.randn(3, 200).double()
    expected = map_coordinates(
        volume, indices, order=1, mode="nearest" if outside == "border" else "grid-constant"
    )
    points = torch.stack(to_point(*indices), dim=-1)
    for lookup in sample_features, reference.sample_features:
        assert_close(lookup(volume[None], points, coords=coords, outside=outside)[:, 0], expected, 1e-13)


@pytest.mark.parametrize(
    "coords", ["pixel", "corners", "centers", "unit", Grid((0, 5, -2), (1, 9, 3), (3, 4, 6))]
)
def test_it_reads_a_map_where_soft_argmax_finds_its_peak(device_backend, coords):
    features = device_backend.tensor(torch.randn(7, 3, 4, 6))
    peaks = 100 * torch.eye(72, device=features.device).view(72, 3, 4, 6)
    found = sample_features(features, soft_argmax(peaks, 3, coords=coords), coords=coords)
    assert_close(found, features.flatten(1).T)


@pytest.mark.parametrize(
    ("of_features", "of_points"), [((3,), ()), ((1,), (3,)), ((3,), (2, 3)), ((2, 1), (3,))]
)
def test_batch_shapes_broadcast(device_backend, of_features, of_points):
    assert_matches_reference(
        lambda f, p: sample_features(f, p, coords="pixel"),
        lambda f, p: reference.sample_features(f, p, coords="pixel"),
        [
            device_backend.tensor(x)
            for x in (torch.randn(*of_features, 4, 5, 6), 4 * torch.rand(*of_points, 9, 2))
        ],
    )


def test_each_pass_is_one_launch(rehearsed):
    features = channels_last(rehearsed.tensor(torch.randn(2, 8, 5, 6))).requires_grad_()
    points, upstream = (
        rehearsed.tensor(torch.rand(2, 9, 2), grad=True),
        rehearsed.tensor(torch.randn(2, 9, 8)),
    )
    direction = torch.ones_like(points)
    with launches() as names:
        found = sample_features(features, points, coords="unit")
        (slopes,) = torch.autograd.grad(found, points, upstream, create_graph=True)
        torch.autograd.grad(slopes, features, direction)
    assert names == ["sample_features", "sample_features_backward", "sample_features_backward"]


def test_maps_without_channels(device_backend):
    inputs = [device_backend.tensor(torch.randn(shape)) for shape in ((2, 0, 3, 3), (2, 5, 2))]
    (output,), (_, slopes) = with_gradients(lambda f, p: sample_features(f, p, coords="unit"), inputs)
    assert output.shape == (2, 5, 0)
    assert not slopes.any()


@MODES
def test_points_that_are_not_finite_and_padding_beside_infinity(backend, mode):
    features = backend.tensor(torch.arange(1.0, 13).view(1, 3, 4), grad=True)
    points = backend.tensor([[math.inf, 0], [-1e30, 1e30], [math.nan, 1]])
    border, zeros = (
        sample_features(features, points, coords="pixel", mode=mode, outside=name)[:, 0]
        for name in ("border", "zeros")
    )
    assert border.tolist() == pytest.approx([4, 9, math.nan], nan_ok=True)
    assert zeros.tolist() == pytest.approx([0, 0, math.nan], nan_ok=True)
    assert torch.autograd.grad(border.sum(), features)[0].sum().item() == pytest.approx(2)
    assert not sample_features(
        features * math.inf, points[:2], coords="pixel", mode=mode, outside="zeros"
    ).any()


def test_alone_maps_of_more_than_two_billion_elements(card):
    features = torch.zeros(4100, 4096, 128, dtype=torch.float16, device="cuda").movedim(-1, 0)
    features[:, -1, -2:] = torch.tensor([2.0, 4.0], device="cuda")
    points = torch.tensor([[4094.25, 4099]], device="cuda", requires_grad=True)
    found = sample_features(features, points, coords="pixel")
    assert found.unique().tolist() == [2.5]
    assert torch.autograd.grad(found.sum(), points)[0].tolist() == [[256, 0]]


MAPS, POINTS = torch.ones(2, 3, 4, 5), torch.ones(2, 7, 2)


@pytest.mark.parametrize(
    ("features", "points", "options", "message"),
    [
        (MAPS, POINTS[..., :1], {}, r"points must have shape \(\.\.\., P, 2 or 3\)"),
        (MAPS[0, 0], POINTS, {}, r"features must have shape \(\.\.\., C, H, W\)"),
        (MAPS[..., :0], POINTS, {}, "nodes per axis"),
        (MAPS.long(), POINTS, {}, "features must be float"),
        (MAPS, POINTS.double(), {}, "points is torch.float64"),
        (MAPS, torch.ones(3, 7, 2), {}, "do not broadcast"),
        (MAPS, POINTS, {"mode": "bilinear"}, "mode"),
        (MAPS, POINTS, {"outside": "reflection"}, "outside"),
        (MAPS, POINTS, {"coords": "ndc"}, "coords"),
        (MAPS, POINTS, {"coords": Grid(0, 1, (5, 4))}, r"Grid of shape \(5, 4\)"),
    ],
)
def test_bad_input(features, points, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sample_features(features, points, **{"coords": "pixel"} | options)


@pytest.mark.parametrize(
    "options", [{"mode": "bilinear"}, {"outside": "reflection"}, {"coords": "ndc"}], ids=str
)
def test_the_reference_refuses_the_same_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        reference.sample_features(MAPS, POINTS, **{"coords": "pixel"} | options)
