import math

import pytest
import torch
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

import geomops
from geomops import Grid, MeshSDF, extract_surface, marching_cubes, reference
from geomops.plot import new_figure
from geomops.shapes import blob
from tests.support import assert_close, assert_matches_reference


def assert_closed_manifold(vertices, faces):
    """Every directed edge occurs once and its reverse once, and every vertex is used."""
    keys, reverse = faces * len(vertices) + faces.roll(-1, 1), faces.roll(-1, 1) * len(vertices) + faces
    assert torch.equal(keys.flatten().sort().values, reverse.unique())
    assert len(faces.sort(1).values.unique(dim=0)) == len(faces)
    assert len(faces.unique()) == len(vertices)


def volume(vertices, faces):
    return torch.linalg.det(vertices[faces].double()).sum().item() / 6


def test_a_block_gives_a_closed_outward_surface(backend):
    occupancy = pad(torch.ones(2, 2, 2), (1,) * 6).bool().to(backend.device)
    for values in 1.0 - 2 * occupancy, occupancy:
        vertices, faces = marching_cubes(values)
        assert_closed_manifold(vertices, faces)
        assert volume(vertices, faces) == pytest.approx(17 / 3)
    assert backend.ran >= {"count_surface", "emit_surface", "place_vertices"}


def test_no_sign_change_gives_an_empty_mesh(backend):
    for values in torch.ones(3, 4, 5), -torch.ones(3, 4, 5), torch.zeros(2, 2, 2):
        assert [x.shape for x in marching_cubes(backend.tensor(values))] == [(0, 3), (0, 3)]


@pytest.mark.parametrize("shape", [(14, 15, 16), (3, 4, 62), (2, 3, 63), (4, 2, 130)], ids=str)
@pytest.mark.parametrize("ties", [False, True])
def test_random_values_give_no_holes_and_equal_the_reference(backend, shape, ties, threads):
    values = pad(torch.randint(-1, 2, shape).float() if ties else torch.randn(shape), (1,) * 6, value=1)
    vertices, faces = marching_cubes(backend.tensor(values))
    assert_closed_manifold(vertices, faces)
    assert volume(vertices, faces) > 0
    assert_close((vertices, faces), reference.marching_cubes(values), 1e-7)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_gradients_world_coordinates_and_strides(backend, dtype):
    grid, values = (
        Grid((-1, 0, 5), (1, 3, 6), (5, 6, 70)),
        backend.tensor(torch.randn(70, 6, 5), dtype).permute(2, 1, 0),
    )
    assert_matches_reference(
        *(lambda v, api=api: api.marching_cubes(v, grid, level=0.25) for api in (geomops, reference)),
        [values],
    )


def test_derivatives_of_every_kind_and_the_op_check():
    values = torch.randn(3, 3, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda v: marching_cubes(v)[0], values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda v: marching_cubes(v)[0], values)
    assert_close(
        *(
            transform(lambda v: marching_cubes(v)[0])(values)
            for transform in (torch.func.jacfwd, torch.func.jacrev)
        )
    )
    torch.library.opcheck(torch.ops.geomops.marching_cubes.default, (values, 0.0))


def test_nan_never_becomes_a_face_and_infinity_is_only_large(backend):
    values = torch.randn(9, 9, 70)
    for special in math.nan, math.inf, -math.inf:
        values[torch.rand(values.shape) < 0.08] = special
    vertices, faces = marching_cubes(backend.tensor(values))
    assert vertices.isfinite().all()
    assert len(faces.unique()) == len(vertices)
    assert_close((vertices, faces), reference.marching_cubes(values), 1e-7)


def counted(field):
    def wrapper(points):
        wrapper.count += len(points)
        return field(points)

    wrapper.count = 0
    return wrapper


@pytest.mark.parametrize("shape", [(65, 65, 65), (70, 37, 50), (2, 2, 2), (3, 90, 2)], ids=str)
@pytest.mark.parametrize(("level", "lipschitz"), [(0, 1), (0.1, 2.5), (-5, 1)])
def test_a_true_bound_gives_the_dense_mesh(device_backend, shape, level, lipschitz):
    vertices, faces = blob(2)
    sdf = (
        MeshSDF(vertices, faces)
        if device_backend.device == "cpu" and not device_backend.is_gpu
        else lambda p: (p - 0.2).norm(dim=-1) - 0.7
    )
    grid = Grid((-1.3, -0.6, -0.9), (1.4, 1.2, 0.1), shape, device=device_backend.device)
    dense, sparse = (
        extract_surface(sdf, grid, level=level),
        extract_surface(sdf, grid, level=level, lipschitz=lipschitz),
    )
    assert_close(dense, marching_cubes(geomops.sample_grid(sdf, grid), grid, level=level), 0)
    assert_close(sparse, dense, 1e-7)


