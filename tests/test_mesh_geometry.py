"""Normals, areas, the losses on edges and angles, and samples of a surface."""

import pytest
import torch

import geomops
from geomops import Topology, reference
from geomops.ops.sample_surface import sample_op
from geomops.reference.sample_surface import choose

from .meshes import sheet
from .support import assert_close, assert_matches_reference


def test_normals_and_areas_of_a_sphere():
    vertices, faces = geomops.icosphere(4)
    topology = Topology(faces)
    assert (len(vertices), len(faces), len(topology.edges)) == (2562, 5120, 7680)
    assert_close(geomops.vertex_normals(vertices, topology), vertices, 1e-2)
    assert_close(geomops.face_normals(vertices, topology), vertices[faces].mean(1), 1e-2)
    assert geomops.vertex_areas(vertices, topology).sum().item() == pytest.approx(4 * torch.pi, rel=2e-3)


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
    shares, offsets = torch.rand(3, 4000, dtype=torch.float64), torch.rand(3, 4000, 2)
    shares[:, 0] = 0
    given = vertices.repeat(3, 2, 1), areas, shares, offsets, topology.triangles, topology.face_starts
    face = sample_op(*(x.to(fast_backend.device) for x in given))[1].cpu()
    assert torch.equal(face, choose(areas, shares, offsets, topology.face_starts)[0])
    assert areas.gather(1, face).all()
