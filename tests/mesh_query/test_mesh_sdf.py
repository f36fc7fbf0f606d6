import copy
import math
import pickle

import pytest
import torch

import geomops
from geomops import Grid, MeshSDF, reference
from geomops.shapes import blob
from tests.meshes import box_distance, cube, joined, sheet, unwelded
from tests.messy_meshes import open_scan, overlapping_blobs, turned
from tests.support import REAL_MESHES, assert_close, assert_matches_reference, with_gradients


def field(backend, vertices, faces, dtype=torch.float32, **options):
    return MeshSDF(backend.tensor(vertices, dtype), faces, **options)


def value_and_gradient(backend, mesh, point):
    (value,), _ = with_gradients(sdf := field(backend, *mesh), [backend.tensor([point])])
    leaf = backend.tensor([point], grad=True)
    return value.item(), torch.autograd.grad(sdf(leaf), leaf)[0][0].tolist()


def spoiled_cubes():
    vertices, faces = cube()
    one_flipped = torch.cat([faces[:1].flip(1), faces[1:]])
    degenerate = torch.cat([faces, torch.tensor([[0, 0, 1], [3, 3, 3]])])
    return {
        "clean": (vertices, faces),
        "reversed": (vertices, faces.flip(1)),
        "one reversed": (vertices, one_flipped),
        "unwelded": unwelded(vertices, one_flipped),
        "doubled": (vertices, faces.repeat(2, 1)),
        "degenerate": (vertices, degenerate),
    }


@pytest.mark.parametrize("name", spoiled_cubes())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_lattice_in_the_cubes_face_planes(backend, name, dtype):
    sdf, grid = field(backend, *spoiled_cubes()[name], dtype), Grid(-1, 2, (13, 13, 13))
    points = grid.points(dtype=dtype)
    assert sdf.is_closed
    for values in sdf(points.to(backend.device)), geomops.sample_grid(sdf, grid):
        assert_close(values, box_distance(points), 1e-7)
        assert torch.equal(values.sign().cpu(), box_distance(points).sign())


@pytest.mark.parametrize("name", spoiled_cubes())
@pytest.mark.parametrize(
    ("point", "value", "gradient"),
    [
        ((-1, -1, 0), 2**0.5, (-(0.5**0.5), -(0.5**0.5), 0)),
        ((0, 0.5, 0.5), 0, (-1, 0, 0)),
        ((0.95, 0.5, 0.5), -0.05, (1, 0, 0)),
        ((1.05, 0.5, 0.5), 0.05, (1, 0, 0)),
    ],
)
def test_known_points_of_the_cube(backend, name, point, value, gradient):
    found = value_and_gradient(backend, spoiled_cubes()[name], point)
    assert found[0] == pytest.approx(value, abs=1e-6)
    assert found[1] == pytest.approx(gradient, abs=1e-6)


def test_open_overlapping_and_hollow_shapes(backend):
    vertices, faces = cube()
    center = backend.tensor([[0.5, 0.5, 0.5]])
    lidless = field(backend, vertices, faces[:-2])
    assert not lidless.is_closed
    assert (lidless(center).item(), lidless.winding_number(center).item()) == pytest.approx((-0.5, 5 / 6))
    assert field(backend, *joined(cube(), (vertices + 0.25, faces)))(center).item() == pytest.approx(-0.25)
    assert field(backend, *joined(cube(), (vertices / 2 + 0.25, faces.flip(1))))(
        center
    ).item() == pytest.approx(0.25)


