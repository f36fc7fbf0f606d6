import functools

import torch
from torch.nn import functional

import geomops
from benchmarks.case import Problem, case, nbytes, plain

LEFT_OUT = {"built once, with no counterpart in PyTorch": "Spirals spiral_indices"}
LABEL = "{} × {}, {} → {}"
SIZES = [
    (32, 5000, 32, 32),
    (32, 5000, 64, 64),
    (32, 5000, 32, 3),
    (20, 5000, 3, 32),
    (1, 7000, 64, 128),
    (32, 778, 256, 256),
]
LAYERS = {"tiny": (1, 12, 48, 24), "odd": (7, 2345, 48, 24), "more": [(64, 8333, 48, 24)]}


def gather_then_linear(indices, x, weight, bias):
    return functional.linear(x.index_select(1, indices.view(-1)).view(len(x), len(indices), -1), weight, bias)


def depthwise(indices, x, weight):
    return (x.index_select(1, indices.view(-1)).view(len(x), *indices.shape, -1) * weight.T).sum(2)


def features(setting, batch, count, channels):
    indices = geomops.spiral_indices(*setting.mesh_of(count), 9, order="spiralnet++").to(setting.device)
    return indices, geomops.Spirals(indices), torch.randn(batch, len(indices), channels)


@case(
    "spiral_conv",
    LABEL,
    tiny=(1, 12, 21, 45),
    sizes=SIZES,
    odd=(7, 2345, 21, 45),
    more=[
        *[
            (batch, count, channels, channels)
            for batch, count in ((1, 12), (7, 2345))
            for channels in (8, 128)
        ],
        *[(64, 50_000, 8, 8), (64, 19_047, 21, 45), (64, 3125, 128, 128), (1, 50, 256, 256)],
    ],
    gpu=SIZES,
    gpu_also=("bfloat16",),
)
def convolution(setting, batch, count, channels, out_channels):
    indices, spirals, x = features(setting, batch, count, channels)
    weight, bias = torch.randn(out_channels, 9 * channels), torch.randn(out_channels)
    moved, flops = nbytes(x) * (1 + out_channels / channels), 2 * x[..., 0].numel() * weight.numel()
    return Problem(
        [x, weight, bias],
        lambda x, weight, bias: geomops.spiral_conv(x, spirals, weight, bias),
        plain(functools.partial(gather_then_linear, indices)),
        floor=((moved, flops), (moved + nbytes(x), 2 * flops)),
        graph=True,
    )


@case("spiral_depthwise_conv", tiny=(1, 12, 40), odd=(7, 2345, 40), more=[(64, 10_000, 40)])
def depthwise_convolution(setting, batch, count, channels):
    indices, spirals, x = features(setting, batch, count, channels)
    return Problem(
        [x, torch.randn(channels, 9)],
        lambda x, weight: geomops.spiral_depthwise_conv(x, spirals, weight),
        plain(functools.partial(depthwise, indices)),
        floor=((2 * nbytes(x), 0), (3 * nbytes(x), 0)),
    )


@case("SpiralConv, with ELU", LABEL, **LAYERS)
def layer(setting, batch, count, channels, out_channels):
    indices, spirals, x = features(setting, batch, count, channels)
    module = geomops.nn.SpiralConv(channels, out_channels, spirals, activation="elu")
    parameters = list(module.to(setting.device, setting.dtype).parameters())
    peers = plain(lambda x: functional.elu(gather_then_linear(indices, x, *parameters)))
    return Problem([x], module, peers, parameters=parameters)


@case("SeparableSpiralConv", LABEL, **LAYERS)
def separable_layer(setting, batch, count, channels, out_channels):
    indices, spirals, x = features(setting, batch, count, channels)
    module = geomops.nn.SeparableSpiralConv(channels, out_channels, spirals).to(setting.device, setting.dtype)
    pointwise, weight = module.pointwise, module.depthwise
    peers = plain(lambda x: pointwise(depthwise(indices, x, weight)))
    return Problem([x], module, peers, parameters=list(module.parameters()))
