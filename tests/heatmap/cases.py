import torch

import geomops
from tests.case import Case, normal, uniform

VOLUME = geomops.Grid((-1, 0, 2), (1, 3, 2.5), (3, 4, 5))


def maps(*sizes):
    return lambda batch: [normal(*batch, *sizes)]


def maps_and_betas(*sizes):
    def inputs(batch):
        signs = torch.where(normal(*batch) < -0.3, -1, 1)
        return [normal(*batch, *sizes), uniform(0.5, 2, *batch) * signs]

    return inputs


def soft_argmax(variant, inputs, ndim, main=False, **options):
    def call(api, _, logits, *beta):
        return api.soft_argmax(logits, ndim, **options, **({"beta": beta[0]} if beta else {}))

    return Case("soft_argmax", variant, inputs, call, main=main)


def moments(variant, ndim, sizes, coords, main=False):
    def call(api, _, logits, beta):
        return api.heatmap_moments(logits, ndim, beta=beta, coords=coords)

    return Case("heatmap_moments", variant, maps_and_betas(*sizes), call, main=main)


def gaussian(kind, sizes, coords):
    def inputs(batch):
        return [*maps_and_betas(*sizes)(batch), uniform(0, 1, *batch, len(sizes)), uniform(1, 2, *batch)]

    def call(api, _, logits, beta, centers, sigma):
        return api.heatmap_divergence(logits, centers, sigma, coords=coords, kind=kind, beta=beta)

    return Case("heatmap_divergence", kind, inputs, call, main=kind == "js")


def target(kind):
    def call(api, _, logits, target):
        return api.heatmap_divergence(logits, target=target, ndim=2, kind=kind)

    return Case(
        "heatmap_divergence", f"{kind}-target", lambda b: [normal(*b, 3, 7), uniform(0.1, 2, *b, 3, 7)], call
    )


def confidence(variant, sizes, coords, position, main=False):
    """The ball is a constant here, since the suite expects every input to have a gradient that is not zero."""

    def call(api, position, logits, beta):
        return api.heatmap_confidence(logits, position.clone(), 1.6, coords=coords, beta=beta)

    return Case(
        "heatmap_confidence", variant, maps_and_betas(*sizes), call, lambda: torch.tensor(position), main=main
    )


def weights(batch):
    return [uniform(0.1, 3, *batch, 5, 7)]


CASES = [
    soft_argmax("1d", maps(19), 1, beta=1.7, coords="unit"),
    soft_argmax("2d", maps(5, 7), 2, coords="corners", main=True),
    soft_argmax("3d-beta", maps_and_betas(3, 4, 5), 3, coords=VOLUME),
    soft_argmax("debias", maps_and_betas(5, 7), 2, debias=True, coords="centers"),
    soft_argmax("window", maps(3, 4, 5), 3, window=3),
    soft_argmax("debias-window", maps_and_betas(5, 7), 2, debias=True, window=5),
    soft_argmax("weights", weights, 2, from_logits=False),
    soft_argmax("weights-debias", weights, 2, from_logits=False, debias=True, window=5),
    moments("2d", 2, (5, 7), "corners", main=True),
    moments("3d", 3, (3, 4, 5), VOLUME),
    confidence("2d", (5, 7), "centers", [0.2, -0.3], main=True),
    confidence("3d", (3, 4, 5), VOLUME, [0.7, 1.1, 2.2]),
    gaussian("js", (5, 7), "centers"),
    gaussian("kl", (19,), "unit"),
    gaussian("mse", (3, 4, 5), geomops.Grid(0, (1, 2, 1.5), (3, 4, 5))),
    *map(target, ("js", "kl", "mse")),
]

_ALL = torch.float32, torch.bfloat16, torch.float64
_SINGLE = (torch.float32,)
FULL_SIZE = [
    ("soft_argmax", lambda x: geomops.soft_argmax(x, 2), [(4, 17, 64, 48)], _ALL),
    ("soft_argmax", lambda x, beta: geomops.soft_argmax(x, 3, beta=beta), [(2, 64, 64, 64), (2,)], _SINGLE),
    ("soft_argmax", lambda x: geomops.soft_argmax(x.permute(0, 3, 1, 2), 2), [(2, 57, 43, 21)], _SINGLE),
    ("soft_argmax", lambda x: geomops.soft_argmax(x, 2, debias=True, window=7), [(17, 96, 72)], _SINGLE),
    ("soft_argmax", lambda x: geomops.soft_argmax(x, 2, from_logits=False), [(4096, 8, 8)], _SINGLE),
    (
        "heatmap_confidence",
        lambda x, at: geomops.heatmap_confidence(x, at, 3.0, coords="unit"),
        [(4, 17, 64, 48), (4, 17, 2)],
        _ALL,
    ),
    (
        "heatmap_confidence",
        lambda x, at, beta: geomops.heatmap_confidence(x, at, 3.0, coords="pixel", beta=beta),
        [(2, 64, 64, 64), (2, 3), (2,)],
        _SINGLE,
    ),
    ("heatmap_moments", lambda x: geomops.heatmap_moments(x, 3), [(2, 32, 32, 32)], _SINGLE),
    (
        "heatmap_divergence",
        lambda x, centers: geomops.heatmap_divergence(x, centers, 2.0, coords="centers"),
        [(17, 64, 64), (17, 2)],
        _SINGLE,
    ),
    (
        "heatmap_divergence",
        lambda x, target: geomops.heatmap_divergence(x, target=target, ndim=2, kind="kl"),
        [(17, 64, 64), (17, 64, 64)],
        (torch.float16,),
    ),
]
