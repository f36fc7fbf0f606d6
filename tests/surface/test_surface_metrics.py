"""surface_metrics and interpolate_on_surface, against values worked out from the shapes."""

import math

import pytest
import torch

import geomops
from tests.meshes import cube
from tests.support import assert_close, forbid_synchronisation

DOUBLE = torch.float64


def box(low, high, device="cpu"):
    vertices, faces = cube(DOUBLE)
    unit = (vertices - vertices.amin(0)) / (vertices.amax(0) - vertices.amin(0))
    low, high = torch.tensor(low, dtype=DOUBLE), torch.tensor(high, dtype=DOUBLE)
    return (low + unit * (high - low)).to(device), faces.to(device)


def square(width=1.0, height=0.0, slope=0.0):
    corners = [[x, y, height + slope * x] for x in (0, width) for y in (0, 1)]
    return torch.tensor(corners, dtype=DOUBLE), torch.tensor([[0, 2, 1], [1, 2, 3]])


def score(predicted, target, threshold=0.25, **options):
    return geomops.surface_metrics(predicted, target, threshold=threshold, **{"samples": 20_000, **options})


def test_a_square_against_one_twice_as_wide():
    found = score(square(), square(width=2.0))
    expected = {"chamfer": 0.125, "accuracy": 0, "completeness": 0.25, "precision": 1, "recall": 0.625}
    assert {name: getattr(found, name) for name in expected} == pytest.approx(expected, rel=0.02, abs=1e-12)
    assert found.f_score == pytest.approx(2 * 0.625 / 1.625, rel=0.02)
    assert found.hausdorff == pytest.approx(1, rel=1e-12)
    assert found.normal_consistency == 1 and found.iou is None


def test_distances_to_a_mesh_are_exact_and_normals_have_no_side():
    vertices, faces = square(height=0.001)
    found = score((vertices, faces.flip(1)), square(), threshold=0.0005, samples=50)
    assert found[:4] == pytest.approx([0.001] * 4, rel=1e-9)
    assert found[4:] == (0, 0, 0, 1, None)
    assert score(square(slope=1.0), square()).normal_consistency == pytest.approx(math.sqrt(0.5))


@pytest.mark.parametrize(
    ("low", "high", "iou"),
    [
        ([0, 0, 0], [1, 1, 1], 1),
        ([0.5, 0, 0], [1.5, 1, 1], 1 / 3),
        ([0.25] * 3, [0.75] * 3, 1 / 8),
        ([1000] * 3, [1001] * 3, 0),
    ],
)
def test_the_iou_of_boxes(device_backend, low, high, iou):
    device = device_backend.device
    found = score(box(low, high, device), box([0] * 3, [1] * 3, device), samples=2048)
    assert found.iou == pytest.approx(iou, rel=0.01)


def test_a_hole_keeps_the_iou_and_a_sheet_has_none():
    vertices, faces = geomops.icosphere(2)
    assert score((vertices, faces[1:]), (2 * vertices, faces), samples=4096).iou == pytest.approx(
        1 / 8, rel=0.05
    )
    assert score(square(slope=1.0), (vertices, faces), samples=500).iou is None


def test_clouds_give_what_they_can(device_backend):
    predicted = device_backend.tensor([[0, 0, 0], [1, 0, 0], [5, 0, 0]])
    target = device_backend.tensor([[0, 0, 1], [1, 0, 0]], DOUBLE)
    expected = (13 / 12, 5 / 3, 1 / 2, 4, 2 / 3, 1, 4 / 5, None, None)
    for same in predicted, geomops.PointTree(predicted), (predicted, None):
        assert score(same, target, threshold=1) == pytest.approx(expected)
    normals = (
        device_backend.tensor([[0, 0, -2], [0, 3, 4], [0, 0, 0]]),
        device_backend.tensor([[0, 0, 1]] * 2),
    )
    assert score((predicted, normals[0]), (target, normals[1])).normal_consistency == pytest.approx(0.9)
    assert score((predicted, normals[0]), target).normal_consistency is None


def test_a_cloud_against_a_mesh():
    points, (vertices, faces) = torch.tensor([[0.5, 0.5, 0.0]]), square()
    found = score((points.numpy(), [[0.0, 1.0, 1.0]]), (vertices, geomops.Topology(faces)))
    assert found.accuracy == 0 and found.hausdorff == pytest.approx(math.sqrt(0.5)) and found.iou is None
    assert found.completeness == pytest.approx((math.sqrt(2) + math.asinh(1)) / 6, rel=0.01)
    assert found.recall == pytest.approx(math.pi / 16, rel=0.04)
    assert found.normal_consistency == pytest.approx(math.sqrt(0.5))


