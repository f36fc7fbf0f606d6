import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn.functional import pad

import geomops
from geomops import Grid, marching_cubes, reference
from tests.field.surface_checks import assert_closed_manifold, assert_same_mesh, volume
from tests.support import assert_close, assert_matches_reference

APIS = geomops, reference
EACH_API = pytest.mark.parametrize("api", APIS, ids=["op", "reference"])


def test_a_block_gives_a_closed_outward_surface(backend):
    occupancy = pad(torch.ones(2, 2, 2), (1,) * 6).bool().to(backend.device)
    for values in 1.0 - 2 * occupancy, occupancy:
        vertices, faces = marching_cubes(values)
        assert_closed_manifold(vertices, faces)
        assert volume(vertices, faces) == pytest.approx(17 / 3)
    assert backend.ran >= {"count_surface", "emit_mesh"}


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
    assert_same_mesh((vertices, faces), reference.marching_cubes(values))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("options", [{}, {"inside": "above", "close": True}], ids=["plain", "capped"])
def test_gradients_world_coordinates_and_strides(device_backend, dtype, options):
    grid, values = (
        Grid((-1, 0, 5), (1, 3, 6), (5, 6, 70)),
        device_backend.tensor(torch.randn(70, 6, 5), dtype).permute(2, 1, 0),
    )
    assert_matches_reference(
        *(lambda v, api=api: api.marching_cubes(v, grid, level=0.25, **options) for api in APIS),
        [values],
    )


def test_derivatives_of_every_kind_and_the_op_check():
    values = torch.randn(2, 3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda v: marching_cubes(v, close=True)[0], values, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda v: marching_cubes(v, close=True)[0], values)
    assert_close(
        *(
            transform(lambda v: marching_cubes(v, close=True)[0])(values)
            for transform in (torch.func.jacfwd, torch.func.jacrev)
        )
    )
    torch.library.opcheck(torch.ops.geomops.marching_cubes.default, (values, 0.0))
    options = 0.0, True, True, [0.0] * 3, [1.0] * 3
    torch.library.opcheck(torch.ops.geomops.constant_surface.default, (values.detach(), *options))
    with pytest.raises(NotImplementedError, match="no derivative"):
        torch.ops.geomops.constant_surface(values, *options)


