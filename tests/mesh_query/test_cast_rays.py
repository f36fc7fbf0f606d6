import math

import pytest
import torch

import geomops
from geomops import MeshSDF
from geomops.shapes import blob
from tests.meshes import cube, joined, sheet, unwelded
from tests.messy_meshes import turned
from tests.support import assert_close, with_gradients

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def cast(backend, mesh, origins, directions, dtype=torch.float32, **options):
    sdf = MeshSDF(backend.tensor(mesh[0], dtype), mesh[1])
    hits = sdf.cast_rays(backend.tensor(origins, dtype), backend.tensor(directions, dtype), **options)
    return geomops.RayHits(*[x.cpu() for x in hits])


def solved_distances(vertices, faces, origins, directions):
    """(P, F): origin + t direction = a + u (b - a) + v (c - a) by Cramer's rule, and inf outside the face."""
    a, b, c = vertices.double()[faces].unbind(1)
    origins, directions = (x.double() for x in torch.broadcast_tensors(origins, directions))
    moments, normals = torch.linalg.cross(origins, directions), torch.linalg.cross(b - a, c - a)
    determinant = directions @ normals.T
    t = ((a * normals).sum(1) - origins @ normals.T) / determinant
    u, v = (
        sign * (moments @ side.T + directions @ torch.linalg.cross(a, side).T) / determinant
        for sign, side in ((-1, c - a), (1, b - a))
    )
    return t.where((u >= 0) & (v >= 0) & (u + v <= 1) & (t >= 0), math.inf)


def make_rays(kind, side):
    """Rows of 37 pixels, so that runs of neighbouring rays also wrap around."""
    if kind == "scattered":
        return torch.randn(side * 37, 3), torch.randn(side * 37, 3)
    turn = torch.linalg.qr(torch.randn(3, 3))[0]
    steps = torch.linspace(-1.2, 1.2, side), torch.linspace(-0.6, 0.6, 37), torch.zeros(1)
    pixels, eye = torch.cartesian_prod(*steps) @ turn, turn[2] * (0.2 if kind == "from within" else 4)
    return (pixels + eye, -eye) if kind == "parallel" else (eye, pixels - eye)


@DTYPES
@pytest.mark.parametrize("kind", ["camera", "parallel", "from within", "scattered"])
@pytest.mark.parametrize("subdivisions", [0, 2, 3])
def test_the_first_hit_on_nested_and_loose_faces(backend, kind, subdivisions, dtype, threads):
    torch.manual_seed(subdivisions)
    vertices, faces = blob(subdivisions)
    loose = torch.randn(15, 3), torch.arange(15).view(5, 3)
    vertices, faces = joined((vertices, faces[7:]), (vertices * 0.5 + 0.3, faces.flip(1)), loose)
    origins, directions = make_rays(kind, 30)
    hits = cast(backend, (vertices, faces), origins, directions, dtype)
    distance, face = solved_distances(vertices, faces, origins, directions).min(1)
    hit = distance.isfinite()
    assert hit.sum() > 100
    assert torch.equal(hits.face, face.where(hit, -1))
    tolerance = 1e-7 if dtype == torch.float32 else 1e-12
    assert_close(hits.distance[hit], distance[hit], tolerance)
    on_face = (vertices[faces[face]].double() * hits.barycentric.unsqueeze(-1)).sum(1)
    assert_close(on_face[hit], (origins + distance.unsqueeze(1) * directions)[hit], 2 * tolerance)
    assert (hits.distance[~hit] == math.inf).all() and not hits.barycentric[~hit].any()


def test_neighbouring_rays_on_a_mesh_much_finer_than_they_are(backend):
    vertices, faces = geomops.icosphere(6)
    angles = torch.linspace(-0.9, 0.9, 64)
    origins = torch.stack([angles, 0.3 * (40 * angles).cos(), torch.full_like(angles, 3)], 1)
    hits = cast(backend, (vertices, faces), origins, [0, 0, -2])
    assert_close(hits.distance, (3 - (1 - origins[:, :2].square().sum(1)).sqrt()) / 2, 1e-4)


