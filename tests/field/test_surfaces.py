import math

import pytest
import torch

import geomops
from geomops import Grid, MeshSDF, extract_surface, reference
from geomops.plot import new_figure
from geomops.shapes import blob
from tests.conftest import MESHES
from tests.field.surface_checks import assert_closed_manifold, assert_same_mesh, counted, distance, volume
from tests.support import assert_close, assert_matches_reference


def searches(lipschitz):
    """The three ways to find the surface of a field with this bound."""
    options = {"dense": {}, "lipschitz": {"lipschitz": lipschitz}, "coarse": {"coarse": 7}}
    return pytest.mark.parametrize("search", options.values(), ids=options)


class Ball(torch.nn.Module):
    def __init__(self, trained):
        super().__init__()
        self.center = (torch.nn.Parameter if trained else torch.nn.Buffer)(torch.full((3,), 0.1))

    def forward(self, points):
        return (points - self.center).norm(dim=-1) - 0.7


@pytest.mark.parametrize("trained", [False, True])
def test_points_are_made_where_the_field_is(gpu, trained):
    field, grid = Ball(trained).cuda(), Grid.around(torch.randn(9, 3), 5)
    for given in field, field.forward:
        assert_close(geomops.sample_grid(given, grid), Ball(trained)(grid.points()))


@searches(1)
def test_a_field_and_its_grid_may_be_on_different_devices(gpu, search):
    vertices, faces = blob(2)
    grid, ball, on_gpu = Grid.around(vertices, 30), Ball(True), Ball(True).cuda()
    sdf = MeshSDF(vertices.cuda(), faces.cuda())
    assert_close(geomops.sample_grid(sdf, grid), geomops.sample_grid(MeshSDF(vertices, faces), grid))
    assert_closed_manifold(*extract_surface(sdf, grid, **search))
    expected = extract_surface(ball, grid)
    for field, place, device in (
        (on_gpu, grid, "cuda"),
        (lambda p: on_gpu(p.cuda()), grid, "cuda"),
        (lambda p: ball(p.cpu()), grid.to("cuda"), "cpu"),
    ):
        found = extract_surface(field, place, **search)
        assert [x.device.type for x in found] == [device, device]
        assert found[0].requires_grad
        assert_close(found, expected)


@searches(1)
def test_gradients_reach_the_field(search):
    radius = torch.tensor(0.6)
    grid = Grid(-1, 1, (40, 40, 40))
    assert_matches_reference(
        lambda r: extract_surface(lambda p: p.norm(dim=-1) - r, grid, **search, dtype=r.dtype),
        lambda r: reference.marching_cubes(grid.points(dtype=r.dtype).norm(dim=-1) - r, grid),
        [radius.double()],
    )


def bump(height, radius=0.7):
    """Constant outside a ball, where its result has no gradient."""

    def field(points):
        out, near = points.new_ones(len(points)), points.norm(dim=1) < radius
        if near.any():
            out[near] = 1 - height * (radius - points[near].norm(dim=1))
        return out

    return field


@searches(4)
@pytest.mark.parametrize("height", [3.0, 0.5], ids=["ball", "empty"])
def test_a_field_that_is_constant_outside_a_ball_has_its_gradient(device_backend, search, height):
    height, grid = device_backend.tensor(height, grad=True), Grid(-1, 1, (33,) * 3).to(device_backend.device)
    found = extract_surface(bump(height), grid, **search, chunk_size=4000)[0]
    expected = reference.marching_cubes(bump(height)(grid.points().view(-1, 3)).view(grid.shape), grid)[0]
    found, expected = (torch.autograd.grad(x.square().sum(), height)[0].item() for x in (found, expected))
    assert found == pytest.approx(expected, rel=1e-4)
    assert (found > 0) == (height > 1)


