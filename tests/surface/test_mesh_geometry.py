"""Normals, areas, the losses on edges and angles, and samples of a surface."""

import pytest
import torch

import geomops
from geomops import Topology, reference
from geomops.ops.surface.sample_surface import sample_op
from geomops.reference.surface.sample_surface import choose
from tests.meshes import sheet
from tests.support import assert_close, assert_matches_reference


def test_normals_and_areas_of_a_sphere():
    vertices, faces = geomops.icosphere(4)
    topology = Topology(faces)
    assert (len(vertices), len(faces), len(topology.edges)) == (2562, 5120, 7680)
    assert_close(geomops.vertex_normals(vertices, topology), vertices, 1e-2)
    assert_close(geomops.face_normals(vertices, topology), vertices[faces].mean(1), 1e-2)
    assert geomops.vertex_areas(vertices, topology).sum().item() == pytest.approx(4 * torch.pi, rel=2e-3)


@pytest.mark.parametrize("api", [geomops, reference], ids=["geomops", "reference"])
def test_normals_and_areas_of_two_unequal_faces_by_hand(api):
    vertices = torch.tensor([[0.0, 0, 0], [2, 0, 0], [0, 3, 0], [0, 0, 4], [7, 7, 7]])
    topology = Topology([[0, 1, 2], [1, 0, 3]], 5)
    assert_close(api.face_areas(vertices, topology), [3, 4])
    assert_close(api.face_normals(vertices, topology), [[0, 0, 1], [0, 1, 0]])
    assert_close(api.vertex_areas(vertices, topology), [7 / 3, 7 / 3, 1, 4 / 3, 0])
    shared = [0, 0.8, 0.6]
    assert_close(api.vertex_normals(vertices, topology), [shared, shared, [0, 0, 1], [0, 1, 0], [0, 0, 0]])
    assert topology.edges.tolist() == [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3]]
    assert_close(api.edge_length_loss(vertices, topology), (4 + 9 + 16 + 13 + 20) / 5)
    lengths = torch.tensor([2, 3, 4 + 5, 13**0.5, 20**0.5])
    assert_close(api.edge_length_loss(vertices, topology, target_length=lengths), 5)


def test_a_generator_alone_decides_the_samples():
    vertices, faces = geomops.icosphere(1)
    first, again, other = (
        geomops.sample_surface(vertices, Topology(faces), 50, generator=torch.Generator().manual_seed(seed))
        for seed in (1, 1, 2)
    )
    assert all(map(torch.equal, first, again))
    assert not any(map(torch.equal, first, other))


@pytest.mark.parametrize("batch", [(), (7,)], ids=str)
@pytest.mark.parametrize("name", ["vertex_normals", "face_areas", "edge_length_loss"])
def test_a_mesh_that_threads_share(fast_backend, threads, name, batch):
    sphere, faces = geomops.icosphere(4)
    topology, vertices = Topology(faces), sphere + 0.003 * torch.randn(*batch, *sphere.shape)
    assert_matches_reference(
        lambda v: getattr(geomops, name)(v, topology.to(v.device)),
        lambda v: getattr(reference, name)(v, topology),
        [vertices.to(fast_backend.device)],
    )


def test_a_flat_sheet_has_no_normal_loss_and_a_collapsed_face_counts_as_a_right_angle(backend):
    vertices, faces = sheet(9, 7)
    assert geomops.normal_consistency_loss(backend.tensor(vertices), Topology(faces).to(backend.device)) == 0
    pair = Topology([[0, 1, 2], [1, 0, 3]]).to(backend.device)
    for tips in [[0, 1, 0], [2, 0, 0]], [[3, 0, 0], [2, 0, 0]]:
        assert geomops.normal_consistency_loss(backend.tensor([[0, 0, 0], [1, 0, 0], *tips]), pair) == 1


def test_losses_without_terms_are_zero(backend):
    vertices = backend.tensor(torch.randn(3, 3), grad=True)
    for loss, faces in (
        (geomops.normal_consistency_loss, [[0, 1, 2]]),
        (geomops.edge_length_loss, [[1, 1, 1]]),
    ):
        value = loss(vertices, Topology(faces, 3).to(backend.device))
        assert value == 0
        assert not torch.autograd.grad(value, vertices)[0].any()


@pytest.mark.parametrize("shape", [(), (1,), (30,), (2, 1), (3, 1, 30)], ids=str)
def test_target_lengths_broadcast(device_backend, shape):
    vertices, faces = geomops.icosphere(0)
    topology, inputs = Topology(faces), [vertices + 0.1 * torch.randn(2, 12, 3), torch.rand(shape)]
    assert_matches_reference(
        lambda v, t: geomops.edge_length_loss(v, topology.to(v.device), target_length=t),
        lambda v, t: reference.edge_length_loss(v, topology, target_length=t),
        [x.to(device_backend.device) for x in inputs],
    )


