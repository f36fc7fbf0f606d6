import torch

import geomops
from tests.case import Case, normal

VERTICES, LENGTH = 23, 5


def spirals(rows):
    indices = torch.randint(-1, VERTICES, (rows, LENGTH))
    indices[0, 0] = 0
    return geomops.Spirals(indices, VERTICES)


def convolution(channels, out_channels, activation, rows=VERTICES, main=False):
    """An `out_channels` of None gives the depthwise form."""
    shape = (channels, LENGTH) if out_channels is None else (out_channels, LENGTH * channels)
    name = "spiral_depthwise_conv" if out_channels is None else "spiral_conv"
    return Case(
        "spiral_conv",
        f"{channels}-{out_channels or 'depthwise'}-{activation}",
        lambda batch: [
            normal(*batch, VERTICES, channels),
            normal(*shape) / shape[1] ** 0.5,
            normal(shape[0]),
        ],
        lambda api, lists, *tensors: getattr(api, name)(
            tensors[0], lists, *tensors[1:], activation=activation
        ),
        lambda: spirals(rows),
        batched=1,
        main=main,
    )


CASES = [
    convolution(7, 18, None, main=True),
    convolution(2, 9, "elu"),
    convolution(17, 2, "relu", rows=11),
    convolution(19, None, "leaky_relu"),
]

SPHERE = geomops.Spirals(geomops.spiral_indices(*geomops.icosphere(3), 9, order="nearest"))


def full_size(channels, out_channels, *dtypes):
    function = geomops.spiral_depthwise_conv if out_channels is None else geomops.spiral_conv
    weight = (channels, 9) if out_channels is None else (out_channels, 9 * channels)
    shapes = [(4, SPHERE.num_vertices, channels), weight, weight[:1]]
    return (
        function.__name__,
        lambda x, *parameters: function(x, SPHERE, *parameters, activation="elu"),
        shapes,
        dtypes,
    )


FULL_SIZE = [
    full_size(32, 32, torch.float32, "tf32", torch.bfloat16, torch.float64),
    full_size(256, 256, torch.float32, "tf32", torch.float16),
    full_size(3, 32, torch.bfloat16),
    full_size(32, 3, torch.float32),
    full_size(64, None, torch.bfloat16),
]
