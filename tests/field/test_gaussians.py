import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import geomops
from geomops import gaussian_field, reference
from tests.support import assert_close, with_gradients

# A GPU sorts from this many points and Gaussians, and a CPU culls from fewer.
SORTED = (16384, 1024)


def test_a_tiny_gaussian_one_scale_from_its_mean(backend):
    means, scales = backend.tensor([[0.5, -2, 0]]), backend.tensor([[1e-4] * 3])
    points = backend.tensor([[0.5, -2, 1e-4]])
    for shape in {"scales": scales}, {"covariances": torch.diag_embed(scales**2)}:
        assert gaussian_field(points, means, **shape).item() == pytest.approx(math.exp(-0.5))


def test_each_value_is_accurate_down_to_underflow_and_then_zero(backend):
    distances = torch.cat([torch.arange(2048) / 128, torch.tensor([1e4, 1e30])])
    points = backend.tensor(torch.stack([distances, 0 * distances], dim=-1))
    one = backend.tensor([[1, 1]])
    found = gaussian_field(points, 0 * one, scales=one, weights=backend.tensor([-3])).cpu()
    exponents = distances.double().square() / 2
    errors = (found / (-3 * torch.exp(-exponents)) - 1).abs()
    assert (errors < 3e-7 * (1 + exponents))[distances < 13].all()
    assert not found[distances > 15].any()


def test_rotations_turn_the_long_axis_counter_clockwise():
    point, scales = torch.tensor([[3 * math.cos(0.4), 3 * math.sin(0.4), 0]]), torch.tensor([[3, 0.1, 0.1]])
    quaternion = 5 * torch.tensor([[math.cos(0.2), 0, 0, math.sin(0.2)]])
    for ndim, rotations in (3, quaternion), (2, torch.tensor([0.4])):
        value = gaussian_field(
            point[:, :ndim], torch.zeros(1, ndim), scales=scales[:, :ndim], rotations=rotations
        )
        assert value.item() == pytest.approx(math.exp(-0.5))


def by_numpy(points, means, covariances, weights):
    offsets = points.numpy()[:, None] - means.numpy()
    squares = np.einsum("pgi,gij,pgj->pg", offsets, np.linalg.inv(covariances), offsets)
    return np.exp(-squares / 2) @ weights.numpy()


@pytest.mark.parametrize("ndim", [2, 3])
@pytest.mark.parametrize("cull", [False, True])
def test_each_way_to_give_the_shape_matches_scipys_rotations(device_backend, ndim, cull):
    points, means, weights = (torch.randn(shape).double() for shape in ((30, ndim), (7, ndim), (7,)))
    scales, rotations = 0.3 + 2 * torch.rand(7, ndim).double(), torch.randn(7, *[4] * (ndim == 3)).double()
    if ndim == 3:
        matrices = Rotation.from_quat(rotations[:, [1, 2, 3, 0]]).as_matrix()  # SciPy's order is xyzw.
    else:
        matrices = Rotation.from_rotvec(np.outer(rotations.numpy(), [0, 0, 1])).as_matrix()[:, :2, :2]
    aligned = torch.diag_embed(scales**2).numpy()
    rotated = matrices @ aligned @ matrices.transpose(0, 2, 1)
    for options, covariances in (
        ({"scales": scales, "rotations": rotations, "weights": weights}, rotated),
        ({"covariances": torch.from_numpy(rotated), "weights": weights}, rotated),
        ({"scales": scales}, aligned),
    ):
        expected = by_numpy(points, means, covariances, options.get("weights", torch.ones(7)))
        given = {name: x.to(device_backend.device) for name, x in options.items()}
        found = gaussian_field(*(x.to(device_backend.device) for x in (points, means)), **given, cull=cull)
        assert_close(found, expected, 1e-12)
        assert_close(reference.gaussian_field(points, means, **options, cull=cull), expected, 1e-12)


def test_only_culling_leaves_a_far_gaussian_without_a_gradient():
    points, means = torch.zeros(64, 2), torch.zeros(100, 2)
    means[0, 0] = 10
    for cull, expected in (False, 64 * math.exp(-50)), (True, 0):
        weights = torch.ones(100, requires_grad=True)
        gaussian_field(points, means, scales=torch.ones(100, 2), weights=weights, cull=cull).sum().backward()
        assert weights.grad[0].item() == pytest.approx(expected, rel=1e-4, abs=0)


