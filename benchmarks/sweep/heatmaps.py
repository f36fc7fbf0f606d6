import torch

import geomops
from benchmarks.works.heatmaps import by_marginals

from .pair import Pair, row


def maps(scale, ndim=2):
    shapes = {
        1: [(1, 2, 9), (13, 19, 333), (640, 17, 512)],
        2: [(1, 2, 7, 5), (13, 19, 45, 37), (640, 17, 64, 48)],
        3: [(1, 2, 3, 7, 5), (3, 19, 21, 45, 37), (4, 17, 96, 96, 96)],
    }
    return 3 * torch.randn(scale.pick(*shapes[ndim]))


def pixels(x, dtype):
    """(H * W, 2)."""
    return torch.cartesian_prod(*map(torch.arange, x.shape[-2:])).flip(1).to(dtype)


for ndim in 1, 2, 3:

    @row(f"soft_argmax, {ndim}D")
    def _(scale, ndim=ndim):
        x = maps(scale, ndim)
        return Pair(lambda x: geomops.soft_argmax(x, ndim), by_marginals(x.to(scale.dtype), ndim), [x])


@row("soft_argmax, channels last")
def _(scale):
    x = maps(scale).contiguous(memory_format=torch.channels_last)
    positions = pixels(x, scale.dtype)

    def plain(x):
        return x.permute(0, 2, 3, 1).flatten(1, 2).softmax(1).mT @ positions

    return Pair(lambda x: geomops.soft_argmax(x, 2), plain, [x])


@row("soft_argmax, debiased")
def _(scale):
    x = maps(scale)
    positions = pixels(x, scale.dtype)

    def plain(x):
        x = x.flatten(-2)
        x = x - x.amax(-1, keepdim=True)
        weights = (x.exp() - (x.mean(-1, keepdim=True) / 2).exp()).relu()
        return weights @ positions / weights.sum(-1, keepdim=True)

    return Pair(lambda x: geomops.soft_argmax(x, 2, debias=True), plain, [x])


@row("soft_argmax, window")
def _(scale):
    x = maps(scale)
    (height, width), box = x.shape[-2:], pixels(torch.empty(5, 5), torch.int64) - 2

    def plain(x):
        x = x.flatten(-2)
        peak = x.argmax(-1, keepdim=True)
        column, line = peak % width + box[:, 0], peak // width + box[:, 1]
        outside = (column < 0) | (column >= width) | (line < 0) | (line >= height)
        near = x.gather(-1, (line * width + column).masked_fill(outside, 0))
        weights = near.masked_fill(outside, -torch.inf).softmax(-1)
        return torch.stack([(weights * column).sum(-1), (weights * line).sum(-1)], -1)

    return Pair(lambda x: geomops.soft_argmax(x, 2, window=5), plain, [x])


@row("soft_argmax, weights")
def _(scale):
    x = maps(scale).abs()
    positions = pixels(x, scale.dtype)

    def plain(x):
        x = x.flatten(-2)
        return x @ positions / x.sum(-1, keepdim=True)

    return Pair(lambda x: geomops.soft_argmax(x, 2, from_logits=False), plain, [x])


@row("SoftArgmax, learned beta")
def _(scale):
    x = maps(scale)
    layer, positions = geomops.nn.SoftArgmax(2, learn_beta=True).to(scale.dtype), pixels(x, scale.dtype)
    return Pair(layer, lambda x: (layer.beta * x.flatten(-2)).softmax(-1) @ positions, [x], [layer.beta])


@row("heatmap_moments")
def _(scale):
    x = maps(scale) / 3
    positions = pixels(x, scale.dtype)
    products = (positions[:, :, None] * positions[:, None]).flatten(1)

    def plain(x):
        p = x.flatten(-2).softmax(-1)
        mean = p @ positions
        return (p @ products).unflatten(-1, (2, 2)) - mean[..., None] * mean[..., None, :]

    return Pair(lambda x: geomops.heatmap_moments(x, 2).covariance, plain, [x])


@row("heatmap_divergence, JS from a Gaussian")
def _(scale):
    x = maps(scale)
    centers = (4 * torch.rand(*x.shape[:2], 2)).bfloat16().to(scale.dtype)
    lines, columns = (torch.arange(n, dtype=scale.dtype) for n in x.shape[-2:])

    def plain(x):
        down = ((lines - centers[..., 1:]).square() / -8).softmax(-1)
        across = ((columns - centers[..., :1]).square() / -8).softmax(-1)
        p, q = x.flatten(-2).softmax(-1), (down[..., None] * across[..., None, :]).flatten(-2)
        mixture = ((p + q) / 2 + 1e-24).log()
        return (p * ((p + 1e-24).log() - mixture) + q * ((q + 1e-24).log() - mixture)).sum(-1) / 2

    return Pair(lambda x: geomops.heatmap_divergence(x, centers, 2.0, coords="pixel"), plain, [x])


@row("heatmap_divergence, squared error from maps")
def _(scale):
    x = maps(scale)
    target = torch.rand(x.shape).to(scale.dtype)

    def plain(x):
        q = target.flatten(-2)
        return (x.flatten(-2).softmax(-1) - q / q.sum(-1, keepdim=True)).square().sum(-1)

    return Pair(lambda x: geomops.heatmap_divergence(x, target=target, ndim=2, kind="mse"), plain, [x])
