"""New sizes of input reuse the Triton kernels that earlier ones compiled."""

import importlib

import pytest
import torch

import geomops

from .support import with_gradients

tl = pytest.importorskip("triton.language")
FILES = (
    "heatmap.common",
    "heatmap.records",
    "heatmap.heatmap_divergence",
    "heatmap.soft_argmax",
    "sparse.sparse_product",
    "spiral.spiral_conv",
)


@pytest.fixture
def variants(gpu, monkeypatch):
    """Collects what Triton would specialise each launch on, and runs nothing."""
    found = set()

    def facts(value, specialised):
        if isinstance(value, torch.Tensor):
            return value.dtype
        if isinstance(value, tuple):
            return tuple(facts(part, True) for part in value)
        return (value == 1, value % 16 == 0) if specialised and type(value) is int else type(value)

    def record(kernel, programs, *arguments, **constants):
        options = getattr(kernel, "kwargs", None) or vars(kernel)
        free, types = options["do_not_specialize"] or (), kernel.fn.__annotations__
        key = [
            value if types[name] is tl.constexpr else facts(value, name not in free)
            for name, value in zip(kernel.arg_names, arguments, strict=False)
        ]
        found.add((kernel.fn.__name__, *key, *constants.items()))

    for module in FILES:
        monkeypatch.setattr(importlib.import_module(f"geomops.kernels.{module}"), "launch", record)
    return found


def heatmaps(height, width):
    logits, centers = torch.empty(height % 5 + 1, height, width, device="cuda"), torch.zeros(2, device="cuda")
    with_gradients(lambda x: geomops.soft_argmax(x, 2), [logits])
    with_gradients(lambda x: geomops.heatmap_divergence(x, centers, 1.0, coords="pixel"), [logits])


def meshes(batch, vertices):
    indices = torch.randint(vertices, (vertices, 3)).to("cuda")
    topology, spirals = geomops.Topology(indices, vertices), geomops.Spirals(indices, vertices)
    x, weight = torch.empty(batch - 64, vertices, 3, device="cuda"), torch.empty(8, 9, device="cuda")
    with_gradients(lambda x: geomops.laplacian_loss(x, topology), [x])
    with_gradients(lambda x, weight: geomops.spiral_conv(x, spirals, weight), [x, weight])


@pytest.mark.parametrize(("call", "most"), [(heatmaps, 15), (meshes, 9)], ids=["heatmaps", "meshes"])
def test_a_hundred_sizes_need_few_kernels(variants, call, most):
    for first, second in torch.randint(65, 130, (100, 2)).tolist():
        call(first, second)
    assert 0 < len(variants) <= most
