import functools
import math

import torch

import geomops
from benchmarks.setting import shape_name
from benchmarks.work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes

# Shape, ndim, and the targets of the forward and of both passes.
SHAPES = [
    ((64, 17, 64, 48), 2, 4, 3),
    ((8, 17, 64, 64, 64), 3, 12, 9),
    ((1, 17, 64, 48), 2, 2.5, 1.5),
    ((32, 21, 57, 43), 2, 2, 2),
    ((1, 1, 2048, 2048), 2, 2, 2),
    ((4096, 17, 8, 8), 2, 2, 2),
    ((64, 17, 512), 1, 2, 2),
]
# Large enough to keep a GPU busy for longer than Python takes to launch.
LARGE_SHAPES = [((2048, 17, 64, 48), 2, 1, 1), ((32, 17, 64, 64, 64), 3, 1, 1)]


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


def soft_argmax(setting, shape, ndim):
    logits = 3 * setting.normal(*(setting.size(n, min(n, 5)) for n in shape))
    prepare = {
        OURS: lambda: lambda x: geomops.soft_argmax(x, ndim),
        "eager": lambda: by_marginals(logits, ndim),
        "compiled": lambda: compiled(by_marginals(logits, ndim)),
        "kornia": kornia,
    }
    return Problem([logits], prepare, ((nbytes(logits), 0), (2 * nbytes(logits), 0)), tolerance=1e-3)


def with_divergence(setting):
    logits = 3 * setting.normal(setting.size(64, 1), 17, 64, 64)
    centers = 0.4 * setting.normal(*logits.shape[:2], 2).clamp(-2, 2)

    def ours(x):
        distance = (geomops.soft_argmax(x, 2, coords="centers") - centers).norm(dim=-1)
        return distance + geomops.heatmap_divergence(x, centers, 1.0, coords="centers")

    def theirs():
        import dsntnn

        def loss(x):
            maps = dsntnn.flat_softmax(x)
            return dsntnn.euclidean_losses(dsntnn.dsnt(maps), centers) + dsntnn.js_reg_losses(
                maps, centers, 1.0
            )

        return loss

    return Problem(
        [logits], {OURS: lambda: ours, "dsntnn": theirs}, ((nbytes(logits), 0), (2 * nbytes(logits), 0))
    )


def works(setting):
    shapes = SHAPES + (LARGE_SHAPES if setting.device == "cuda" else [])
    for shape, ndim, forward, both in shapes[: setting.size(None, 1)]:
        peers = ("eager", "compiled", "kornia") if ndim == 2 else ("eager", "compiled")
        setup = functools.partial(soft_argmax, setting, shape, ndim)
        yield Work(
            "soft_argmax",
            shape_name(*shape),
            peers,
            {FORWARD: forward, BOTH: both},
            setup,
            small=math.prod(shape) < 2**26,
        )
    name = "soft_argmax plus JS, 64 × 17 × 64 × 64"
    yield Work(
        "heatmap_divergence", name, ("dsntnn",), {FORWARD: 8, BOTH: 8}, lambda: with_divergence(setting)
    )