def test_scores_repeat_and_follow_a_change_of_units():
    (vertices, faces), target = geomops.icosphere(1), box([-0.7] * 3, [0.7] * 3)
    state, vertices = torch.get_rng_state(), vertices.double().requires_grad_()
    first = score((vertices, faces), target, samples=3000)
    assert torch.equal(state, torch.get_rng_state())
    assert (
        first
        == score((vertices, faces), target, samples=3000)
        != score((vertices, faces), target, samples=3000, seed=1)
    )
    for scale, shift in (1e-6, 0), (10, 5e6):
        moved = score(
            (vertices * scale + shift, faces),
            (target[0] * scale + shift, target[1]),
            0.25 * scale,
            samples=3000,
        )
        assert [x / scale for x in moved[:4]] == pytest.approx(first[:4], rel=1e-6)
        assert moved[4:] == pytest.approx(first[4:], rel=0.02)


@pytest.mark.parametrize(
    ("predicted", "options", "message"),
    [
        (torch.zeros(0, 3), {}, "predicted is empty"),
        (torch.zeros(2, 5, 3), {}, "predicted must have shape"),
        (torch.zeros(5, 2), {}, "predicted has 2 coordinates"),
        (torch.full((5, 3), math.nan), {}, "points of predicted must be finite"),
        ((torch.zeros(5, 3), torch.zeros(4, 3)), {}, "normals of predicted must have shape"),
        ((torch.zeros(3, 3), [[0, 1, 2]]), {}, "mesh predicted.*area"),
        ((torch.eye(3), [[0, 1, 3]]), {}, "mesh predicted.*index 3"),
        ((torch.eye(3), torch.zeros(0, 3, dtype=torch.int64)), {}, "mesh predicted"),
        (torch.eye(3), {"threshold": -1}, "threshold must be"),
        (torch.eye(3), {"samples": 0}, "samples must be"),
    ],
)
def test_bad_surfaces_are_named(predicted, options, message):
    with pytest.raises(ValueError, match=message):
        score(predicted, square(), **options)


def test_a_linear_function_is_interpolated_exactly(device_backend):
    vertices, faces = (x.to(device_backend.device) for x in geomops.icosphere(1))
    maps, points = (device_backend.tensor(torch.randn(shape)) for shape in ((4, 1, 3, 5), (2, 30, 3)))
    topology = geomops.Topology(faces)
    samples, closest = (
        geomops.sample_surface(vertices, topology, 30),
        geomops.closest_points(points, vertices, faces),
    )
    assert_close(geomops.interpolate_on_surface(vertices @ maps, faces, closest), closest.point @ maps)
    assert_close(geomops.interpolate_on_surface(vertices, topology, samples), samples.points)
    assert geomops.interpolate_on_surface(vertices.half(), faces.int(), samples).dtype == torch.float16
    assert geomops.interpolate_on_surface((vertices @ maps)[:0], faces, closest).shape == (0, 2, 30, 5)


FACES = torch.tensor([[0, 1, 2], [2, 1, 3]])


def interpolated(values, weights, face=(1, -1, 0)):
    face = face if isinstance(face, torch.Tensor) else torch.tensor(face, device=values.device)
    return geomops.interpolate_on_surface(
        values, FACES, geomops.SurfaceSamples(points=None, face=face, barycentric=weights)
    )


def test_a_miss_gives_zero_whatever_its_weights():
    values = torch.tensor([[math.nan], [2], [4], [8]], requires_grad=True)
    found = interpolated(values, torch.tensor([[0.5, 0.25, 0.25], [math.nan] * 3]), (1, -1))
    assert found.tolist() == [[4.5], [0]]
    assert torch.autograd.grad(found.sum(), values)[0].flatten().tolist() == [0, 0.25, 0.5, 0.25]


def test_a_bad_face_raises_on_cpu_and_gives_nan_on_a_gpu(device_backend):
    weights = device_backend.tensor(torch.ones(2, 3))
    for count, bad in (4, 2), (4, -2), (3, 1):
        values, face = device_backend.tensor(torch.ones(count, 1)), torch.tensor([0, bad]).to(weights.device)
        if device_backend.is_gpu:
            with forbid_synchronisation():
                found = interpolated(values, weights, face)
            assert found[0] == 3 and found[1].isnan()
        else:
            with pytest.raises(ValueError, match=f"location.face holds {bad}"):
                interpolated(values, weights, face)
    with pytest.raises(TypeError, match="location must have"):
        geomops.interpolate_on_surface(values, FACES, weights)
