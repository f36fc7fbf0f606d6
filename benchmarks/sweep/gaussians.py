import torch

import geomops
from benchmarks.works.gaussians import plain_gaussians

from .pair import Pair, row


def gaussians(scale):
    point_count, count = scale.pick((5, 2), (3001, 77), (100_000, 256))
    return torch.randn(point_count, 3), torch.randn(count, 3), 0.2 + torch.rand(count, 3)


@row("gaussian_field, scales")
def _(scale):
    def plain(points, means, scales):
        return (((points[:, None] - means) / scales).square().sum(-1) / -2).exp().sum(1)

    return Pair(lambda p, m, s: geomops.gaussian_field(p, m, scales=s), plain, list(gaussians(scale)))


@row("gaussian_field, rotations and weights")
def _(scale):
    points, means, scales = gaussians(scale)
    return Pair(
        lambda p, m, s, r, w: geomops.gaussian_field(p, m, scales=s, rotations=r, weights=w),
        plain_gaussians,
        [points, means, scales, torch.randn(len(means), 4), torch.randn(len(means))],
    )
