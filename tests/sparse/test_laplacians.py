import functools
import itertools

import pytest
import torch

import geomops
from geomops import LaplacianMatrix, Topology, laplacian, laplacian_loss, reference
from tests.meshes import bowl, cube, joined, sheet
from tests.support import REAL_MESHES, assert_close, assert_matches_reference, with_gradients

from .meshes import KINDS, dense_laplacian, for_meshes, named_mesh

VARIANTS = list(itertools.product(("uniform", "cotangent"), ("degree", "area", None)))


def matrix_of(backend, vertices, faces, **options):
    topology = Topology(faces, len(vertices)).to(backend.device)
    return laplacian(
        backend.tensor(torch.eye(len(vertices))), topology, vertices=backend.tensor(vertices), **options
    )


def noisy_bowl():
    vertices, faces = bowl()
    return vertices + 0.05 * torch.randn_like(vertices), faces


def test_a_shared_edge_counts_once(backend):
    assert_close(matrix_of(backend, torch.rand(4, 3), [[0, 1, 3], [3, 2, 0]])[0], [1, -1 / 3, -1 / 3, -1 / 3])


def test_cotangents_of_a_right_triangle(backend):
    matrix = matrix_of(
        backend, [[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]], weights="cotangent", normalize=None
    )
    assert_close(matrix, [[1, -0.5, -0.5], [-0.5, 0.5, 0], [-0.5, 0, 0.5]])


@pytest.mark.parametrize(("weights", "normalize"), VARIANTS)
def test_an_unused_vertex_is_left_alone(backend, weights, normalize):
    vertices, faces = noisy_bowl()
    assert not matrix_of(backend, vertices, faces, weights=weights, normalize=normalize)[-1].any()
    topology, options = (
        Topology(faces, len(vertices)).to(backend.device),
        {"weights": weights, "normalize": normalize},
    )
    _, (gradient,) = with_gradients(
        lambda v: laplacian_loss(v, topology, detach_weights=False, **options), [backend.tensor(vertices)]
    )
    assert gradient[:-1].norm(dim=1).all()
    assert gradient[-1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("weights", ["uniform", "cotangent"])
def test_zero_residuals_have_finite_gradients(backend, weights):
    vertices, faces = sheet(5, 6)
    topology = Topology(faces).to(backend.device)
    _, (gradient,) = with_gradients(
        lambda v: laplacian_loss(v, topology, weights=weights), [backend.tensor(vertices)]
    )
    assert gradient.isfinite().all()
    moved = backend.tensor(vertices + 0.1 * torch.randn_like(vertices))
    (loss,), gradients = with_gradients(
        lambda v, t: laplacian_loss(v, topology, target=t, weights=weights), [moved, moved]
    )
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("scale", [1e-12, 1e-4, 1e12])
def test_cotangents_do_not_depend_on_scale(backend, scale):
    vertices, faces = noisy_bowl()
    matrices = [
        matrix_of(backend, vertices * s, faces, weights="cotangent", normalize=None) for s in (scale, 1)
    ]
    assert_close(*matrices)


@pytest.mark.parametrize("normalize", ["degree", "area", None])
def test_degenerate_faces_add_nothing(backend, normalize):
    vertices = torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [3, 0, 0], [0.7, 0, 0]])
    faces = [[0, 1, 2], [0, 1, 3], [1, 1, 2], [4, 4, 4], [3, 4, 1]]
    options = {"weights": "cotangent", "normalize": normalize}
    assert_close(
        matrix_of(backend, vertices, faces, **options), matrix_of(backend, vertices, faces[:1], **options)
    )
    topology = Topology(faces).to(backend.device)
    assert (topology.edges[:, 0] < topology.edges[:, 1]).all()

    def everything(v):
        return (
            laplacian(v, topology, vertices=v, **options),
            geomops.vertex_normals(v, topology),
            geomops.face_normals(v, topology),
        )

    assert all(
        x.isfinite().all() for part in with_gradients(everything, [backend.tensor(vertices)]) for x in part
    )


