"""MeshAutoencoder, its data statistics, and its files."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from geomops.nn import MeshAutoencoder
from tests.support import assert_close, with_gradients

SAVED = Path(__file__).parents[1] / "saved"


def small_autoencoder(**data):
    counts = 30, 12, 5
    spirals = [torch.randint(n, (n, 4)) for n in counts[:2]]
    down = [torch.eye(30)[torch.randperm(30)[:12]].to_sparse(), (torch.randn(5, 12) - 1).relu().to_sparse()]
    up = [torch.randn(a, b).relu().to_sparse() for a, b in ((30, 12), (12, 5))]
    return MeshAutoencoder(3, [4, 6], 7, spirals, down, up, **data), spirals, down, up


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


def twins(**data):
    """A model without the data's statistics, and one with them that has loaded its state dict."""
    plain, spirals, down, up = small_autoencoder()
    model = MeshAutoencoder(3, [4, 6], 7, spirals, down, up, **data)
    model.load_state_dict(plain.state_dict())
    return plain, model


def data():
    return {
        "mean": 5 + torch.randn(30, 3),
        "deviation": 0.1 + torch.rand(30, 3),
        "faces": torch.randint(30, (9, 3)),
    }


@pytest.mark.parametrize(
    "given",
    [
        {"mean": (30, 3), "deviation": (30, 3)},
        {"mean": (3,)},
        {"deviation": ()},
        {"mean": (), "deviation": (30, 1)},
    ],
    ids=str,
)
def test_both_ends_are_in_the_units_of_the_data(given):
    given = {name: 0.5 + torch.rand(shape) for name, shape in given.items()}
    (plain, model), x = twins(**given), torch.randn(2, 30, 3)
    mean, deviation = given.get("mean", torch.zeros(())), given.get("deviation", torch.ones(()))
    assert_close(model.encode(x), plain.encode((x - mean) / deviation))
    assert_close(
        with_gradients(model, [x]),
        with_gradients(lambda x: mean + deviation * plain((x - mean) / deviation), [x]),
    )
    assert_close([model.mean, model.deviation], [mean.expand(30, 3), deviation.expand(30, 3)], 0)
    assert plain.mean is plain.deviation is plain.faces is model.faces is None


def test_a_coordinate_that_never_varies_decodes_to_its_mean():
    given, x = data(), torch.randn(30, 3)
    given["deviation"][4] = 0
    model, other = twins(**given)[1], x.index_fill(0, torch.tensor(4), 1e6)
    assert torch.equal(model(x)[4], given["mean"][4])
    assert torch.equal(model(x), model(other))


def test_a_model_in_16_bits_keeps_the_digits_of_the_mean():
    mean = 1000 + torch.randn(30, 3)
    model, x = twins(mean=mean, deviation=0.1)[1], mean + 0.1 * torch.randn(2, 30, 3)
    expected = model(x) - mean
    assert_close(model.half()(x) - mean, expected, 0.01)


def test_the_statistics_and_faces_move_and_copy_with_the_model(device_backend):
    given, x = data(), torch.randn(2, 30, 3)
    model = twins(**given)[1]
    for copied in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        copied.to(device_backend.device)
        assert_close(copied(x.to(device_backend.device)), model(x))
        assert torch.equal(copied.faces, given["faces"].to(device_backend.device))


def test_a_pickle_from_before_the_statistics_opens():
    model, x = small_autoencoder()[0], torch.randn(30, 3)
    assert {"statistics", "template"}.isdisjoint(vars(model)), "released pickles hold neither attribute"
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x), 0)


def test_a_model_with_statistics_traces_with_a_dynamic_batch():
    model, x = twins(**data())[1], torch.randn(5, 30, 3)
    program = torch.export.export(
        model, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}], strict=True
    )
    assert_close(program.module()(x), model(x))


@pytest.mark.parametrize("has_data", [False, True])
def test_the_autoencoder_saves_whole(tmp_path, has_data):
    given = (
        {name: x.double() / 3 if x.is_floating_point() else x for name, x in data().items()}
        if has_data
        else {}
    )
    model, x = small_autoencoder(**given)[0].double(), torch.randn(30, 3, dtype=torch.float64)
    model.save(tmp_path / "model.pt")
    loaded = MeshAutoencoder.load(tmp_path / "model.pt")
    assert_close(loaded(x), model(x), 0)
    assert torch.equal(loaded.faces, given["faces"]) if has_data else loaded.faces is None
    torch.save({**torch.load(tmp_path / "model.pt", weights_only=True), "version": 3}, tmp_path / "newer.pt")
    with pytest.raises(ValueError, match="version 3"):
        MeshAutoencoder.load(tmp_path / "newer.pt")


def test_a_file_of_version_2_decodes_to_a_mesh():
    """It holds the weights of autoencoder-1.pt, with a cube's faces and these statistics."""
    old, new = (MeshAutoencoder.load(SAVED / f"autoencoder-{version}.pt") for version in (1, 2))
    mean, deviation = torch.arange(24.0).view(8, 3), torch.tensor([1, 2, 0.5])
    latent = torch.ones(old.latent_size)
    assert_close(new.decode(latent), mean + deviation * old.decode(latent))
    assert new.faces.shape == (12, 3)
    assert old.faces is old.mean is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: MeshAutoencoder(3, [4], 2, [[[0], [1], [2]]], [torch.ones(2, 4)], [torch.ones(4, 2)]),
            "level 0",
        ),
        (lambda: MeshAutoencoder(3, [4], 2, [], [], []), "one entry per level"),
        (lambda: small_autoencoder(mean=torch.ones(29, 3)), r"mean must broadcast to \(30, 3\)"),
        (lambda: small_autoencoder(mean=torch.nan), "mean must be finite"),
        (lambda: small_autoencoder(mean=torch.ones(3, requires_grad=True)), "mean requires a gradient"),
        (lambda: small_autoencoder(deviation=-1), "deviation must not be negative"),
        (lambda: small_autoencoder(faces=[[0, 1, 30]]), "index 30, but there are 30"),
        (lambda: small_autoencoder(mean=1)[0](torch.ones(1, 3)), r"x must have shape \(\.\.\., 30, 3\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