def test_edge_and_normal_losses_by_their_definitions():
    faces = torch.tensor([[0, 1, 2], [1, 0, 3], [0, 1, 4], [2, 1, 5], [3, 3, 0]])
    vertices, topology = torch.randn(6, 3, dtype=torch.float64), Topology(faces[:4])

    def fold(a, b, left, right):
        first, second = (
            torch.linalg.cross(vertices[b] - vertices[a], vertices[tip] - vertices[a])
            for tip in (left, right)
        )
        return 1 + torch.cosine_similarity(first, second, dim=0)

    expected = (fold(0, 1, 2, 3) + fold(0, 1, 2, 4) + fold(0, 1, 3, 4) + fold(1, 2, 0, 5)) / 4
    assert_close(geomops.normal_consistency_loss(vertices, topology), expected, 1e-12)
    lengths = (vertices[topology.edges[:, 0]] - vertices[topology.edges[:, 1]]).norm(dim=1)
    assert_close(
        geomops.edge_length_loss(vertices, topology, target_length=0.5),
        (lengths - 0.5).square().mean(),
        1e-12,
    )
    for function in geomops.normal_consistency_loss, geomops.edge_length_loss, geomops.taubin_smooth:
        assert torch.autograd.gradcheck(
            lambda v, f=function: f(v, Topology(faces)), vertices.requires_grad_()
        )


def test_surface_samples_are_uniform_by_area_and_follow_the_vertices():
    vertices = torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [-3, 0, 0]], requires_grad=True)
    topology = Topology([[0, 1, 2], [0, 0, 1], [0, 2, 3]])
    points, face, barycentric = geomops.sample_surface(vertices.expand(2, 4, 3), topology, 20_000)
    assert (face.flatten().bincount() / 40_000).tolist() == pytest.approx([0.25, 0, 0.75], abs=0.01)
    assert barycentric.mean((0, 1)).tolist() == pytest.approx([1 / 3] * 3, abs=0.01)
    assert_close(points, (vertices[topology.faces[face]] * barycentric.unsqueeze(-1)).sum(-2))
    assert torch.autograd.grad(points.mean((0, 1))[0], vertices)[0][:, 0].sum().item() == pytest.approx(
        1, rel=1e-4
    )
    packed = geomops.sample_surface(
        torch.cat([vertices, vertices * 1e-3 + 9]), Topology.pack([topology] * 2), 50
    ).points
    assert packed.shape == (2, 50, 3)
    assert packed[0].max() <= 1 and packed[1].min() > 8


@pytest.mark.parametrize("spread", [0, 3, 12])
def test_faces_are_found_among_very_unequal_and_empty_ones(fast_backend, threads, spread):
    vertices, faces = geomops.icosphere(3)
    topology = Topology.pack([Topology(faces)] * 2)
    areas = (spread * torch.randn(3, 2 * len(faces))).exp() * (torch.rand(2 * len(faces)) < 0.7)
    quantiles, offsets = torch.rand(3, 4000, dtype=torch.float64), torch.rand(3, 4000, 2)
    quantiles[:, 0] = 0
    given = vertices.repeat(3, 2, 1), areas, quantiles, offsets, topology.triangles, topology.face_starts
    face = sample_op(*(x.to(fast_backend.device) for x in given))[1].cpu()
    assert torch.equal(face, choose(areas, quantiles, offsets, topology.face_starts)[0])
    assert areas.gather(1, face).all()


@pytest.mark.parametrize("sizes", [(7,), (1024, 1024), (1025,), (5, 3000), (33_000,)], ids=str)
def test_a_gpu_finds_faces_in_every_part_of_a_mesh(device_backend, sizes):
    starts = torch.tensor([0, *sizes]).cumsum(0).int()
    areas = torch.rand(sum(sizes)) * (torch.rand(sum(sizes)) < 0.7)
    quantiles = torch.rand(len(sizes), 300, dtype=torch.float64)
    quantiles[:, :2] = torch.tensor([0, 1 - 2.0**-53], dtype=torch.float64)
    faces = torch.randint(9, (sum(sizes), 3), dtype=torch.int32)
    given = torch.randn(9, 3), areas, quantiles.flatten(), torch.rand(quantiles.numel(), 2), faces, starts
    found = sample_op(*(x.to(device_backend.device) for x in given))[1].cpu().view(quantiles.shape)
    for first, own, quantile, face in zip(
        starts, areas.double().split(sizes), quantiles, found, strict=False
    ):
        running = own.cumsum(0)
        assert torch.equal(
            face[2:], first + torch.searchsorted(running, quantile[2:] * running[-1], right=True)
        )
        assert torch.equal(face[:2], first + own.nonzero()[[0, -1], 0])


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("count", [12 * 64, 12 * 64 + 1])
def test_the_gradient_of_many_samples_on_few_vertices(device_backend, count, deterministic):
    vertices, faces = geomops.icosphere(0, device=device_backend.device)
    torch.use_deterministic_algorithms(deterministic)
    try:
        points, face, barycentric = geomops.sample_surface(vertices.requires_grad_(), Topology(faces), count)
        (found,) = torch.autograd.grad(points, vertices, points)
    finally:
        torch.use_deterministic_algorithms(False)
    plain = (vertices[faces[face]] * barycentric.unsqueeze(-1)).sum(-2)
    assert_close(found, torch.autograd.grad(plain, vertices, points)[0])


