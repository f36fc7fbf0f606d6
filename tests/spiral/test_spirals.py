import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils import prune

import geomops
from geomops import Spirals, reference, spiral_conv, spiral_indices
from tests.meshes import bowl, joined, sheet, unwelded
from tests.support import REAL_MESHES, assert_close, assert_matches_reference, with_gradients

ORDERS = "nearest", "spiralnet++"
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
    rim = torch.arange(200_000)
    faces = torch.stack([torch.full_like(rim, len(rim)), rim, rim.roll(1)], dim=1)
    assert_valid(torch.zeros(300_000, 3), faces, order)


@pytest.mark.parametrize("name", REAL_MESHES)
@pytest.mark.parametrize("order", ORDERS)
def test_real_meshes_give_valid_spirals(real_mesh, name, order):
    assert_valid(*real_mesh(name), order)


def test_minus_one_reads_zeros_and_sends_no_gradient(backend):
    spirals = Spirals([[0, -1], [-1, 1], [-1, -1]]).to(backend.device)
    x, weight = backend.tensor([[1], [2], [torch.nan]]), backend.tensor([[3, 5]])
    (y,), (by_x, _) = with_gradients(lambda x, weight: spiral_conv(x, spirals, weight), [x, weight])
    assert y.flatten().tolist() == [3, 10, 0]
    assert by_x[2] == 0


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
    (37, None, 9),
]


@pytest.mark.parametrize(("channels", "out_channels", "length"), SHAPES)
@pytest.mark.parametrize(("batch", "rows", "lowest"), [(1, 431, 0), (7, 100, -1), (3, 500, -1)])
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


@pytest.mark.parametrize("activation", [None, "elu"])
@pytest.mark.parametrize(
    ("channels", "out_channels", "offset"), [(2, 5, 0), (34, 70, 0), (600, 17, 0), (34, 70, 1)]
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


def small_autoencoder():
    counts = 30, 12, 5
    spirals = [torch.randint(n, (n, 4)) for n in counts[:2]]
    down = [torch.eye(30)[torch.randperm(30)[:12]].to_sparse(), (torch.randn(5, 12) - 1).relu().to_sparse()]
    up = [torch.randn(a, b).relu().to_sparse() for a, b in ((30, 12), (12, 5))]
    return geomops.nn.MeshAutoencoder(3, [4, 6], 7, spirals, down, up), spirals, down, up


def test_the_autoencoder_computes_spiralnets_function_from_its_keys():
    model, spirals, down, up = small_autoencoder()
    shapes = {
        "en_layers.0.conv.layer": (4, 12),
        "en_layers.1.conv.layer": (6, 16),
        "en_layers.2": (7, 30),
        "de_layers.0": (30, 7),
        "de_layers.1.conv.layer": (6, 24),
        "de_layers.2.conv.layer": (4, 24),
        "de_layers.3.layer": (3, 16),
    }
    layers = [(torch.randn(shape) / 3, torch.randn(shape[0])) for shape in shapes.values()]
    model.load_state_dict(
        {
            f"{name}.{kind}": x
            for name, pair in zip(shapes, layers, strict=True)
            for kind, x in zip(("weight", "bias"), pair, strict=True)
        }
    )

    def convolve(x, level, layer):
        return functional.linear(x[:, spirals[level]].flatten(2), *layers[layer])

    x = y = torch.randn(2, 30, 3)
    for level in 0, 1:
        y = down[level].to_dense() @ functional.elu(convolve(y, level, level))
    latent = functional.linear(y.flatten(1), *layers[2])
    y = functional.linear(latent, *layers[3]).view(2, 5, 6)
    for level in 1, 0:
        y = functional.elu(convolve(up[level].to_dense() @ y, level, 5 - level))
    assert_close((model.encode(x), model(x)), (latent, convolve(y, 0, 6)))


def test_the_autoencoder_saves_whole(tmp_path):
    model, x = small_autoencoder()[0].double(), torch.randn(30, 3, dtype=torch.float64)
    model.save(tmp_path / "model.pt")
    assert_close(geomops.nn.MeshAutoencoder.load(tmp_path / "model.pt")(x), model(x), 0)
    torch.save({**torch.load(tmp_path / "model.pt", weights_only=True), "version": 99}, tmp_path / "newer.pt")
    with pytest.raises(ValueError, match="version 99"):
        geomops.nn.MeshAutoencoder.load(tmp_path / "newer.pt")


RING = Spirals([[0, 1], [1, 2], [2, 0]])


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
        (lambda: spiral_conv(torch.ones(3, 2), RING, torch.ones(5, 4), activation="gelu"), "activation"),
        (lambda: spiral_indices(*TETRAHEDRON, 9, order="clockwise"), "order"),
        (lambda: spiral_indices(*TETRAHEDRON, 0, order="nearest"), "length"),
        (lambda: spiral_indices(*TETRAHEDRON, 10**6, order="nearest"), "at most 4096"),
        (lambda: geomops.nn.MeshPool(torch.eye(3))(torch.ones(4, 2)), r"\(\.\.\., 3, C\).*\(4, 2\)"),
        (
            lambda: geomops.nn.MeshAutoencoder(3, [4], 2, [RING], [torch.ones(2, 4)], [torch.ones(4, 2)]),
            "level 0",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