@for_meshes(*KINDS, *REAL_MESHES)
def test_parity_with_libigl(name):
    igl = pytest.importorskip("igl")
    vertices, faces = named_mesh(name, dtype=torch.float64)
    topology, x = Topology(faces, len(vertices)), torch.randn(len(vertices), 2, dtype=torch.float64)
    arrays = vertices.numpy(), faces.numpy()
    mine = laplacian(x, topology, weights="cotangent", normalize=None, vertices=vertices)
    assert_close(mine, -(igl.cotmatrix(*arrays) @ x.numpy()), 1e-7)  # libigl takes areas from edge lengths.
    assert_close(
        geomops.vertex_areas(vertices, topology),
        igl.massmatrix(*arrays, igl.MASSMATRIX_TYPE_BARYCENTRIC).diagonal(),
        1e-9,
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_soups(fast_backend, seed, threads):
    torch.manual_seed(seed)
    count, channels, batch = 3 + 150 * seed, (1, 2, 3, 4, 5, 16, 33, 70)[seed], 9 - seed
    topology = Topology(torch.randint(count, (2 * count, 3)), count)
    pairs = {
        tuple(sorted(pair))
        for face in topology.faces.tolist()
        for pair in itertools.combinations(set(face), 2)
    }
    assert topology.edges.tolist() == sorted(map(list, pairs))
    weights, normalize = VARIANTS[seed % len(VARIANTS)]

    def call(api, mesh):
        options = {"weights": weights, "normalize": normalize}
        return lambda x, v: (
            api.laplacian(x, mesh, vertices=v, **options),
            api.laplacian_loss(v, mesh, **options),
        )

    inputs = [fast_backend.tensor(torch.randn(batch, count, n), torch.float64) for n in (channels, 3)]
    assert_matches_reference(
        call(geomops, topology.to(fast_backend.device)), call(reference, topology), inputs
    )


@pytest.mark.parametrize("api", [geomops, reference], ids=["geomops", "reference"])
@pytest.mark.parametrize(("weights", "normalize"), VARIANTS)
def test_products_and_losses_against_a_dense_matrix(api, weights, normalize):
    (vertices, faces), (target, _) = noisy_bowl(), noisy_bowl()
    topology, options = Topology(faces, len(vertices)), {"weights": weights, "normalize": normalize}
    own, other = (dense_laplacian(mesh, faces, **options) for mesh in (vertices, target))
    assert_close(api.laplacian(target, topology, vertices=vertices, **options), own @ target, 1e-11)
    for squared in False, True:
        loss = functools.partial(api.laplacian_loss, topology=topology, squared=squared, **options)

        def expected(v, offset=0, power=1 + squared):
            return (own @ v - offset).norm(dim=1).pow(power).mean()

        # The dense matrix is constant, so its gradient is that of detached weights.
        assert_close(with_gradients(loss, [vertices]), with_gradients(expected, [vertices]), 1e-10)
        assert_close(
            with_gradients(functools.partial(loss, target=target, detach_weights=True), [vertices]),
            with_gradients(functools.partial(expected, offset=other @ target), [vertices]),
            1e-10,
        )


def test_the_default_loss_is_the_mean_distance_to_the_neighbours_mean():
    vertices, faces = geomops.icosphere(1)
    vertices = vertices + 0.1 * torch.randn(2, 42, 3)
    adjacency = torch.zeros(42, 42).index_put((faces, faces.roll(1, 1)), torch.tensor(1.0))
    expected = (adjacency @ vertices / adjacency.sum(1, keepdim=True) - vertices).norm(dim=-1).mean()
    assert_close(laplacian_loss(vertices, Topology(faces)), expected)


@pytest.mark.parametrize("loss", [laplacian_loss, geomops.edge_length_loss, geomops.normal_consistency_loss])
def test_packed_losses_average_per_mesh(loss):
    meshes = [noisy_bowl(), cube(torch.float64), sheet(3, 3, torch.float64)]
    topologies = [Topology(faces, len(vertices)) for vertices, faces in meshes]
    packed = Topology.pack([Topology.pack(topologies[:2]), topologies[2]])
    expected = (
        sum(loss(vertices, topology) for (vertices, _), topology in zip(meshes, topologies, strict=True)) / 3
    )
    assert_close(loss(joined(*meshes)[0].expand(2, -1, -1), packed), expected)


@pytest.mark.parametrize(("weights", "normalize"), VARIANTS)
def test_a_prepared_matrix_and_its_export(weights, normalize):
    vertices, faces = noisy_bowl()
    topology, x = Topology(faces, len(vertices)), torch.randn_like(vertices)
    options = {"weights": weights, "normalize": normalize}
    matrix, expected = (
        LaplacianMatrix(topology, vertices=vertices, **options),
        laplacian(x, topology, vertices=vertices, **options),
    )
    assert_close(matrix(x), expected, 0)
    assert_close(matrix(x.float()), expected)
    with torch.sparse.check_sparse_tensor_invariants():
        assert_close(matrix.to_sparse_csr(torch.float64) @ x, expected, 1e-12)
    assert_close(matrix.loss(vertices), laplacian_loss(vertices, topology, **options), 1e-12)
    assert_close(
        matrix.loss(x, target=vertices, squared=True), matrix(x - vertices).square().sum(-1).mean(), 1e-12
    )
    batched = LaplacianMatrix(topology, vertices=torch.stack([x, vertices]), **options)
    assert_close(
        (batched.to_sparse_csr(torch.float64).to_dense() @ x).reshape(-1, *x.shape)[-1], expected, 1e-12
    )


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
def test_an_exported_matrix_has_the_dtype_of_its_cotangents_or_else_the_default():
    topology, vertices = Topology([[0, 1, 2]]), torch.eye(3, dtype=torch.float64)
    assert LaplacianMatrix(topology).to_sparse_csr().dtype == torch.float32
    assert (
        LaplacianMatrix(topology, weights="cotangent", vertices=vertices).to_sparse_csr().dtype
        == torch.float64
    )


def test_a_mesh_packed_with_a_graph_keeps_its_edges():
    packed = Topology.pack([Topology([[0, 1, 2]], 4), Topology.from_edges([[1, 0]])])
    assert (packed.edges.tolist(), packed.sizes) == ([[0, 1], [0, 2], [1, 2], [4, 5]], [4, 2])


def test_a_topology_from_edges():
    topology = Topology.from_edges([[0, 1], [1, 0], [2, 1], [2, 2]], 4)
    assert topology.edges.tolist() == [[0, 1], [1, 2]]
    assert laplacian(torch.tensor([[0.0], [1], [5], [9]]), topology, normalize=None).flatten().tolist() == [
        -1,
        -3,
        4,
        0,
    ]
    with pytest.raises(ValueError, match="needs faces"):
        geomops.vertex_normals(torch.rand(4, 3), topology)


def test_rows_of_irregular_length_give_the_bits_of_a_batch_and_keep_nan_local(fast_backend, threads):
    topology = Topology.from_edges(torch.randint(9000, (28_000, 2)), 9001).to(fast_backend.device)
    x = torch.randn(4, 9001, 3, device=fast_backend.device)
    assert_matches_reference(
        lambda x: laplacian(x, topology), lambda x: geomops.reference.laplacian(x, topology.to("cpu")), [x[0]]
    )
    assert torch.equal(laplacian(x[0], topology), laplacian(x, topology)[0])
    x[0, 77] = torch.nan
    spoiled = laplacian(x[0], topology).isnan().any(1).nonzero()[:, 0]
    assert spoiled.tolist() == topology.edges[(topology.edges == 77).any(1)].unique().tolist()


@pytest.mark.parametrize(("batch", "channels"), [(1, 1), (5, 3), (2, 20)])
def test_hubs_of_any_degree_among_ordinary_vertices(device_backend, batch, channels):
    degrees = {0: 32, 1: 33, 2: 64, 3: 65, 150: 140, 299: 290}
    edges = [(hub, 4 + i + (4 + i >= hub > 3)) for hub, degree in degrees.items() for i in range(degree)]
    edges = torch.tensor(edges).unique(dim=0)
    adjacency = torch.zeros(300, 300, dtype=torch.float64)
    adjacency[edges[:, 0], edges[:, 1]] = adjacency[edges[:, 1], edges[:, 0]] = 1
    degree = adjacency.sum(1)
    matrix = (degree.diag() - adjacency) / degree.clamp_min(1)[:, None]
    topology = Topology.from_edges(edges, 300).to(device_backend.device)
    prepared = geomops.SparseMatrix(matrix).to(device_backend.device)
    x = device_backend.tensor(torch.randn(batch, 300, channels))
    assert_matches_reference(lambda x: laplacian(x, topology), lambda x: matrix @ x, [x])
    assert_matches_reference(lambda x: geomops.sparse_product(x, prepared), lambda x: matrix @ x, [x])


@pytest.mark.parametrize("spokes", [32, 33, 150])
def test_the_weights_around_a_hub_have_gradients(device_backend, spokes):
    angles, rim = torch.arange(spokes) * (2 * torch.pi / spokes), torch.arange(spokes)
    cone = torch.cat([torch.stack([angles.cos(), angles.sin(), 0 * angles], 1), torch.tensor([[0.0, 0, 1]])])
    topology = Topology(torch.stack([rim, rim.roll(-1), torch.full_like(rim, spokes)], 1))
    moved, x = topology.to(device_backend.device), torch.randn(2, spokes + 1, 2)
    assert_matches_reference(
        lambda x, v: laplacian(x, moved, weights="cotangent", vertices=v),
        lambda x, v: reference.laplacian(x, topology, weights="cotangent", vertices=v),
        [device_backend.tensor(values, torch.float64) for values in (x, cone)],
    )


@pytest.mark.parametrize("side", [300, pytest.param(1415, marks=pytest.mark.exhaustive)])
def test_more_vertices_than_16_bits_count(side):
    vertices, faces = sheet(side, side)
    topology = Topology(faces)
    assert len(topology.edges) == len(vertices) + len(faces) - 1
    assert not laplacian(vertices, topology).view(side, side, 3)[1:-1, 1:-1].any()


@pytest.mark.parametrize("normalize", ["degree", "area", None])
def test_with_a_target_the_gradient_is_that_of_the_value(normalize):
    rest, faces = bowl()
    rest, topology = rest.double(), Topology(faces, len(rest))
    moved = (rest + 0.05 * torch.randn_like(rest)).requires_grad_()
    for api in geomops, reference:
        loss = functools.partial(
            api.laplacian_loss, topology=topology, weights="cotangent", normalize=normalize
        )
        assert torch.autograd.gradcheck(lambda v, loss=loss: loss(v, target=rest), [moved], fast_mode=True)


@for_meshes("sphere", "spot.obj")
def test_descent_towards_a_target_lowers_the_loss_without_folding(name):
    rest, faces = named_mesh(name)
    topology, height = Topology(faces), rest[:, 1]
    top, feet = height > height.quantile(0.95), height < height.quantile(0.05)
    vertices = (rest + top[:, None] * torch.tensor([0, 0.2, 0])).requires_grad_()
    optimizer, losses = torch.optim.Adam([vertices], 1e-3), []
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    for _ in range(600):
        optimizer.zero_grad()
        losses.append(laplacian_loss(vertices, topology, target=rest, weights="cotangent"))
        losses[-1].backward()
        vertices.grad[top | feet] = 0
        optimizer.step()
        schedule.step()
    assert losses[-1] < losses[0]
    turned = (geomops.face_normals(vertices, topology) * geomops.face_normals(rest, topology)).sum(1)
    # Adam on a norm is chaotic, and may tip a sliver. Constant weights turn about a hundred faces of Spot.
    assert (turned < 0).sum() <= len(faces) // 2000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Topology([[0, 1, 2, 3]]), "split quads"),
        (lambda: Topology(torch.zeros(1, 3)), "faces must hold integers.*float32"),
        (lambda: Topology([[0, 1, -1]]), "negative index -1"),
        (lambda: Topology([[0, 1, 2**40]]), "vertex count"),
        (lambda: Topology([[1, 2, 3]], 3), "index 3, but there are 3 vertices.*count from 0"),
        (lambda: laplacian(torch.ones(3, 3), Topology([[1, 2, 3]])), "3 vertices.*indices up to 3"),
        (lambda: laplacian(torch.ones(5, 3), Topology([[0, 1, 2]])), "5 vertices.*num_vertices"),
        (lambda: laplacian(torch.ones(3, 3), torch.tensor([[0, 1, 3]])), "there are 3 vertices"),
        (lambda: laplacian_loss(torch.ones(3, 2), Topology([[0, 1, 2]])), r"\(\.\.\., V, 3\)"),
        (
            lambda: laplacian_loss(torch.ones(2, 3, 3), Topology([[0, 1, 2]]), target=torch.ones(4, 3, 3)),
            "broadcast",
        ),
        (lambda: geomops.sample_surface(torch.ones(3, 3), Topology([[0, 1, 2]]), 5), "positive area"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


TRIANGLE, PATH = Topology([[0, 1, 2]]), Topology.from_edges([[0, 1], [1, 2]])


@pytest.mark.parametrize("api", [geomops, reference], ids=["geomops", "reference"])
@pytest.mark.parametrize(
    ("name", "topology", "options", "message"),
    [
        ("laplacian", TRIANGLE, {"weights": "cot"}, "weights must be one of"),
        ("laplacian", TRIANGLE, {"normalize": "mass"}, "normalize must be one of"),
        ("laplacian", TRIANGLE, {"weights": "cotangent"}, "cotangent' needs vertices"),
        ("laplacian", TRIANGLE, {"normalize": "area"}, "area' needs vertices"),
        ("laplacian_loss", TRIANGLE, {"weights": "cot"}, "weights must be one of"),
        ("laplacian_loss", TRIANGLE, {"normalize": "mass"}, "normalize must be one of"),
        ("laplacian_loss", PATH, {"weights": "cotangent"}, "needs faces"),
        *(
            (name, PATH, {}, "needs faces")
            for name in (
                "face_normals",
                "face_areas",
                "vertex_normals",
                "vertex_areas",
                "normal_consistency_loss",
            )
        ),
    ],
)
def test_an_op_and_its_reference_refuse_the_same_options(api, name, topology, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(api, name)(torch.eye(3), topology, **options)