@pytest.mark.parametrize("spoiled", ["nan", "inf", "collapsed"])
@pytest.mark.parametrize("bad", range(3))
def test_a_mesh_without_an_area_spoils_only_its_own_samples(device_backend, spoiled, bad):
    sphere, faces = geomops.icosphere(1, device=device_backend.device)
    topology, clean = Topology.pack([Topology(faces)] * 3), sphere.repeat(2, 3, 1)
    vertices = clean.clone()
    own = vertices[0].view(3, -1, 3)[bad]
    own.zero_() if spoiled == "collapsed" else own[5].fill_(float(spoiled))

    def sampled(v):
        torch.manual_seed(1)
        points = geomops.sample_surface(v.requires_grad_(), topology, 40).points
        return points, torch.autograd.grad(points.sum(), v)[0].unflatten(1, (3, -1))

    if not device_backend.is_gpu:
        with pytest.raises(ValueError, match="finite, positive area"):
            sampled(vertices)
        return
    found, others = sampled(vertices), torch.arange(6).view(2, 3) != bad
    assert found[0][0, bad].isnan().all()
    assert_close([x[others] for x in found], [x[others] for x in sampled(clean)])


def test_the_reference_keeps_a_bad_mesh_from_the_others():
    areas, starts = torch.tensor([0, 0, 1, torch.nan, 1, 3]), torch.tensor([0, 2, 4, 6], dtype=torch.int32)
    face, weights = choose(areas, torch.tensor([0.2, 0.3]).double().repeat(3), torch.rand(6, 2), starts)
    assert face[4:].tolist() == [4, 5]
    assert weights.isnan().all(1).tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_vertex_normals_are_zero_where_faces_cancel(backend, dtype, scale):
    sphere, faces = geomops.icosphere(2)
    vertices = scale * (sphere * torch.tensor([1, 0.02, 3]) + 0.01 * torch.randn_like(sphere)).to(dtype)
    # Every face but the first has a reversed twin.
    topology = Topology(torch.cat([faces, faces[1:].flip(1).roll(1, 1)])[torch.randperm(2 * len(faces) - 1)])
    expected, (a, b, c) = torch.zeros_like(vertices), vertices[faces[0]] / scale
    expected[faces[0]] = torch.nn.functional.normalize(torch.linalg.cross(b - a, c - a), dim=0)
    given = backend.tensor(vertices, dtype, grad=True)
    found = geomops.vertex_normals(given, topology.to(backend.device))
    assert_close([found, reference.vertex_normals(vertices, topology)], [expected] * 2, 1e-4)
    moved = torch.autograd.grad(found.sum(), given)[0].cpu().any(1)
    assert not moved[(sphere - sphere[faces[0, 0]]).norm(dim=1) > 1].any()


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("api", [geomops, reference], ids=["geomops", "reference"])
def test_second_derivatives_through_areas_scale_with_the_mesh(device_backend, api, scale):
    sphere, faces = geomops.icosphere(1, device=device_backend.device)
    vertices, direction = 0.03 * sphere + 1e-3 * torch.randn_like(sphere), torch.randn_like(sphere)

    def curvature(v):
        options = {"weights": "cotangent", "normalize": "area", "squared": True, "detach_weights": False}
        loss = api.laplacian_loss(v.requires_grad_(), Topology(faces), **options)
        return torch.autograd.grad(torch.autograd.grad(loss, v, create_graph=True), v, direction)[0].double()

    assert_close(curvature(vertices * scale) * scale**4, curvature(vertices), 1e-4)


@pytest.mark.parametrize("spokes", [128, 129, 300])
def test_vertex_normals_of_two_hubs(device_backend, spokes):
    angle, rim = torch.arange(spokes) * (2 * torch.pi / spokes), 2 + torch.arange(spokes)
    ring = torch.stack([angle.cos(), angle.sin(), 0.01 * torch.randn(spokes)], 1)
    vertices = torch.cat([torch.tensor([[0.1, 0, 1], [0, 0.2, -0.5]]), ring]) * torch.rand(2, 1, 3).add(1)
    cones = [rim * 0, rim, rim.roll(-1)], [rim * 0 + 1, rim, rim.roll(1)]
    topology = Topology(torch.cat([torch.stack(cone, 1) for cone in cones]))
    assert_matches_reference(
        lambda v: geomops.vertex_normals(v, topology.to(v.device)),
        lambda v: reference.vertex_normals(v, topology),
        [vertices.to(device_backend.device)],
    )
