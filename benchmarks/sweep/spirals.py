import functools

import torch
from torch.nn import functional

import geomops
from benchmarks.works.spirals import gather_then_linear, plain_autoencoder

from .pair import TINY, Pair, row


def features(scale, channels):
    mesh = scale.mesh(odd=2345, large=400_000 // channels)
    indices = geomops.spiral_indices(mesh.vertices, mesh.faces, 9, order="spiralnet++")
    return indices, geomops.Spirals(indices), torch.randn(scale.pick(1, 7, 64), len(indices), channels)


def depthwise(indices, x, weight):
    return (x.index_select(1, indices.view(-1)).view(len(x), *indices.shape, -1) * weight.T).sum(2)


for channels, out_channels in (8, 8), (21, 45), (128, 128):

    @row(f"spiral_conv, {channels} → {out_channels}")
    def _(scale, channels=channels, out_channels=out_channels):
        indices, spirals, x = features(scale, channels)
        return Pair(
            lambda x, weight, bias: geomops.spiral_conv(x, spirals, weight, bias),
            functools.partial(gather_then_linear, indices),
            [x, torch.randn(out_channels, 9 * channels), torch.randn(out_channels)],
        )


@row("spiral_depthwise_conv")
def _(scale):
    indices, spirals, x = features(scale, 40)
    return Pair(
        lambda x, weight: geomops.spiral_depthwise_conv(x, spirals, weight),
        functools.partial(depthwise, indices),
        [x, torch.randn(40, 9)],
    )


@row("SpiralConv, 48 → 24, ELU")
def _(scale):
    indices, spirals, x = features(scale, 48)
    layer = geomops.nn.SpiralConv(48, 24, spirals, activation="elu").to(scale.dtype)
    parameters = list(layer.parameters())
    return Pair(layer, lambda x: functional.elu(gather_then_linear(indices, x, *parameters)), [x], parameters)


@row("SeparableSpiralConv, 48 → 24")
def _(scale):
    indices, spirals, x = features(scale, 48)
    layer = geomops.nn.SeparableSpiralConv(48, 24, spirals).to(scale.dtype)
    return Pair(
        layer,
        lambda x: layer.pointwise(depthwise(indices, x, layer.depthwise)),
        [x],
        list(layer.parameters()),
    )


@row("MeshAutoencoder")
def _(scale):
    mesh, channels = scale.mesh(odd=2345), scale.pick([8], [12, 20, 28], [32, 32, 32, 64])
    vertices, faces = geomops.icosphere(1) if scale.size == TINY else (mesh.vertices, mesh.faces)
    hierarchy = geomops.mesh_hierarchy(vertices, faces, [3] * len(channels))
    spirals = hierarchy.spirals(order="spiralnet++")
    model = geomops.nn.MeshAutoencoder(3, channels, 7, spirals, hierarchy.down, hierarchy.up).to(scale.dtype)
    plain = plain_autoencoder(spirals, *([m.to(scale.dtype) for m in side] for side in hierarchy[2:]))
    parameters, x = list(model.parameters()), torch.randn(scale.pick(1, 7, 8), len(vertices), 3)
    return Pair(model, lambda x: plain(x, *parameters), [x], parameters)