@DTYPES
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("repeats", [1, 16], ids=["scattered", "neighbouring"])
def test_no_ray_leaks_through_an_edge_or_a_corner(backend, dtype, offset, repeats):
    vertices, faces = geomops.icosphere(2, dtype=dtype)
    vertices, faces = unwelded(vertices + 0.01 * torch.randn_like(vertices) + offset, faces)
    origins = offset + 0.1 * torch.randn(len(vertices), 3, dtype=dtype)
    corners, others = vertices - origins, vertices[faces.roll(1, 1).flatten()] - origins
    offsets = torch.stack([corners, corners.lerp(others, 0.37)]).unsqueeze(-2)
    origins, directions = origins.unsqueeze(-2), offsets * (1 + torch.rand(repeats, 1, dtype=dtype))
    hits = cast(backend, (vertices, faces), origins, directions, dtype)
    assert (hits.barycentric >= 0).all()
    reached = hits.distance.unsqueeze(-1) * directions
    assert_close(reached, offsets.expand_as(reached), 1e-6)


@DTYPES
@pytest.mark.parametrize("offset", [0, 100])
def test_no_ray_leaks_from_a_drum_of_long_slivers(backend, dtype, offset):
    vertices, faces = turned([(0, -3), (1, -3), (1, 3), (0, 3)], 300)
    vertices = vertices.to(dtype) + offset
    along_edges = vertices[faces[:, 0]].lerp(
        vertices[faces[:, 1]], torch.linspace(0, 1, 16, dtype=dtype)[:, None, None]
    )
    origin = offset + torch.tensor([0.1, 0.2, 2.9], dtype=dtype)
    for targets in along_edges, along_edges.transpose(0, 1):
        hits = cast(backend, (vertices, faces), origin, targets.flatten(0, 1)[::3] - origin, dtype)
        assert (hits.distance - 1).abs().max() < 1e-3


def test_a_ray_that_is_not_finite_leaves_its_neighbours_alone(backend):
    origins = torch.linspace(0.1, 0.9, 48)[:, None] * torch.tensor([1, 1, 0]) + torch.tensor([0, 0, 3])
    directions = torch.tensor([0.0, 0, -1]).repeat(48, 1)
    origins[0, 1], directions[20, 0], directions[40] = math.nan, math.inf, 0
    expected = torch.full((48,), 2.0).index_put_(
        (torch.tensor([0, 20, 40]),), torch.tensor([math.nan, math.nan, math.inf])
    )
    torch.testing.assert_close(cast(backend, cube(), origins, directions).distance, expected, equal_nan=True)


@DTYPES
def test_rays_exactly_through_the_edges_and_corners_of_a_grid(backend, dtype):
    targets = torch.cartesian_prod(torch.arange(0, 8.5, 0.5), torch.arange(0, 8.5, 0.5), torch.zeros(1))
    for direction in torch.tensor([[0.0, 0, 1], [0, 0, -1], [1, 1, 1], [2, 0, -1]]):
        hits = cast(backend, sheet(9, 9), targets - 4 * direction, direction, dtype)
        assert_close(hits.distance, torch.full((len(targets),), 4), 1e-7)


@pytest.mark.parametrize(
    ("origin", "direction", "max_distance", "distance"),
    [
        ((0.3, 0.4, 3), (0, 0, -4), None, 0.5),
        ((0.3, 0.4, 3), (0, 0, -4), 0.5, 0.5),
        ((0.3, 0.4, 3), (0, 0, -4), 0.49, math.inf),
        ((0.3, 0.4, 3), (0, 0, 1), None, math.inf),
        ((0.3, 0.4, 0.25), (0, 0, 1), None, 0.75),
        ((0.3, 0.4, 1), (0, 0, -1), 0, 0),
        ((0.3, 0.4, 0.5), (0, 0, 0), None, math.inf),
        ((-1, 0.4, 1), (1, 0, 0), None, 1),
        ((-1, 1.5, 1), (1, 0, 0), None, math.inf),
        ((0.3, 0.4, 3), (0, 0, -1e-30), None, 2e30),
        ((0.3, 0.4, 1e12), (0, 0, -1e20), None, 1e-8),
    ],
)
def test_known_rays_at_the_cube(backend, origin, direction, max_distance, distance):
    vertices, faces = cube()
    degenerate = torch.cat([faces, torch.tensor([[0, 0, 1], [3, 3, 3]])])
    hits = cast(backend, (vertices, degenerate), [origin] * 20, direction, max_distance=max_distance)
    assert hits.distance.tolist() == pytest.approx([distance] * 20, rel=1e-6, abs=0)
    assert ((hits.face < 0) == (distance == math.inf)).all()