@pytest.mark.parametrize("missing", [(10, 11), (0, 1), (8,), (2, 3, 4, 11)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rays_through_boundary_edges_and_corners(backend, missing, dtype):
    vertices, faces = cube(torch.float64)
    faces = faces[[i for i in range(12) if i not in missing]]
    points = Grid(-1, 2, (13, 13, 13)).points(dtype=torch.float64).view(-1, 3)
    points = points[box_distance(points) != 0]
    mine = field(backend, vertices, faces, dtype).winding_number(backend.tensor(points, dtype))
    assert (mine.cpu() - reference.winding_number(points, vertices, faces)).abs().max() < 20 * torch.finfo(
        dtype
    ).eps


@pytest.mark.parametrize(
    ("corners", "point"),
    [
        ([[10, 10, 10], [10.001, 10, 10], [10, 10.001, 10.0002]], [10.0003, 10.0002, 10.0004]),
        ([[0, 0, 0], [1, 1, 1], [3, 3, 3]], [1, 2, 0.5]),
        ([[1, 2, 3]] * 3, [0, 0, 1]),
        ([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [1e6, 2e5, 3]),
        ([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [1e30, 0, 0]),
        ([[0, 0, 0], [1000, 0, 0], [500, 1e-4, 0]], [400, 5e-5, 1e-4]),
    ],
)
def test_one_awkward_face(backend, corners, point):
    inputs = [backend.tensor([point]), backend.tensor(corners)]
    outputs, gradients = with_gradients(lambda p, v: geomops.closest_points(p, v, [[0, 1, 2]]), inputs)
    assert_close(
        outputs[0], reference.mesh_sdf(*[x.cpu().double() for x in inputs], torch.tensor([[0, 1, 2]])), 2e-7
    )
    assert all(x.isfinite().all() for x in (*outputs, *gradients))


def test_the_nearest_face_is_not_the_one_with_the_nearest_centre(backend):
    large, small = [[-9, -9, 0], [90, -9, 0], [-9, 90, 0]], [[0, 0, 2], [0.1, 0, 2], [0, 0.1, 2]]
    assert (
        field(backend, large + small, [[0, 1, 2], [3, 4, 5]])(backend.tensor([[0, 0, 0.5]])).abs().item()
        == 0.5
    )


def test_vertex_gradients_above_a_face(backend):
    vertices = backend.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0]], grad=True)
    geomops.mesh_sdf(backend.tensor([[0.2, 0.3, 2]]), vertices, [[0, 1, 2]]).backward()
    assert_close(vertices.grad, [[0, 0, -0.5], [0, 0, -0.2], [0, 0, -0.3]])


def test_points_sampled_on_the_surface_get_the_outward_normal(backend):
    vertices, faces = blob(3)
    topology = geomops.Topology(faces)
    samples = geomops.sample_surface(vertices, topology, 2000)
    for wound in faces, faces.flip(1):
        gradient = field(backend, vertices, wound).closest(backend.tensor(samples.points)).gradient.cpu()
        assert (gradient * geomops.face_normals(vertices, topology)[samples.face]).sum(1).min() > 0.5
    assert not field(backend, vertices, faces)(backend.tensor(vertices)).any()


def test_float32_finds_the_same_faces_as_float64(backend):
    vertices, faces = blob(5)
    points = 3 * torch.randn(3000, 3)
    single, double = (
        with_gradients(
            lambda p, v: MeshSDF(v, faces)(p), [backend.tensor(x, dtype) for x in (points, vertices)]
        )
        for dtype in (torch.float32, torch.float64)
    )
    assert_close(single, double)


@pytest.mark.parametrize("seed", range(5))
def test_random_damaged_meshes(backend, seed, threads):
    torch.manual_seed(seed)
    vertices, faces = blob(seed % 3 + 1)
    faces = torch.where(torch.rand(len(faces), 1) < 0.2, faces.flip(1), faces)[
        torch.rand(len(faces)) > 0.03 * seed
    ]
    vertices, faces = joined(
        (vertices, faces),
        unwelded(vertices * 0.6 + 0.4, faces),
        (torch.randn(9, 3), torch.arange(9).view(3, 3)),
    )
    inputs = [
        backend.tensor(x, torch.float64) for x in (0.6 * torch.randn(150 // (seed % 3 + 1), 3), vertices)
    ]
    assert_close(
        geomops.mesh_sdf(*inputs, faces), reference.mesh_sdf(*[x.cpu() for x in inputs], faces), 1e-12
    )
    assert_close(
        geomops.winding_number(*inputs, faces),
        reference.winding_number(*[x.cpu() for x in inputs], faces),
        1e-11,
    )


GENERATED = {
    "closed": lambda: blob(4),
    "open": open_scan,
    "crossing parts": overlapping_blobs,
    "unwelded slivers": lambda: unwelded(*turned([(0, 0), (1, 0), (1, 3), (0, 3)], 256)),
}


LIBIGL_ANSWERS = {}  # Each mesh's are computed once, for all back ends.


def ask_libigl(vertices, faces):
    igl = pytest.importorskip("igl")
    grid = Grid.around(vertices, 11)
    size = grid.upper[0] - grid.lower[0]
    on_surface = geomops.sample_surface(vertices, geomops.Topology(faces, len(vertices)), 1000).points
    points = torch.cat([grid.points().view(-1, 3), on_surface + size * 0.003 * torch.randn(1000, 3)])
    arrays = vertices.double().numpy(), faces.numpy()
    distance = torch.tensor(igl.point_mesh_squared_distance(points.double().numpy(), *arrays)[0]).sqrt()
    winding = torch.tensor(igl.winding_number(*arrays, points.double().numpy()))
    return vertices, faces, size, points, distance, winding


@pytest.mark.parametrize("name", [*GENERATED, *REAL_MESHES])
def test_parity_with_libigl(backend, real_mesh, name):
    if name not in LIBIGL_ANSWERS:
        LIBIGL_ANSWERS[name] = ask_libigl(*(GENERATED[name]() if name in GENERATED else real_mesh(name)))
    vertices, faces, size, points, distance, winding = LIBIGL_ANSWERS[name]
    sdf = field(backend, vertices, faces)
    values, off_surface = sdf(backend.tensor(points)).cpu(), distance > 1e-6 * size
    assert (values.abs() - distance).abs().max() < 3e-7 * size
    assert (sdf.winding_number(backend.tensor(points)).cpu() - winding)[off_surface].abs().max() < 1e-3
    if name in ("canonical_face_model.obj", "makehuman_with_helpers.obj"):
        return  # Their sheets have a winding number, but no inside.
    clear = off_surface & ((winding.abs() - 0.5).abs() > 1e-3)
    assert torch.equal(values[clear] < 0, winding[clear].abs() > 0.5)


def test_a_soup_that_does_not_weld(backend):
    vertices, faces = unwelded(*blob(4))
    vertices, faces, points = (
        vertices + 1e-4 * torch.randn_like(vertices),
        faces[:-900],
        0.5 * torch.randn(100, 3),
    )
    exact, sdf = reference.winding_number(points, vertices, faces), field(backend, vertices, faces)
    assert (sdf.winding_number(backend.tensor(points)).cpu() - exact).abs().max() < 0.005
    assert_close(sdf(backend.tensor(points)), reference.mesh_sdf(points, vertices, faces))


@pytest.mark.parametrize(
    "options", [{}, {"signed": False}, {"max_distance": (math.inf, 0.05)}, {"max_distance": (0.02, 0.3)}]
)
@pytest.mark.parametrize("open_faces", [0, 40])
def test_dense_lattices_equal_scattered_queries(fast_backend, options, open_faces, threads):
    vertices, faces = blob(3)
    sdf, grid = (
        field(fast_backend, vertices, faces[open_faces:], **options),
        Grid((-1.4, -1, -0.9), (1.3, 1, 0.8), (70, 57, 51)),
    )
    points = grid.points(device=fast_backend.device).view(-1, 3)
    values, chosen = geomops.sample_grid(sdf, grid).flatten(), torch.randperm(len(points))[:6000]
    assert_close(sdf(points), values, 1e-7)
    limits = options.get("max_distance", (math.inf, math.inf))
    assert_close(values[chosen], sdf(points[chosen], max_distance=None).clamp(-limits[0], limits[1]), 1e-7)


def test_a_penetration_loss_keeps_its_gradient_deep_inside(backend):
    sdf = field(backend, *cube(), max_distance=(math.inf, 0))
    (values,), (gradient,) = with_gradients(sdf, [backend.tensor([[0.4, 0.5, 0.5], [2, 0, 0]])])
    assert values.tolist() == pytest.approx([-0.4, 0])
    assert gradient[0].any() and not gradient[1].any()
    assert sdf.closest(backend.tensor([[2, 0, 0]])).face.item() == -1


@pytest.mark.parametrize("fused", [False, True])
def test_vertices_stepped_by_an_optimiser_are_followed(backend, fused):
    vertices, faces = blob(2)
    vertices, points = backend.tensor(vertices, grad=True), backend.tensor(torch.randn(50, 3))
    sdf, optimizer = MeshSDF(vertices, faces), torch.optim.Adam([vertices], lr=0.03, fused=fused)
    for _ in range(3):
        sdf(points).square().sum().backward()
        optimizer.step()
        assert_close(sdf(points), reference.mesh_sdf(points.cpu().double(), vertices.cpu().double(), faces))


def test_seams_that_part_open_the_mesh(backend):
    vertices, faces = unwelded(*cube())
    sdf, points = field(backend, vertices, faces), torch.rand(40, 3)
    moved = torch.stack([vertices, vertices + 0.2 * torch.randn(12, 1, 3).expand(12, 3, 3).flatten(0, 1)])
    sdf.update(backend.tensor(moved))
    assert not sdf.is_closed
    assert_close(sdf.winding_number(backend.tensor(points)), reference.winding_number(points, moved, faces))


def test_a_pack_answers_for_each_mesh(backend):
    meshes = [cube(), blob(3), sheet(3, 4)]
    ids, points = torch.tensor([[2, 0], [1, 1]]), torch.randn(2, 2, 30, 3)
    sdf = MeshSDF.pack([(backend.tensor(v), f) for v, f in meshes])

    def separately(p, *vertices):
        found = [
            reference.closest_points(q, vertices[i], meshes[i][1])
            for q, i in zip(p.flatten(0, 1), ids.flatten(), strict=True)
        ]
        assert torch.equal(
            sdf.closest(backend.tensor(points), mesh_index=ids).face.cpu().flatten(0, 1),
            torch.stack([x.face for x in found]),
        )
        return torch.stack([x.distance for x in found]).view(2, 2, 30)

    inputs = [backend.tensor(x) for x in (points, *(v for v, _ in meshes))]
    assert_matches_reference(lambda p, *v: sdf.update(v)(p, mesh_index=ids), separately, inputs)
    grid = Grid(-1, 1, (5, 6, 7))
    with torch.no_grad():
        assert_close(
            geomops.sample_grid(sdf, grid),
            torch.stack([geomops.sample_grid(MeshSDF(*mesh), grid) for mesh in meshes]),
        )


def test_a_nan_query_spoils_only_itself(backend):
    points = backend.tensor([[0.5, 0.5, 0.4], [math.nan, 0, 0], [0, math.inf, 0], [2, 0.5, 0.5]])
    (values,), (by_points, by_vertices) = with_gradients(
        lambda p, v: geomops.mesh_sdf(p, v, cube()[1]), [points, backend.tensor(cube()[0])]
    )
    assert values.isnan().tolist() == by_points.isnan().any(1).tolist() == [False, True, True, False]
    assert by_vertices.isfinite().all()


def test_a_vertex_that_turns_nan_raises_on_cpu_and_gives_nan_on_the_gpu(device_backend):
    vertices = device_backend.tensor(cube()[0].expand(2, 8, 3)).contiguous()
    sdf, points = MeshSDF(vertices, cube()[1]), device_backend.tensor([[2, 0, 0]])
    vertices[1, 3, 0] = math.nan
    if device_backend.is_gpu:
        assert sdf(points).isnan().flatten().tolist() == [False, True]
    else:
        with pytest.raises(ValueError, match="vertices must be finite"):
            sdf(points)


def test_thousands_of_identical_triangles(backend):
    sdf = field(backend, [[0, 0, 0], [1, 0, 0], [0, 1, 0]], torch.arange(3).expand(5000, 3))
    closest = sdf.closest(backend.tensor([[0.2, 0.2, 0.5]]))
    assert (closest.distance.item(), closest.face.item()) == (0.5, 0)


def test_copies_are_detached_but_follow_a_copied_parameter():
    module, point = torch.nn.Module(), torch.tensor([[3.0, 0, 0]])
    module.vertices = torch.nn.Parameter(cube()[0])
    module.sdf, module.derived = MeshSDF(module.vertices, cube()[1]), MeshSDF(module.vertices * 1, cube()[1])
    for copied in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        copied.vertices.data *= 2
        assert (copied.half().sdf(point).item(), module.sdf(point).item()) == (1, 2)
        assert not copied.derived(point).requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MeshSDF(cube()[0], cube()[1][:0]), "faces is empty"),
        (lambda: geomops.mesh_sdf(torch.ones(1, 3), cube()[0], cube()[1][:0]), "needs faces"),
        (lambda: MeshSDF(cube()[0].index_fill(0, torch.tensor(5), math.inf), cube()[1]), "vertex 5"),
        (lambda: MeshSDF(cube()[0], cube()[1] + 1), "index 8, but there are 8"),
        (lambda: geomops.mesh_sdf(torch.ones(1, 3), cube()[0], cube()[1] - 1), "negative index"),
        (lambda: MeshSDF(*cube())(torch.ones(4, 2)), r"points must have shape \(\.\.\., P, 3\)"),
        (lambda: MeshSDF(*cube())(torch.ones(4, 3).double()), "points is torch.float64"),
        (lambda: MeshSDF(*cube(), max_distance=-1), "max_distance"),
        (lambda: MeshSDF(*cube()).update(torch.ones(9, 3)), r"8, 3\), got \(9, 3\)"),
        (lambda: MeshSDF(cube()[0].expand(2, 8, 3), cube()[1])(torch.ones(3, 4, 3)), "do not broadcast"),
        (lambda: MeshSDF.pack([cube()])(torch.ones(4, 3)), "mesh_index is required"),
        (lambda: MeshSDF.pack([cube()])(torch.ones(4, 3), mesh_index=1), "mesh_index holds 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "options", [{"sign": "winding"}, {"max_distance": -1}, {"signed": False, "max_distance": (1, 2)}], ids=str
)
@pytest.mark.parametrize("api", [geomops, reference], ids=["op", "reference"])
def test_the_op_and_its_reference_refuse_the_same_options(api, options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        api.closest_points(torch.ones(1, 3), *cube(), **options)
    if "max_distance" in options:
        with pytest.raises(ValueError, match="max_distance"):
            reference.cast_rays(
                torch.ones(1, 3), torch.ones(1, 3), *cube(), max_distance=options["max_distance"]
            )
