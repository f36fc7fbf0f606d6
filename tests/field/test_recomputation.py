"""The gradient of sample_grid is that of the forward that ran, or an error."""

import gc
import itertools
import weakref

import pytest
import torch
from torch import nn

import geomops
from geomops import Grid, MeshSDF, sample_grid
from geomops.fields import sampling
from geomops.shapes import blob
from tests.support import assert_close

RECOMPUTE = pytest.mark.parametrize("recompute", [False, True])


def small_grid(backend):
    return Grid(-1, 1, (9, 8, 7), device=backend.device)


def network_on(backend, *middle):
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), *middle, nn.Linear(8, 1)).to(backend.device)


def gradients(values, inputs):
    return torch.autograd.grad(values.sin().sum(), list(inputs))


def assert_right_or_refused(recompute, values, inputs, expected):
    if recompute:
        with pytest.raises(RuntimeError, match="another result in the backward"):
            gradients(values, inputs)
    else:
        assert_close(gradients(values, inputs), expected)


@RECOMPUTE
def test_a_closure_over_a_loop_variable(device_backend, recompute):
    radii = [device_backend.tensor(r, grad=True) for r in (0.3, 0.6)]
    grid, loss = Grid(-1, 1, (128,) * 3, device=device_backend.device), 0
    for r in radii:
        loss += sample_grid(lambda p: (p.norm(dim=1) - r) ** 2, grid, recompute=recompute).mean()  # noqa: B023
    if recompute:
        with pytest.raises(RuntimeError, match="another result in the backward"):
            loss.backward()
    else:
        loss.backward()
        assert [r.grad.item() for r in radii] == pytest.approx([-1.336, -0.736], abs=1e-3)


