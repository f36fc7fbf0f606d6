import math
import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils import prune

import geomops
from geomops import Spirals, reference, spiral_conv, spiral_indices
from tests.conftest import MESHES
from tests.meshes import bowl, joined, sheet, unwelded
from tests.support import REAL_MESHES, assert_close, assert_matches_reference, with_gradients

ORDERS = "nearest", "spiralnet++"
RING = Spirals([[0, 1], [1, 2], [2, 0]])
TETRAHEDRON = (
    torch.tensor([[0.0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3]]),
    [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]],
)


def assert_valid(vertices, faces, order):
    indices = spiral_indices(vertices, faces, 12, order=order)
    assert torch.equal(indices, spiral_indices(vertices, faces, 12, order=order))
    assert torch.equal(indices[:, 0], torch.arange(len(vertices)))
    ordered = indices.sort(1).values
    assert ((ordered.diff() > 0) | (ordered[:, 1:] == -1)).all()
    assert ordered.min() >= -1 and ordered.max() < len(vertices)
    assert torch.equal(spiral_indices(vertices, faces, 4, order=order, dilation=3), indices[:, ::3])
    return indices


def test_a_tetrahedron_winds_counter_clockwise_from_the_closest_and_pads():
    assert spiral_indices(*TETRAHEDRON, 9, order="nearest")[0].tolist() == [0, 1, 3, 2] + [-1] * 5


def test_rings_of_a_regular_grid_keep_turning_one_way():
    vertices, faces = sheet(9, 9)
    offsets = vertices[spiral_indices(vertices, faces, 37, order="nearest")[40]] - vertices[40]
    for ring in offsets[1:7], offsets[7:19], offsets[19:]:
        assert (torch.linalg.cross(ring, ring.roll(-1, 0))[:, 2] > 0).all()


@pytest.mark.parametrize("name", ["spot", "canonical_face_model"])
@pytest.mark.parametrize(("length", "dilation"), [(9, 1), (12, 2)])
def test_parity_with_spiralnet(real_mesh, data_file, name, length, dilation):
    expected = np.load(data_file("spiralnet_spirals.npz"))[f"{name}.length{length}.dilation{dilation}"]
    assert (
        spiral_indices(*real_mesh(f"{name}.obj"), length, order="spiralnet++", dilation=dilation).tolist()
        == expected.tolist()
    )


def spiralnet_by_the_manual(faces, vertex, length):
    """The rules of docs/spirals.md, for a manifold whose rings do not run out."""

    def clockwise(v):
        corners = [(face[face.index(v) - 2], face[face.index(v) - 1]) for face in faces if v in face]
        following = {b: a for a, b in corners}
        ring = [b for b in following if b not in following.values()] or [corners[-1][0]]
        while following.get(ring[-1], ring[0]) != ring[0]:
            ring.append(following[ring[-1]])
        return ring

    ring = clockwise(vertex)
    spiral = [vertex, *ring]
    while len(spiral) < length:
        known = len(spiral)
        for around in map(clockwise, ring):
            first = next((i for i, other in enumerate(around) if other in ring), 0)
            spiral += [other for other in around[first:] + around[:first] if other not in spiral]
        ring = spiral[known:]
    return spiral[:length]


@pytest.mark.parametrize("mesh", [geomops.icosphere(1), sheet(6, 7)], ids=["closed", "open"])
def test_spiralnet_order_follows_the_manual(mesh):
    vertices, faces = mesh
    faces = faces[torch.randperm(len(faces))]
    expected = [spiralnet_by_the_manual(faces.tolist(), v, 20) for v in range(len(vertices))]
    assert spiral_indices(vertices, faces, 20, order="spiralnet++").tolist() == expected