@pytest.mark.parametrize("close", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_nan_never_becomes_a_face_and_infinity_is_only_large(backend, close, grad):
    values = torch.randn(9, 9, 70)
    for special in math.nan, math.inf, -math.inf:
        values[torch.rand(values.shape) < 0.08] = special
    vertices, faces = marching_cubes(backend.tensor(values, grad=grad), close=close)
    assert vertices.isfinite().all()
    assert len(faces.unique()) == len(vertices)
    assert_same_mesh((vertices, faces), reference.marching_cubes(values, close=close))


@EACH_API
@pytest.mark.parametrize("inside", ["below", "above"])
def test_vertices_are_where_a_loop_over_the_edges_puts_them(api, inside):
    values, level = np.random.default_rng(0).integers(-3, 4, (4, 5, 3)), 1
    lower, spacing = np.array([-1, 0, 5]), np.array([0.5, 2, 3])
    is_inside, expected = values > level if inside == "above" else values < level, []
    for node, step in itertools.product(np.ndindex(values.shape), np.eye(3, dtype=int)):
        other = tuple(node + step)
        if np.less(other, values.shape).all() and is_inside[node] != is_inside[other]:
            expected.append(node + step * (level - values[node]) / (values[other] - values[node]))
    expected += [n for n in np.argwhere(is_inside) if (n % (np.array(values.shape) - 1) == 0).any()]
    grid = Grid(lower, lower + spacing * (3, 4, 2), values.shape)
    for given in values, torch.tensor(values, dtype=torch.float32, requires_grad=True):
        vertices, _ = api.marching_cubes(given, grid, level=level, inside=inside, close=True)
        assert_close(vertices, lower + spacing * np.array(expected), 1e-7)


@EACH_API
@pytest.mark.parametrize(
    ("inside", "level", "expected"),
    [("below", 0.7, 0.7**3 / 6), ("above", 0.7, 1 - 0.7**3 / 6), ("below", 1.5, 0.5), ("below", 9, 1)],
)
def test_caps_enclose_the_volume_that_a_plane_cuts_from_the_box(api, inside, level, expected):
    for signs in itertools.product((-1, 1), repeat=3):  # The plane faces each corner in turn.
        grid = Grid(2, (3, 4, 5), (5, 4, 6))
        units = (grid.points(dtype=torch.float64) - 2) / torch.tensor([1, 2, 3])
        values = ((units - 0.5) * torch.tensor(signs)).sum(-1) + 1.5
        vertices, faces = api.marching_cubes(values, grid, level=level, inside=inside, close=True)
        assert_closed_manifold(vertices, faces)
        assert volume(vertices, faces) == pytest.approx(6 * expected)


# Rows end on both sides of a word's end, and the larger shapes span several of a CPU thread's strips.
@pytest.mark.parametrize(
    "shape", [(2, 2, 2), (2, 5, 64), (4, 3, 65), (3, 2, 66), (35, 9, 7), (3, 10, 2100)], ids=str
)
def test_caps_close_random_values_without_flat_or_repeated_parts(backend, threads, shape):
    values = torch.randn(shape, dtype=torch.float64)
    vertices, faces = (x.cpu() for x in marching_cubes(backend.tensor(values, values.dtype), close=True))
    assert_closed_manifold(vertices, faces)
    assert volume(vertices, faces) > 0
    a, b, c = vertices[faces].unbind(1)
    assert torch.linalg.cross(b - a, c - a).norm(dim=1).min() > 0
    assert ((vertices >= 0) & (vertices <= torch.tensor(shape) - 1)).all()
    assert_same_mesh((vertices, faces), reference.marching_cubes(values, close=True))
    open_vertices, open_faces = marching_cubes(backend.tensor(values, values.dtype))
    assert_same_mesh((vertices[: len(open_vertices)], faces[: len(open_faces)]), (open_vertices, open_faces))


def test_each_of_the_256_cells_is_closed_by_its_caps():
    for case in itertools.product((1.0, -1.0), repeat=8):
        if min(case) < 0:
            mesh = marching_cubes(torch.tensor(case).view(2, 2, 2), close=True)
            assert_closed_manifold(*mesh)
            assert 0 < volume(*mesh) < 1.001


@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_give_the_mesh_of_their_exact_values(backend, name):
    least, most = max(np.iinfo(name).min, -(2**50)), min(np.iinfo(name).max, 2**50)
    choices = np.array([least, least + 1, 3, most - 2, most - 1, most], dtype=name)
    values = np.random.default_rng(0).choice(choices, (3, 4, 70))
    given, exact = torch.from_numpy(values).to(backend.device), torch.from_numpy(values.astype(float))
    for level, inside in itertools.product(
        (least - 1.5, least, 2.5, 3, most - 1, most + 0.5), ("below", "above")
    ):
        options = {"level": level, "inside": inside, "close": True}
        vertices, faces = marching_cubes(given, **options)
        assert vertices.dtype == torch.float32
        assert_same_mesh((vertices, faces), marching_cubes(exact, **options))


@EACH_API
def test_numpy_arrays_in_any_layout(api):
    scan = np.random.default_rng(0).integers(-1000, 2000, (5, 6, 7)).astype(np.int16)
    frozen = scan.copy()
    frozen.flags.writeable = False
    expected = marching_cubes(torch.tensor(scan).float(), level=300.5, inside="above")
    for given in scan, frozen, np.asfortranarray(scan), scan[::-1].copy()[::-1], scan.astype(">i2"), scan / 1:
        assert_same_mesh(api.marching_cubes(given, level=300.5, inside="above"), expected)
    expected = marching_cubes((scan > 300).astype(np.uint8), level=0.5, inside="above")
    for options in {}, {"level": 0.5, "inside": "above"}:
        assert_same_mesh(api.marching_cubes(scan > 300, **options), expected)


@EACH_API
@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (torch.ones(3, 3), {}, r"\(X, Y, Z\)"),
        (torch.ones(3, 3, 1), {}, "2 nodes per axis"),
        (torch.ones(3, 3, 3), {"grid": Grid(0, 1, (3, 3, 4))}, r"\(3, 3, 4\)"),
        (torch.ones(3, 3, 3), {"inside": "over"}, "inside must be one of"),
        (torch.ones(3, 3, 3), {"close": "no"}, "close must be one of"),
        (torch.ones(3, 3, 3), {"level": math.nan}, "level must be finite"),
        (torch.ones(3, 3, 3).long(), {}, "need a level"),
        (torch.ones(3, 3, 3).long(), {"level": 2**60}, "under 2⁵²"),
        (np.ones((3, 3, 3), np.uint8), {"inside": "above"}, "need a level"),
        (np.full((3, 3, 3), 2**63, np.uint64), {"level": 1}, "under 2⁶³"),
        (torch.ones(3, 3, 3).cfloat(), {}, "floating, integer or boolean"),
    ],
)
def test_bad_input(api, values, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        api.marching_cubes(values, **options)
