import torch

import geomops
from benchmarks.case import Peer, Problem, case, compiled, plain, traffic

from .soft_argmax import MAPS

BATCH = [(64, 17, 64, 64)]


@case("heatmap_divergence, JS plus soft_argmax", tiny=(1, 2, 7, 5), sizes=BATCH, gpu=BATCH)
def with_soft_argmax(setting, *shape):
    x, centers = 3 * torch.randn(shape), setting.put(0.4 * torch.randn(*shape[:2], 2).clamp(-2, 2))

    def ours(x):
        distance = (geomops.soft_argmax(x, 2, coords="centers") - centers).norm(dim=-1)
        return distance + geomops.heatmap_divergence(x, centers, 1.0, coords="centers")

    def theirs():
        import dsntnn

        def loss(x):
            maps = dsntnn.flat_softmax(x)
            distance = dsntnn.euclidean_losses(dsntnn.dsnt(maps), centers)
            return distance + dsntnn.js_reg_losses(maps, centers, 1.0)

        return loss

    peers = {
        "dsntnn": Peer(theirs),
        "dsntnn, compiled": Peer(lambda: compiled(theirs()).prepare(), compiled=True),
    }
    return Problem([x], ours, peers, floor=traffic([x]))


@case("heatmap_divergence, JS from a Gaussian", **MAPS)
def from_gaussian(setting, *shape):
    x, centers = 3 * torch.randn(shape), setting.put((4 * torch.rand(*shape[:2], 2)).bfloat16())
    lines, columns = (setting.put(torch.arange(n).float()) for n in shape[-2:])

    def formula(x):
        down = ((lines - centers[..., 1:]).square() / -8).softmax(-1)
        across = ((columns - centers[..., :1]).square() / -8).softmax(-1)
        p, q = x.flatten(-2).softmax(-1), (down[..., None] * across[..., None, :]).flatten(-2)
        mixture = ((p + q) / 2 + 1e-24).log()
        return (p * ((p + 1e-24).log() - mixture) + q * ((q + 1e-24).log() - mixture)).sum(-1) / 2

    def ours(x):
        return geomops.heatmap_divergence(x, centers, 2.0, coords="pixel")

    return Problem([x], ours, plain(formula), floor=traffic([x]))


@case("heatmap_divergence, squared error from maps", **MAPS)
def from_maps(setting, *shape):
    x, target = 3 * torch.randn(shape), setting.put(torch.rand(shape))

    def formula(x):
        q = target.flatten(-2)
        return (x.flatten(-2).softmax(-1) - q / q.sum(-1, keepdim=True)).square().sum(-1)

    return Problem(
        [x], lambda x: geomops.heatmap_divergence(x, target=target, ndim=2, kind="mse"), plain(formula)
    )