def test_spiralnet_turns_to_the_nearest_in_space_when_rings_run_out():
    vertices, faces = unwelded(*sheet(7, 7))
    expected = (
        torch.cdist(vertices.double(), vertices.double())
        .square()
        .round()
        .fill_diagonal_(-1)
        .argsort(stable=True)
    )
    assert torch.equal(spiral_indices(vertices, faces, 14, order="spiralnet++"), expected[:, :14])
    assert spiral_indices(*TETRAHEDRON, 5, order="spiralnet++")[3].tolist() == [3, 0, 1, 2, -1]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("seed", range(6))
def test_awkward_meshes_give_valid_spirals(order, seed, threads):
    torch.manual_seed(seed)
    three_on_an_edge = torch.rand(5, 3), torch.tensor([[0, 1, 2], [1, 0, 3], [0, 1, 4]])
    two_fans = torch.rand(7, 3), torch.tensor([[0, 1, 2], [0, 2, 3], [0, 4, 5], [0, 5, 6]])
    soup = torch.rand(300, 3), torch.randint(300, (100 * seed, 3))
    vertices, faces = joined(three_on_an_edge, two_fans, soup, bowl())
    indices = assert_valid(vertices, faces, order)
    if order == "nearest":
        edges = geomops.Topology(faces).edges
        for vertex, row in enumerate(indices.tolist()):
            neighbors = set(edges[(edges == vertex).any(1)].flatten().tolist()) - {vertex}
            assert set(row[1 : len(neighbors) + 1]) <= neighbors


@pytest.mark.parametrize("order", ORDERS)
def test_a_hub_and_many_equal_points_do_not_hang(order):
    rim = torch.arange(100_000)
    faces = torch.stack([torch.full_like(rim, len(rim)), rim, rim.roll(1)], dim=1)
    assert_valid(torch.zeros(150_000, 3), faces, order)


@pytest.mark.parametrize("name", ["generated", *(name for name in REAL_MESHES if (MESHES / name).exists())])
@pytest.mark.parametrize("order", ORDERS)
def test_whole_meshes_give_valid_spirals(request, name, order):
    if name == "generated":
        mesh = joined(geomops.icosphere(3), sheet(30, 20), unwelded(*geomops.icosphere(1)))
    else:
        mesh = request.getfixturevalue("real_mesh")(name)
    assert_valid(*mesh, order)


def test_minus_one_reads_zeros_and_sends_no_gradient(backend):
    spirals = Spirals([[0, -1], [-1, 1], [-1, -1]]).to(backend.device)
    x, weight = backend.tensor([[1], [2], [torch.nan]]), backend.tensor([[3, 5]])
    (y,), (by_x, _) = with_gradients(lambda x, weight: spiral_conv(x, spirals, weight), [x, weight])
    assert y.flatten().tolist() == [3, 10, 0]
    assert by_x[2] == 0


@pytest.mark.parametrize("api", [geomops, reference], ids=["op", "reference"])
@pytest.mark.parametrize(
    ("activation", "below_zero"),
    [(None, lambda y: y), ("relu", lambda y: 0), ("elu", math.expm1), ("leaky_relu", lambda y: y / 100)],
)
def test_both_forms_by_hand(api, activation, below_zero):
    x, spirals = torch.tensor([[1.0, 2], [3, 4], [5, 6]]), Spirals([[2, 0], [1, -1]], 3)
    weight, bias = torch.tensor([[1.0, 0, 2, -1], [0, -1, 1, 1]]), torch.tensor([0.5, 1])
    dense = api.spiral_conv(x, spirals, weight, bias, activation=activation)
    assert_close(dense, [[5.5, below_zero(-2)], [3.5, below_zero(-3)]])
    weight = torch.tensor([[1.0, 2], [-1, 3]])
    depthwise = api.spiral_depthwise_conv(x, spirals, weight, bias, activation=activation)
    assert_close(depthwise, [[7.5, 1], [3.5, below_zero(-3)]])


@pytest.mark.parametrize("api", [geomops, reference], ids=["op", "reference"])
@pytest.mark.parametrize("name", ["spiral_conv", "spiral_depthwise_conv"])
def test_an_unknown_activation_is_refused(api, name):
    with pytest.raises(ValueError, match="activation"):
        getattr(api, name)(torch.ones(3, 1), RING, torch.ones(1, 2), activation="gelu")