@RECOMPUTE
def test_functional_call(device_backend, recompute):
    class Volume(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network_on(device_backend)

        def forward(self, **options):
            return sample_grid(self.network, small_grid(device_backend), **options)

    model, other = Volume(), Volume()
    options = {"chunk_size": 100, "recompute": recompute}
    values = torch.func.functional_call(model, dict(other.named_parameters()), (), options)
    assert_right_or_refused(recompute, values, other.parameters(), gradients(other(), other.parameters()))


@RECOMPUTE
def test_a_mesh_that_is_updated_before_the_backward(device_backend, recompute, monkeypatch):
    monkeypatch.setattr(sampling, "_LATTICE_NODES", 1)  # Several slabs, as at 208³.
    vertices, faces = blob(1)
    vertices = device_backend.tensor(vertices, grad=True)
    sdf, grid = MeshSDF(vertices, faces), Grid(-1.2, 1.3, (33, 4, 5), device=device_backend.device)
    expected = gradients(sdf(grid.points().view(-1, 3)), [vertices])
    assert_close(gradients(sample_grid(sdf, grid, recompute=recompute), [vertices]), expected)
    values = sample_grid(sdf, grid, recompute=recompute)
    sdf.update(0.5 * vertices)
    assert_right_or_refused(recompute, values, [vertices], expected)


@RECOMPUTE
def test_a_change_that_a_zero_layer_hides(device_backend, recompute):
    network, grid, shift = network_on(device_backend), small_grid(device_backend), 0.0
    nn.init.zeros_(network[-1].weight)
    expected = gradients(network(grid.points()), network.parameters())
    values = sample_grid(lambda p: network(p + shift), grid, chunk_size=100, recompute=recompute)
    shift = 0.5
    assert_right_or_refused(recompute, values, network.parameters(), expected)


@RECOMPUTE
def test_weights_that_change_in_place_raise(device_backend, recompute):
    network = network_on(device_backend)
    values = sample_grid(network, small_grid(device_backend), chunk_size=100, recompute=recompute)
    with torch.no_grad():
        network[-1].weight.add_(1e-3)
    with pytest.raises(RuntimeError, match=r"inplace|another result"):
        values.sum().backward()


@RECOMPUTE
def test_a_field_that_is_constant_in_its_first_chunks(device_backend, recompute):
    weight, grid = device_backend.tensor(2.0, grad=True), small_grid(device_backend)

    def field(p):
        return (weight * p[:, 0].relu()).square() if (p[:, 0] > 0).any() else torch.zeros_like(p[:, 0]).long()

    found = sample_grid(field, grid, chunk_size=100, recompute=recompute)
    expected = field(grid.points().view(-1, 3)).view(grid.shape)
    assert_close((found, *gradients(found, [weight])), (expected, *gradients(expected, [weight])))


@pytest.mark.parametrize("kind", ["dropout", "autocast", "eikonal", "gaussians", "lookup"])
def test_recomputing_an_unchanged_field_gives_the_same_gradients(device_backend, kind):
    network, grid = (
        network_on(device_backend, nn.Dropout(0.5 * (kind == "dropout"))),
        small_grid(device_backend),
    )
    means, volume = (device_backend.tensor(torch.rand(shape), grad=True) for shape in ((300, 3), grid.shape))

    def eikonal(p):
        (slopes,) = torch.autograd.grad(network(p.requires_grad_()).sum(), p, create_graph=True)
        return slopes.norm(dim=1)

    field, leaf = {
        "eikonal": (eikonal, network[0].weight),
        "gaussians": (lambda p: geomops.gaussian_field(p, means, scales=torch.full_like(means, 0.1)), means),
        "lookup": (lambda p: geomops.grid_sdf(0.9 * p, volume, grid).square(), volume),
    }.get(kind, (network, network[0].weight))

    def derivatives(recompute):
        torch.manual_seed(1)
        with torch.autocast(device_backend.device, torch.bfloat16, enabled=kind == "autocast"):
            values = sample_grid(field, grid, chunk_size=300, recompute=recompute)
        (first,) = torch.autograd.grad(values.sin().sum(), leaf, create_graph=True)
        return values, first, *gradients(first, [leaf]), torch.rand(3, device=device_backend.device)

    assert_close(derivatives(True), derivatives(False))


@RECOMPUTE
def test_calls_and_activations(recompute):
    weight, activations = torch.tensor(2.0, requires_grad=True), []

    def field(points):
        hidden = (weight * points).tanh()
        activations.append(weakref.ref(hidden.untyped_storage()))
        return hidden.sum(1)

    gc.disable()
    try:
        values = sample_grid(field, Grid(-1, 1, (5, 5, 4)), chunk_size=25, recompute=recompute)
        assert [x() is None for x in activations] == [recompute] * 4
        values.sum().backward()
        assert [x() for x in activations] == [None] * (8 if recompute else 4)
    finally:
        gc.enable()


def test_activations_that_cannot_fit_are_refused_on_the_way(monkeypatch):
    weight, grid = torch.tensor(2.0, requires_grad=True), Grid(0, 1, (10, 10))
    peaks = itertools.count(10**8, 10**8)
    monkeypatch.setattr(sampling, "_peak_host_bytes", lambda: next(peaks))
    monkeypatch.setattr(sampling, "host_memory", lambda: 4e9)
    with pytest.raises(MemoryError, match=r"10\.0 GB.*recompute=True"):
        sample_grid(lambda p: weight * p[:, 0], grid, chunk_size=1)
    for options in {"chunk_size": 1, "recompute": True}, {"chunk_size": 4}:
        assert_close(sample_grid(lambda p: weight * p[:, 0], grid, **options), 2 * grid.points()[..., 0])


def test_recompute_under_transforms_and_the_compiler():
    def total(r):
        return sample_grid(
            lambda p: (p * r).sin().sum(1), Grid(0, 1, (4, 4)), chunk_size=5, recompute=True
        ).sum()

    r = torch.tensor(0.7, requires_grad=True)
    (expected,) = torch.autograd.grad(total(r), r)
    assert_close(torch.func.grad(total)(r), expected)
    assert_close(torch.func.jacfwd(total)(r), expected)
    assert_close(torch.autograd.grad(torch.compile(total, backend="aot_eager")(r), r)[0], expected)