@searches(2)
@pytest.mark.parametrize("scale", [1e-6, 1])
def test_a_field_that_does_not_repeat_gives_no_wrong_gradient(device_backend, search, scale):
    radius = device_backend.tensor(0.6 * scale, grad=True)
    grid = Grid(-scale, scale, (20,) * 3, device=device_backend.device)

    def noisy(points):
        return points.norm(dim=1) - radius * (1 + 0.02 * torch.rand_like(points[:, 0]))

    with pytest.raises(RuntimeError, match="evaluated again"):
        extract_surface(noisy, grid, **search)
    with torch.no_grad():
        assert_closed_manifold(*extract_surface(noisy, grid, **search))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_rounding_of_a_network_is_no_change(autocast):
    network = torch.nn.Sequential(torch.nn.Linear(3, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    with torch.autocast("cpu", enabled=autocast):
        vertices, _ = extract_surface(
            lambda p: p.norm(dim=1) - 0.6 + 0.2 * network(p)[:, 0], Grid(-1, 1, (30,) * 3), chunk_size=501
        )
    vertices.square().sum().backward()
    assert network[2].bias.grad < 0


@searches(1)
@pytest.mark.parametrize(("inside", "sign"), [("below", 1), ("above", -1)])
@pytest.mark.parametrize("shape", [(33, 33, 33), (2, 45, 70)], ids=str)
def test_caps_and_either_inside_match_marching_cubes(device_backend, search, inside, sign, shape):
    grid = Grid(-1, 1, shape, device=device_backend.device)
    options = {"level": 0.25, "inside": inside, "close": True}

    def field(radius):
        """A ball that holds one corner of the box, and meets four of its sides."""
        return lambda p: 0.25 + sign * distance(p, (0.8, -0.5, 0.1), radius)

    radius = device_backend.tensor(1.1, grad=True)
    found = extract_surface(field(radius), grid, **options, **search)
    expected = reference.marching_cubes(geomops.sample_grid(field(radius), grid), grid, **options)
    assert_closed_manifold(*found)
    assert_same_mesh(found, expected)
    assert_close(*(torch.autograd.grad(mesh[0].square().sum(), radius) for mesh in (found, expected)), 1e-4)
    assert_same_mesh(extract_surface(field(1.1), grid, **options, **search), expected)
    assert volume(*extract_surface(field(9), grid, **options, **search)) == pytest.approx(8)


@searches(1)
def test_transforms_give_the_derivative_of_a_balls_volume(search):
    def enclosed(radius):
        vertices, faces = extract_surface(lambda p: p.norm(dim=1) - radius, Grid(-1, 1, (30,) * 3), **search)
        a, b, c = vertices[faces].unbind(1)
        return (torch.linalg.cross(a, b) * c).sum() / 6

    radius = torch.tensor(0.7)
    for slope in torch.func.grad(enclosed)(radius), torch.func.jvp(enclosed, (radius,), (radius / 0.7,))[1]:
        assert slope.item() == pytest.approx(4 * math.pi * 0.7**2, rel=1e-2)


@pytest.mark.parametrize("name", ["a blob", *(["spot.obj"] if (MESHES / "spot.obj").exists() else [])])
@pytest.mark.parametrize(
    ("side", "search", "saving"),
    [(257, {"lipschitz": 1}, 40), (385, {"coarse": 49}, 50)],
    ids=["lipschitz", "coarse"],
)
def test_a_search_saves_evaluations(name, side, search, saving):
    vertices, faces = blob(3) if name == "a blob" else geomops.load_mesh(MESHES / name)
    field = counted(MeshSDF(vertices, faces))
    found = extract_surface(field, Grid.around(vertices, side, padding=0.05 / 0.9), **search)
    assert field.count < side**3 / saving
    assert len(found[0]) - len(found[1]) / 2 == 2
    assert volume(*found) == pytest.approx(volume(vertices, faces), rel=1e-3)


def test_a_plot_is_red_inside_and_blue_outside():
    pytest.importorskip("matplotlib")
    grid = Grid(-1, (1, 2, 1), (9, 13, 11))
    axes = geomops.plot_field(grid.points().norm(dim=-1) - 0.5, grid, axis=0, ax=new_figure().subplots())
    image, contour = axes.collections
    (red, _, blue, _), (far_red, _, far_blue, _) = image.to_rgba(torch.tensor([-0.3, 1]).numpy())
    assert red > blue and far_blue > far_red
    assert (axes.get_xlabel(), axes.get_ylabel(), list(contour.levels)) == ("y", "z", [0])


CUBE = Grid(-1.5, 1.5, (65, 65, 65))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: extract_surface(lambda p: p.T, CUBE), "one floating value per point"),
        (lambda: extract_surface(lambda p: p[:, 0], CUBE, lipschitz=0), "lipschitz"),
        (lambda: extract_surface(lambda p: p[:, 0], CUBE, coarse=1), "coarse"),
        (lambda: extract_surface(lambda p: p[:, 0], CUBE, coarse=9, lipschitz=1), "not both"),
        (lambda: extract_surface(lambda p: p[:, 0], CUBE, inside="over"), "inside"),
        (
            lambda: extract_surface(lambda p: 1.2 * p.norm(dim=1) - 1, CUBE, lipschitz=1),
            "faster than lipschitz=1",
        ),
        (
            lambda: extract_surface(MeshSDF(blob(2)[0], blob(2)[1][:-60]), CUBE, lipschitz=1),
            "faster than lipschitz=1",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