def test_the_vertex_count_defaults_to_what_the_indices_need():
    assert [Spirals(indices).num_vertices for indices in ([[0], [0], [1]], [[4]])] == [3, 5]
    assert Spirals([[4]], 9).num_vertices == 9


SHAPES = [
    (3, 32, 9),
    (32, 3, 9),
    (32, 32, 9),
    (16, 64, 19),
    (64, 6, 7),
    (5, 40, 1),
    (1, 1, 4),
    (300, 33, 2),
    (50, 290, 7),
    (2, 700, 2),
    (4, 17, 73),
    (37, None, 9),
]


@pytest.mark.parametrize(("channels", "out_channels", "length"), SHAPES)
@pytest.mark.parametrize(
    ("batch", "rows", "lowest"), [(1, 431, 0), (3, 100, -1), (2, 500, -1), (1, 5, 0), (3, 32, -1), (1, 97, 0)]
)
def test_shapes_of_every_path(fast_backend, channels, out_channels, length, batch, rows, lowest, threads):
    spirals = Spirals(torch.randint(lowest, 431, (rows, length)), 431)
    shape = (channels, length) if out_channels is None else (out_channels, channels * length)

    def call(api, lists):
        function = api.spiral_depthwise_conv if out_channels is None else api.spiral_conv
        return lambda x, weight, bias: function(x, lists, weight, bias, activation="elu")

    inputs = [torch.randn(batch, 431, channels), torch.randn(shape) / shape[1] ** 0.5, torch.randn(shape[0])]
    for dtype in torch.float32, torch.float64:
        tensors = [fast_backend.tensor(x, dtype) for x in inputs]
        assert_matches_reference(
            call(geomops, spirals.to(fast_backend.device)), call(reference, spirals), tensors
        )