def test_no_gaussians_give_zero(device_backend):
    inputs = [device_backend.tensor(x) for x in (torch.ones(4, 3), torch.ones(0, 3))]
    (values,), (by_points, _) = with_gradients(lambda p, m: gaussian_field(p, m, scales=m), inputs)
    assert values.tolist() == [0] * 4
    assert not by_points.any()


def scene(ndim, point_count, count, batch=(), dtype=torch.float64):
    """Small, flat Gaussians that crowd in a corner, with one wide one, and weights of either sign or zero."""
    points, means = torch.rand(*batch, point_count, ndim) ** 3, torch.rand(*batch, count, ndim) ** 3
    points[..., : min(70, point_count // 2), :] = points[..., :1, :]
    scales, weights = 0.02 * torch.rand(*batch, count, ndim) + 1e-3, torch.randn(*batch, count)
    scales[..., 7, 0], weights[..., ::3] = 2, 0
    return [
        x.to(dtype) for x in (points, means, scales, torch.randn(*batch, count, *[4] * (ndim == 3)), weights)
    ]


def field_of(api, **options):
    return lambda p, m, s, r, w: api.gaussian_field(p, m, scales=s, rotations=r, weights=w, **options)


def with_slopes(field):
    def values_and_slopes(points, *gaussians):
        values = field(points, *gaussians)
        return values, torch.autograd.grad(values.sum(), points, create_graph=True)[0]

    return values_and_slopes


def assert_sample_matches_reference(inputs, device, wrap, tolerance):
    """The loss reads only some of the points, which keeps the reference small."""
    chosen = torch.randperm(inputs[0].shape[-2])[:150].to(device)
    axis = inputs[0].dim() - 2

    def mine(*x):
        return [y.index_select(axis, chosen) for y in wrap(field_of(geomops))(*x)]

    def theirs(points, *gaussians):
        return wrap(field_of(reference))(points.index_select(axis, chosen.cpu()), *gaussians)

    found = with_gradients(mine, [x.to(device) for x in inputs])
    assert_close(found, with_gradients(theirs, [x.double() for x in inputs]), tolerance)


def alone(field):
    return lambda *inputs: [field(*inputs)]


@pytest.mark.parametrize("wrap", [alone, with_slopes])
@pytest.mark.parametrize(
    ("ndim", "sizes", "batch", "dtype"),
    [
        (3, (700, 95), (), torch.float32),
        (3, (32, 300), (), torch.float64),
        (3, (33, 300), (), torch.float64),
        (2, (5000, 700), (), torch.float64),
        pytest.param(3, (16383, 1024), (), torch.float32, marks=pytest.mark.exhaustive),
        (3, SORTED, (), torch.float64),
        (2, (16411, 1031), (2,), torch.float32),
    ],
)
def test_culling_changes_nothing_above_rounding(backend, threads, wrap, ndim, sizes, batch, dtype):
    tolerance = 1e-11 if dtype == torch.float64 else 2e-5
    assert_sample_matches_reference(scene(ndim, *sizes, batch, dtype), backend.device, wrap, tolerance)


@pytest.mark.parametrize(
    "sizes", [pytest.param((600_000, 1024), marks=pytest.mark.exhaustive), (1024, 40_000)]
)
def test_trees_with_several_roots(device_backend, sizes):
    points, means, scales, rotations, weights = scene(3, *sizes, dtype=torch.float32)
    inputs = [torch.rand_like(points), torch.rand_like(means), scales / 4, rotations, weights]
    inputs[0][:1024] = inputs[1][:1024] + 0.003 * torch.randn(1024, 3)
    chosen = torch.randperm(1024)[:40]
    found = with_gradients(
        lambda *x: field_of(geomops)(*x)[chosen], [x.to(device_backend.device) for x in inputs]
    )
    assert_close(
        found, with_gradients(lambda p, *x: field_of(reference)(p[chosen], *x), [x.double() for x in inputs])
    )


@pytest.mark.parametrize(
    ("dtype", "distance", "tolerance"),
    [(torch.float32, 10, 1e-4), (torch.float64, 10, 1e-12), (torch.float64, 30, 1e-12)],
)
def test_far_points_keep_their_own_digits(backend, dtype, distance, tolerance):
    """So the logarithm of a mixture is finite, and pulls a far point back."""
    scale, flat = 0.01, torch.tensor([1, 1, 0], dtype=dtype)
    means = torch.rand(2000, 3, dtype=dtype) * flat
    points = means[torch.randint(2000, (9000,))]
    points[:, 2] = scale * distance * torch.rand(9000).mul(2).clamp_max(1)

    def log_density(points, means):
        return gaussian_field(points, means, scales=torch.full_like(means, scale))[:200].log()

    def expected(points, means):
        return (-(points[:200, None] - means).square().sum(-1) / (2 * scale**2)).logsumexp(1)

    found = with_gradients(log_density, [points.to(backend.device), means.to(backend.device)])
    exact = with_gradients(expected, [points.double(), means.double()])
    assert (found[0][0].cpu() - exact[0][0]).abs().max() < tolerance
    assert_close(found[1], exact[1], tolerance)


@pytest.mark.parametrize("sizes", [(300, 20), SORTED])
def test_a_point_that_is_not_finite_spoils_only_itself(device_backend, sizes):
    inputs = [x.to(device_backend.device) for x in scene(3, *sizes, dtype=torch.float32)]
    _, clean = with_gradients(lambda *x: field_of(geomops)(*x)[2:], inputs)
    inputs[0][0, 1], inputs[0][1, 2] = math.nan, math.inf
    assert field_of(geomops)(*inputs).isnan().nonzero().flatten().tolist() == [0, 1]
    _, found = with_gradients(lambda *x: field_of(geomops)(*x)[2:], inputs)
    assert found[0][:2].isnan().all()
    assert_close([found[0][2:], *found[1:]], [clean[0][2:], *clean[1:]])


@pytest.mark.parametrize("spoiled", [1, 4])
def test_a_mean_or_weight_that_is_nan_reaches_every_point(device_backend, spoiled):
    inputs = [x.to(device_backend.device) for x in scene(3, *SORTED, dtype=torch.float32)]
    inputs[spoiled][500] = math.nan
    assert field_of(geomops)(*inputs).isnan().all()


def test_a_degenerate_gaussian_raises_on_cpu_and_gives_nan_on_a_gpu(device_backend):
    points, scales = device_backend.tensor(torch.rand(5, 3)), device_backend.tensor([[1, 1, 1], [1, 0, 1]])
    if device_backend.is_gpu:
        assert gaussian_field(points, points[:2], scales=scales).isnan().all()
    else:
        with pytest.raises(ValueError, match="Gaussian 1 is degenerate"):
            gaussian_field(points, points[:2], scales=scales)


def test_corrupt_intermediates_are_never_followed_out_of_bounds(device_backend):
    inputs = [x.to(device_backend.device) for x in scene(3, *SORTED, dtype=torch.float32)]
    values, *intermediates = torch.ops.geomops.gaussian_field(*inputs, True)
    clean = torch.ops.geomops.gaussian_field_backward(*inputs, True, None, *intermediates, values, [True] * 5)
    for extreme in -(2**31), 2**31 - 1:
        spoiled = [
            x.masked_fill(torch.rand_like(x, dtype=torch.float32) < 0.01, extreme) for x in intermediates
        ]
        found = torch.ops.geomops.gaussian_field_backward(*inputs, True, None, *spoiled, values, [True] * 5)
        # A corrupt order leaves some gradients unwritten, but those of the other points are still right.
        errors = (found[0] - clean[0]).norm(dim=-1)
        assert (errors <= 1e-3 * clean[0].norm(dim=-1)).float().mean() > 0.5


@pytest.mark.parametrize("name", ["scales", "rotations", "weights"])
def test_a_parameter_on_another_device_is_named(name):
    points, means, scales, rotations, weights = scene(3, 80, 10)
    options = {"scales": scales, "rotations": rotations, "weights": weights}
    with pytest.raises(ValueError, match=f"{name} is on meta, but means is on cpu"):
        gaussian_field(points, means, **options | {name: options[name].to("meta")})


POINTS = torch.ones(5, 3)
IDENTITIES, QUATERNIONS = torch.eye(3).expand(5, 3, 3), torch.ones(5, 4)


@pytest.mark.parametrize("api", [geomops, reference])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"covariances": IDENTITIES, "scales": POINTS},
        {"covariances": IDENTITIES, "rotations": QUATERNIONS},
    ],
)
def test_the_shape_is_given_in_exactly_one_way(api, options):
    with pytest.raises(TypeError, match="either covariances, or scales"):
        api.gaussian_field(POINTS, POINTS, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariances": torch.ones(5, 3, 3)}, "positive definite"),
        ({"covariances": -IDENTITIES}, "positive definite"),
        ({"scales": POINTS * torch.arange(5.0).sub(2).view(5, 1)}, "Gaussian 2"),
        ({"scales": POINTS, "rotations": POINTS}, r"rotations.*5, 4"),
        ({"scales": POINTS, "weights": torch.ones(4)}, "weights"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        gaussian_field(POINTS, POINTS, **options)