class Waits(TorchDispatchMode):
    """Counts the torch ops that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        masks = op._opname.startswith("index") and isinstance(args[1], list) and args[1][0] is not None
        if masks:
            self.count += args[1][0].dtype == torch.bool
        elif {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
            self.count += 1
        return op(*args, **(kwargs or {}))


def test_the_narrow_band_waits_three_times_per_halving():
    with Waits() as waits:
        extract_surface(lambda p: p.norm(dim=-1) - 0.7, Grid(-1, 1, (128,) * 3), lipschitz=1)
    assert 9 <= waits.count <= 3 * 9 + 12  # From cells of 8 nodes on each axis.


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


@pytest.mark.parametrize("lipschitz", [None, 1])
def test_a_field_and_its_grid_may_be_on_different_devices(gpu, lipschitz):
    vertices, faces = blob(2)
    grid, ball, on_gpu = Grid.around(vertices, 30), Ball(True), Ball(True).cuda()
    sdf = MeshSDF(vertices.cuda(), faces.cuda())
    assert_close(geomops.sample_grid(sdf, grid), geomops.sample_grid(MeshSDF(vertices, faces), grid))
    assert_closed_manifold(*extract_surface(sdf, grid, lipschitz=lipschitz))
    expected = extract_surface(ball, grid)
    for field, place, device in (
        (on_gpu, grid, "cuda"),
        (lambda p: on_gpu(p.cuda()), grid, "cuda"),
        (lambda p: ball(p.cpu()), grid.to("cuda"), "cpu"),
    ):
        found = extract_surface(field, place, lipschitz=lipschitz)
        assert [x.device.type for x in found] == [device, device]
        assert found[0].requires_grad
        assert_close(found, expected)


def test_nodes_exactly_on_the_level_with_the_bound_just_met():
    def box(points):
        return points.abs().amax(-1) - 0.5

    grid = Grid(-1, 1, (129, 129, 129))
    assert_close(extract_surface(box, grid, lipschitz=1), extract_surface(box, grid), 0)


def test_spot_needs_forty_times_fewer_evaluations(real_mesh):
    vertices, faces = real_mesh("spot.obj")
    field = counted(MeshSDF(vertices, faces))
    mesh = extract_surface(field, Grid.around(vertices, 257, padding=0.05 / 0.9), lipschitz=1)
    assert field.count < 257**3 / 40
    assert_closed_manifold(*mesh)
    assert volume(*mesh) == pytest.approx(volume(vertices, faces), rel=1e-3)


@pytest.mark.parametrize("lipschitz", [None, 1])
def test_gradients_reach_the_field(lipschitz):
    radius = torch.tensor(0.6)
    grid = Grid(-1, 1, (40, 40, 40))
    assert_matches_reference(
        lambda r: extract_surface(lambda p: p.norm(dim=-1) - r, grid, lipschitz=lipschitz, dtype=r.dtype),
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


@pytest.mark.parametrize("lipschitz", [None, 4])
@pytest.mark.parametrize("height", [3.0, 0.5], ids=["ball", "empty"])
def test_a_field_that_is_constant_outside_a_ball_has_its_gradient(device_backend, lipschitz, height):
    height, grid = device_backend.tensor(height, grad=True), Grid(-1, 1, (33,) * 3).to(device_backend.device)
    found = extract_surface(bump(height), grid, lipschitz=lipschitz, chunk_size=4000)[0]
    expected = reference.marching_cubes(bump(height)(grid.points().view(-1, 3)).view(grid.shape), grid)[0]
    found, expected = (torch.autograd.grad(x.square().sum(), height)[0].item() for x in (found, expected))
    assert found == pytest.approx(expected, rel=1e-4)
    assert (found > 0) == (height > 1)


@pytest.mark.parametrize("lipschitz", [None, 2])
@pytest.mark.parametrize("scale", [1e-6, 1])
def test_a_field_that_does_not_repeat_gives_no_wrong_gradient(device_backend, lipschitz, scale):
    radius = device_backend.tensor(0.6 * scale, grad=True)
    grid = Grid(-scale, scale, (20,) * 3, device=device_backend.device)

    def noisy(points):
        return points.norm(dim=1) - radius * (1 + 0.02 * torch.rand_like(points[:, 0]))

    with pytest.raises(RuntimeError, match="evaluated again"):
        extract_surface(noisy, grid, lipschitz=lipschitz)
    with torch.no_grad():
        assert_closed_manifold(*extract_surface(noisy, grid, lipschitz=lipschitz))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_rounding_of_a_network_is_no_change(autocast):
    network = torch.nn.Sequential(torch.nn.Linear(3, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    with torch.autocast("cpu", enabled=autocast):
        vertices, _ = extract_surface(
            lambda p: p.norm(dim=1) - 0.6 + 0.2 * network(p)[:, 0], Grid(-1, 1, (30,) * 3), chunk_size=501
        )
    vertices.square().sum().backward()
    assert network[2].bias.grad < 0


def distance(points, center, radius):
    return (points - points.new_tensor(center)).norm(dim=1) - radius


BETWEEN_NODES = (0.07, 0.07, 0.07)  # As far as can be from the coarse lattice of 128³ nodes.
FALSE_BOUNDS = {
    "twice a sphere": (lambda p: 2 * distance(p, 0, 0.5), 1),
    "a steep speck": (lambda p: 50 * distance(p, BETWEEN_NODES, 0.02), 1),
    "a clamped logit": (lambda p: (100 * distance(p, 0, 0.5)).clamp(-10, 10), 5),
    "a clamped speck": (lambda p: (1000 * distance(p, BETWEEN_NODES, 0.02)).clamp(-10, 10), 5),
    "a clamped cavity": (lambda p: (-1000 * distance(p, BETWEEN_NODES, 0.02)).clamp(-10, 10), 5),
    "steep only on diagonals": (lambda p: (p - 0.07).abs().sum(1) - 0.05, 1),
    "a steep part": (lambda p: torch.minimum(distance(p, -0.5, 0.3), 6 * distance(p, 0.57, 0.03)), 1),
}


@pytest.mark.parametrize("name", FALSE_BOUNDS)
def test_a_false_bound_raises(device_backend, name):
    (field, lipschitz), grid = FALSE_BOUNDS[name], Grid(-1, 1, (128,) * 3, device=device_backend.device)
    with pytest.raises(ValueError, match=f"faster than lipschitz={lipschitz}"):
        extract_surface(field, grid, lipschitz=lipschitz)


@pytest.mark.parametrize("seed", range(12))
def test_a_bound_that_is_nearly_true_raises_or_gives_the_dense_mesh(seed):
    torch.manual_seed(seed)
    centers, radii = 1.6 * torch.rand(6, 3) - 0.8, 0.03 + 0.3 * torch.rand(6) ** 2
    grid, slope = Grid(-1, 1, torch.randint(40, 70, (3,)).tolist()), 0.8 + 0.1 * seed

    def field(points):
        return (slope * ((points[:, None] - centers).norm(dim=-1) - radii).amin(1)).clamp(-0.1, 0.1)

    try:
        found = extract_surface(field, grid, lipschitz=1)
    except ValueError:
        assert slope > 1
    else:
        assert_close(found, extract_surface(field, grid), 1e-7)


def test_a_surface_that_runs_into_a_discarded_cell_raises(device_backend):
    def pin(points):
        """A ball on a thin rod. No two samples break the bound, but the mesh would lack the rod."""
        rod = (points[:, 1:] - 3 / 64).abs().sum(1) - 0.005
        return torch.minimum(distance(points, 0, 0.5), rod).clamp_max(0.05)

    with pytest.raises(ValueError, match="faster than"):
        extract_surface(pin, Grid(-1, 1, (129,) * 3, device=device_backend.device), lipschitz=1)


def test_a_true_bound_saves_evaluations_with_and_without_a_surface():
    for level, saving in (0, 30), (-1, 300):
        field = counted(lambda p: distance(p, 0, 0.5))
        faces = extract_surface(field, Grid(-1, 1, (128,) * 3), level=level, lipschitz=1)[1]
        assert (len(faces) > 0) == (level == 0)
        assert field.count < 128**3 / saving


def test_a_bound_gives_the_dense_mesh_beside_undefined_values(device_backend):
    def field(points):
        return torch.where(points.sum(1) > 0.21, math.nan, distance(points, 0, 0.5))

    grid = Grid(-1, 1, (70,) * 3, device=device_backend.device)
    assert_close(extract_surface(field, grid, lipschitz=1), extract_surface(field, grid), 1e-7)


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
        (lambda: marching_cubes(torch.ones(3, 3)), r"\(X, Y, Z\)"),
        (lambda: marching_cubes(torch.ones(3, 3, 1)), "2 nodes per axis"),
        (lambda: marching_cubes(torch.ones(3, 3, 3), CUBE), r"\(65, 65, 65\)"),
        (lambda: marching_cubes(torch.ones(3, 3, 3).long()), "values must be float"),
        (lambda: extract_surface(lambda p: p.T, CUBE), "one floating value per point"),
        (lambda: extract_surface(lambda p: p[:, 0], CUBE, lipschitz=0), "lipschitz"),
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