@pytest.mark.parametrize(("channels", "out_channels"), [(15, 16), (16, 15), (21, 147), (290, 301)])
@pytest.mark.parametrize(("batch", "vertices"), [(1, 401), (3, 200), (37, 23), (2, 31), (1, 93), (1, 94)])
def test_slots_that_hold_few_vertices(fast_backend, threads, channels, out_channels, batch, vertices):
    """Each is then multiplied once per slot. Small integers make every dtype's sums exact."""
    indices = torch.randint(vertices // 5, (vertices + 3, 4)) * 5
    indices[:, 1], indices[:, 2], indices[::7, 3] = -1, vertices - 1, -1
    spirals = Spirals(indices, vertices).to(fast_backend.device)
    shapes = (batch, vertices, channels), (out_channels, 4 * channels), (out_channels,)
    inputs = [torch.randint(-2, 3, shape).float().requires_grad_() for shape in shapes]
    gathered = torch.nn.functional.pad(inputs[0], (0, 0, 0, 1))[:, indices].flatten(2)
    expected = torch.nn.functional.linear(gathered, *inputs[1:])
    upstream = torch.randint_like(expected, -2, 3)
    gradients = torch.autograd.grad(expected, inputs, upstream)
    for dtype, needs in (torch.float32, (0, 1)), (torch.float64, (0,)), (torch.bfloat16, (1,)):
        given = [
            x.detach().to(fast_backend.device, dtype).requires_grad_(i in needs) for i, x in enumerate(inputs)
        ]
        found = geomops.spiral_conv(given[0], spirals, *given[1:])
        assert torch.equal(found.cpu(), expected.to(dtype))
        found.backward(upstream.to(found))
        for i in needs:
            assert torch.equal(given[i].grad.cpu(), gradients[i].to(dtype))


@pytest.mark.parametrize("activation", [None, "elu"])
@pytest.mark.parametrize(
    ("channels", "out_channels", "offset"),
    [(2, 5, 0), (3, 32, 0), (21, 45, 1), (34, 70, 0), (600, 17, 0), (34, 70, 1)],
)
def test_bfloat16_rounds_only_the_result(fast_backend, threads, channels, out_channels, offset, activation):
    spirals = Spirals(torch.randint(-1, 50, (61, 5)), 50)
    x = torch.randn(3 * 50 * channels + offset).bfloat16()[offset:].view(3, 50, channels)
    weight, bias = torch.randn(out_channels, 5 * channels).bfloat16(), torch.randn(out_channels).bfloat16()
    given = [part.to(fast_backend.device) for part in (x, spirals, weight, bias)]
    exact = geomops.reference.spiral_conv(
        x.double(), spirals, weight.double(), bias.double(), activation=activation
    )
    assert_close(geomops.spiral_conv(*given, activation=activation), exact.bfloat16(), 2e-4)


def test_several_blocks_of_channels(device_backend):
    spirals = Spirals(torch.randint(-1, 40, (70, 2)), 40)
    moved, inputs = spirals.to(device_backend.device), [torch.randn(2, 40, 35), torch.randn(70, 70)]
    functions = lambda x, w: spiral_conv(x, moved, w), lambda x, w: reference.spiral_conv(x, spirals, w)
    assert_matches_reference(*functions, [device_backend.tensor(x) for x in inputs])


@pytest.mark.parametrize("batch", [7, 8, 19])
@pytest.mark.parametrize("activation", ["relu", "elu", "leaky_relu"])
def test_batches_on_both_sides_of_a_tile_of_items(device_backend, batch, activation):
    indices = torch.randint(-1, 9, (13, 3))
    spirals = Spirals(indices, 9).to(device_backend.device)

    def gather_then_linear(x, weight, bias):
        gathered = functional.pad(x, (0, 0, 0, 1))[:, indices].flatten(2)
        return getattr(functional, activation)(functional.linear(gathered, weight, bias))

    inputs = [device_backend.tensor(torch.randn(shape)) for shape in ((batch, 9, 5), (6, 15), (6,))]
    assert_matches_reference(
        lambda x, weight, bias: spiral_conv(x, spirals, weight, bias, activation=activation),
        gather_then_linear,
        inputs,
    )


def test_the_layer_has_spiralnets_state_and_serves_two_meshes():
    small, large = (spiral_indices(*geomops.icosphere(n), 9, order="spiralnet++") for n in (1, 2))
    layer = geomops.nn.SpiralConv(4, 600, small)
    assert layer.layer.weight.std().item() == pytest.approx((2 / 636) ** 0.5, rel=0.03)
    assert not layer.layer.bias.any()
    state = {"layer.weight": torch.randn(600, 36), "layer.bias": torch.randn(600)}
    layer.load_state_dict(state, strict=True)
    for indices, arguments in (small, ()), (large, (Spirals(large),)):
        x = torch.randn(2, len(indices), 4)
        assert_close(layer(x, *arguments), functional.linear(x[:, indices].flatten(2), *state.values()))


def test_the_layer_applies_its_activation():
    indices, x = torch.randint(20, (20, 3)), torch.randn(2, 20, 4)
    layer = geomops.nn.SpiralConv(4, 5, indices, activation="elu")
    assert_close(layer(x), functional.elu(x[:, indices].flatten(2) @ layer.layer.weight.T))


@pytest.mark.parametrize("kind", [geomops.nn.SpiralConv, geomops.nn.SeparableSpiralConv])
@pytest.mark.parametrize("bias", [False, True])
def test_a_layer_has_a_bias_on_request(kind, bias):
    assert any(name.endswith("bias") for name in kind(2, 3, RING, bias=bias).state_dict()) == bias


WRAPPERS = {
    "spectral_norm": torch.nn.utils.spectral_norm,
    "weight_norm": torch.nn.utils.weight_norm,
    "parametrised": torch.nn.utils.parametrizations.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_layer_trains_as_a_linear_one_does(wrapper):
    indices, x = torch.randint(20, (20, 3)), torch.randn(2, 20, 4)
    convolution, linear = geomops.nn.SpiralConv(4, 5, indices), torch.nn.Linear(12, 5)
    linear.load_state_dict(convolution.layer.state_dict())
    outputs = []
    for layer, call in (convolution.layer, convolution), (linear, lambda x: linear(x[:, indices].flatten(2))):
        torch.manual_seed(1)
        WRAPPERS[wrapper](layer)
        optimizer = torch.optim.SGD(layer.parameters(), 0.3)
        for _ in range(3):
            optimizer.zero_grad()
            call(x).square().mean().backward()
            optimizer.step()
        outputs.append(call(x))
    assert_close(*outputs)


def test_a_layer_saved_with_a_plain_linear_still_runs():
    indices, x = torch.randint(20, (20, 3)), torch.randn(2, 20, 4)
    convolution = geomops.nn.SpiralConv(4, 5, indices)
    convolution.layer = torch.nn.Linear(12, 5)
    assert_close(pickle.loads(pickle.dumps(convolution))(x), convolution.layer(x[:, indices].flatten(2)))


def test_the_separable_layer_equals_a_grouped_convolution():
    indices, x = torch.randint(20, (20, 9)), torch.randn(2, 20, 5)
    layer = geomops.nn.SeparableSpiralConv(5, 7, indices, activation="relu")
    patches = x[:, indices].flatten(0, 1).transpose(1, 2).reshape(40, 5, 3, 3)
    mixed = functional.conv2d(patches, layer.depthwise.view(5, 1, 3, 3), groups=5).view(2, 20, 5)
    assert_close(layer(x), layer.pointwise(mixed).relu())
    assert_close(layer(x, Spirals(indices[:6], 20)), layer.pointwise(mixed).relu()[:, :6])


def test_the_separable_layer_starts_with_filters_that_keep_the_variance():
    layer = geomops.nn.SeparableSpiralConv(2000, 1, RING)
    assert layer.depthwise.square().sum(1).mean().item() == pytest.approx(1, rel=0.05)


def test_pooling_takes_any_sparse_format():
    sparse = pytest.importorskip("scipy.sparse")
    dense, x = torch.randn(5, 8).relu(), torch.randn(2, 8, 3)
    halves = dense.to_sparse() / 2
    repeated = torch.sparse_coo_tensor(
        halves.indices().repeat(1, 2), halves.values().repeat(2), (5, 8), check_invariants=True
    )
    for matrix in (
        dense,
        repeated,
        dense.to_sparse_csr(),
        sparse.csc_matrix(dense.numpy()),
        sparse.coo_array(dense.double().numpy()),
    ):
        assert_close(geomops.nn.MeshPool(matrix)(x), dense @ x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Spirals([[0, 7]], 5), "index 7, but there are 5"),
        (lambda: Spirals([[0, -2]]), "negative index -2"),
        (lambda: spiral_conv(torch.ones(4, 2), RING, torch.ones(5, 4)), r"\(\.\.\., 3, C\).*\(4, 2\)"),
        (lambda: spiral_conv(torch.ones(3, 2), RING, torch.ones(5, 6)), r"\(5, 4\).*\(5, 6\)"),
        (
            lambda: spiral_conv(torch.ones(3, 2), RING, torch.ones(5, 4), torch.ones(4)),
            r"bias.*\(5\).*\(4,\)",
        ),
        (
            lambda: spiral_conv(torch.ones(3, 2), RING, torch.ones(5, 4).double()),
            "weight must be torch.float32",
        ),
        (lambda: geomops.nn.SeparableSpiralConv(2, 5, RING, activation="gelu"), "activation"),
        (lambda: spiral_indices(*TETRAHEDRON, 9, order="clockwise"), "order"),
        (lambda: spiral_indices(*TETRAHEDRON, 0, order="nearest"), "length"),
        (lambda: spiral_indices(*TETRAHEDRON, 10**6, order="nearest"), "at most 4096"),
        (lambda: geomops.nn.MeshPool(torch.eye(3))(torch.ones(4, 2)), r"\(\.\.\., 3, C\).*\(4, 2\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
