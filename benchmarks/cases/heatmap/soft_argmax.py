import functools

import torch

import geomops
from benchmarks.case import BOTH, FORWARD, Peer, Problem, case, plain, traffic

LEFT_OUT = {"only a container": "HeatmapMoments"}
MAPS = {"tiny": (1, 2, 7, 5), "odd": (13, 19, 45, 37), "more": [(640, 17, 64, 48)]}
PLANES = [(64, 17, 64, 48), (1, 17, 64, 48), (32, 21, 57, 43), (1, 1, 2048, 2048), (4096, 17, 8, 8)]


def pixels(setting, height, width):
    """(H * W, 2)."""
    return setting.put(torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1).float())


def by_marginals(logits, ndim):
    positions = [torch.arange(n).to(logits) for n in logits.shape[-ndim:]]

    def expectation(x):
        maps = x.flatten(-ndim).softmax(-1).view(x.shape)
        marginals = [
            maps.sum([a for a in range(-ndim, 0) if a != axis]) if ndim > 1 else maps
            for axis in range(-ndim, 0)
        ]
        return torch.stack(
            [(marginal * index).sum(-1) for marginal, index in zip(marginals, positions, strict=True)][::-1],
            -1,
        )

    return expectation


def kornia():
    from kornia.geometry.subpix import spatial_soft_argmax2d

    return functools.partial(spatial_soft_argmax2d, normalized_coordinates=False)


@case(
    "soft_argmax, 1D",
    tiny=(1, 2, 9),
    sizes=[(64, 17, 512)],
    odd=(13, 19, 333),
    more=[(640, 17, 512)],
    gpu=[(64, 17, 512)],
    also=("compiled",),
)
@case(
    "soft_argmax, 3D",
    tiny=(1, 2, 3, 7, 5),
    sizes=[(8, 17, 64, 64, 64)],
    odd=(3, 19, 21, 45, 37),
    more=[(4, 17, 96, 96, 96)],
    gpu=[(8, 17, 64, 64, 64), (32, 17, 64, 64, 64)],
    passes=(FORWARD, BOTH),
)
@case("soft_argmax, 2D", **MAPS, sizes=PLANES, gpu=[*PLANES, (2048, 17, 64, 48)], passes=(FORWARD, BOTH))
def soft_argmax(setting, *shape):
    x, ndim = 3 * torch.randn(shape), len(shape) - 2
    peers = plain(by_marginals(setting.put(x), ndim)) | ({"kornia": Peer(kornia)} if ndim == 2 else {})
    if ndim == 1:
        indices = setting.put(torch.arange(shape[-1]).float()[:, None])
        peers["matmul"] = lambda x: x.softmax(-1) @ indices
    # The peers' sums over 2048² pixels lose digits.
    options = {"tolerance": 1e-3, "floor": traffic([x]), "graph": x.numel() < 2**26}
    options["gradient_tolerance"] = 1e-2 if x[0, 0].numel() > 2**20 else 1e-3
    return Problem([x], lambda x: geomops.soft_argmax(x, ndim), peers, **options)


@case("soft_argmax, channels last", **MAPS, sizes=PLANES[:1])
def channels_last(setting, *shape):
    x = 3 * torch.randn(shape).contiguous(memory_format=torch.channels_last)
    positions = pixels(setting, *shape[-2:])

    def formula(x):
        return x.permute(0, 2, 3, 1).flatten(1, 2).softmax(1).mT @ positions

    return Problem([x], lambda x: geomops.soft_argmax(x, 2), plain(formula), floor=traffic([x]))


@case("soft_argmax, debiased", **MAPS)
def debiased(setting, *shape):
    x, positions = 3 * torch.randn(shape), pixels(setting, *shape[-2:])

    def formula(x):
        x = x.flatten(-2)
        x = x - x.amax(-1, keepdim=True)
        weights = (x.exp() - (x.mean(-1, keepdim=True) / 2).exp()).relu()
        return weights @ positions / weights.sum(-1, keepdim=True)

    return Problem([x], lambda x: geomops.soft_argmax(x, 2, debias=True), plain(formula), floor=traffic([x]))


@case("soft_argmax, window", **MAPS)
def window(setting, *shape):
    x, (height, width), box = 3 * torch.randn(shape), shape[-2:], pixels(setting, 5, 5).long() - 2

    def formula(x):
        x = x.flatten(-2)
        peak = x.argmax(-1, keepdim=True)
        column, line = peak % width + box[:, 0], peak // width + box[:, 1]
        outside = (column < 0) | (column >= width) | (line < 0) | (line >= height)
        near = x.gather(-1, (line * width + column).masked_fill(outside, 0))
        weights = near.masked_fill(outside, -torch.inf).softmax(-1)
        return torch.stack([(weights * column).sum(-1), (weights * line).sum(-1)], -1)

    return Problem([x], lambda x: geomops.soft_argmax(x, 2, window=5), plain(formula))


@case("soft_argmax, weights", **MAPS)
def weights(setting, *shape):
    x, positions = 3 * torch.randn(shape).abs(), pixels(setting, *shape[-2:])

    def formula(x):
        x = x.flatten(-2)
        return x @ positions / x.sum(-1, keepdim=True)

    return Problem([x], lambda x: geomops.soft_argmax(x, 2, from_logits=False), plain(formula))


@case("SoftArgmax, learned beta", **MAPS)
def learned_beta(setting, *shape):
    x, positions = 3 * torch.randn(shape), pixels(setting, *shape[-2:])
    layer = geomops.nn.SoftArgmax(2, learn_beta=True).to(setting.device, setting.dtype)
    beta = layer.beta
    peers = plain(lambda x: (beta * x.flatten(-2)).softmax(-1) @ positions)
    return Problem([x], layer, peers, parameters=[beta], floor=traffic([x]))


@case("heatmap_moments", **MAPS)
def moments(setting, *shape):
    x, positions = torch.randn(shape), pixels(setting, *shape[-2:])
    products = (positions[:, :, None] * positions[:, None]).flatten(1)

    def formula(x):
        p = x.flatten(-2).softmax(-1)
        mean = p @ positions
        return (p @ products).unflatten(-1, (2, 2)) - mean[..., None] * mean[..., None, :]

    return Problem(
        [x], lambda x: geomops.heatmap_moments(x, 2).covariance, plain(formula), floor=traffic([x])
    )