def test_gradients_of_a_hit_a_miss_and_a_nan(device_backend):
    origins = [[0.2, 0.3, 2], [5, 5, 2], [math.nan, 0, 2]]
    leaves = [
        device_backend.tensor(x, grad=True)
        for x in (origins, [[0, 0, -4]] * 3, [[0, 0, 0], [1, 0, 0], [0, 1, 0]])
    ]
    hits = MeshSDF(leaves[2], [[0, 1, 2]]).cast_rays(*leaves[:2])
    assert (
        hits.face.tolist() == [0, -1, -1] and hits.distance[2].isnan() and hits.barycentric[2].isnan().all()
    )
    upstream = device_backend.tensor([1, math.inf, 1])
    by_origins, by_directions, by_vertices = torch.autograd.grad(hits.distance, leaves, upstream)
    assert_close(by_origins[:2], [[0, 0, 0.25], [0, 0, 0]])
    assert_close(by_directions[:2], [[0, 0, 0.125], [0, 0, 0]])
    assert_close(by_vertices, [[0, 0, -0.125], [0, 0, -0.05], [0, 0, -0.075]])
    assert by_origins[2].isnan().all()


def test_float32_gradients_on_small_distant_faces(backend):
    vertices, faces = blob(5)
    origins = 30 * torch.nn.functional.normalize(torch.randn(500, 3))

    def hits(origins, directions, vertices):
        return MeshSDF(vertices, faces).cast_rays(origins, directions)

    inputs = origins, 0.1 * torch.randn(500, 3) - origins, vertices
    assert_close(
        *[
            with_gradients(hits, [backend.tensor(x, dtype) for x in inputs])
            for dtype in (torch.float32, torch.float64)
        ]
    )


def test_batches_and_packs_meet_their_own_meshes(device_backend):
    meshes, (origins, directions) = [cube(), blob(2), sheet(3, 4)], make_rays("scattered", 3)
    each = [cast(device_backend, mesh, origins, directions) for mesh in meshes]
    rays = device_backend.tensor(origins), device_backend.tensor(directions)
    pack = MeshSDF.pack([(device_backend.tensor(vertices), faces) for vertices, faces in meshes])
    for found, *alone in zip(pack.cast_rays(*rays, mesh_index=[2, 0, 1]), *each, strict=True):
        assert torch.equal(found.cpu(), torch.stack(alone)[[2, 0, 1]])
    vertices, faces = meshes[1]
    batch = MeshSDF(device_backend.tensor(torch.stack([vertices + 100, vertices])), faces).cast_rays(*rays)
    assert (batch.face[0] == -1).all() and torch.equal(batch.distance[1].cpu(), each[1].distance)


@pytest.mark.parametrize(
    ("origins", "directions", "options", "message"),
    [
        (torch.ones(4, 2), torch.ones(4, 3), {}, "origins must have shape"),
        (torch.ones(4, 3), torch.ones(5, 3), {}, r"origins \(4,\) and directions \(5,\)"),
        (torch.ones(3), torch.ones(3), {}, r"both are \(3,\)"),
        (torch.ones(4, 3), torch.ones(4, 3).double(), {}, "directions is torch.float64"),
        (torch.ones(4, 3), torch.ones(4, 3), {"max_distance": -1}, "max_distance"),
        (torch.ones(4, 3), torch.ones(4, 3), {"max_distance": (1, 2)}, "max_distance"),
    ],
)
def test_bad_input(origins, directions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MeshSDF(*cube()).cast_rays(origins, directions, **options)
