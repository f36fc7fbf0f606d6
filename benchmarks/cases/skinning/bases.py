import math

import torch

import geomops
from benchmarks.case import FORWARD, UNCOMPILED, Problem, case, library, plain
from benchmarks.checks import on_host, worst

FITS = {"passes": (FORWARD,), "variants": UNCOMPILED}


def samples_of(count, size):
    """Component i has a standard deviation of 1/i."""
    rank = min(count, 300)
    return (torch.randn(count, rank) / torch.arange(1, rank + 1)) @ torch.randn(rank, size)


def fitting(samples, wanted):
    def scikit_learn():
        from sklearn.decomposition import PCA

        return lambda x: (
            PCA(wanted).fit(x.to(torch.promote_types(x.dtype, torch.float32)).numpy()).components_
        )

    def lowrank(x):
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return torch.pca_lowrank(x, min(wanted + 10, len(x)), niter=4)[2].T[:wanted]

    def shortfall(theirs, ours):
        """The largest share of the variance in the peer's first components that ours miss."""
        theirs, ours = on_host(theirs), on_host(ours)
        skew = (ours @ ours.T - torch.eye(wanted)).abs().max()
        # Rounding in the length of a large component would hide a small one, so the bases are made orthonormal.
        captured = [(samples.double() @ torch.linalg.qr(basis.T)[0]).var(0) for basis in (theirs, ours)]
        # A peer that falls short on one component can gain on the next, so the running sums are compared.
        missed = (captured[0].cumsum(0) - captured[1].cumsum(0)) / captured[0]
        return worst(missed.max(), skew)

    peers = {"scikit-learn": library(scikit_learn), "torch.pca_lowrank": lowrank}
    return Problem(
        [samples], lambda x: geomops.PCA.fit(x, wanted).components, peers, check=shortfall, tolerance=1e-2
    )


LABEL, LARGE, MOVED = "{} × {}, {} components", [(2000, 15_069, 64)], [(600, 1404, 30)]


@case(
    "PCA.fit",
    LABEL,
    tiny=(9, 36, 3),
    sizes=LARGE,
    odd=(333, 7035, 17),
    more=[(20_000, 15_069, 64), (5000, 300, 20), (10_000, 63, 20), (1000, 1000, 100)],
    gpu=LARGE,
    **FITS,
)
def fit(setting, count, size, wanted):
    return fitting(samples_of(count, size), wanted)


@case(
    "PCA.fit, moved far",
    LABEL,
    tiny=(40, 30, 4),
    sizes=MOVED,
    more=[(300, 15_069, 32), *LARGE],
    gpu=MOVED,
    **FITS,
)
def fit_moved(setting, count, size, wanted):
    """Each sample is also moved by a random translation, 100 times the size of the first component."""
    return fitting(samples_of(count, size) + 100 * torch.randn(count, 3).repeat(1, size // 3), wanted)


def shape_model(setting, count, wanted):
    model = geomops.PCA.fit(samples_of(2 * wanted, 3 * count).view(-1, count, 3), wanted)
    model.to(setting.device, setting.wide)
    return model, setting.put(model.mean.flatten()), setting.put(model.components.flatten(1))


SHAPES = "{} × {} vertices, {} components"
BATCHES = {"tiny": (1, 12, 3), "odd": (37, 2345, 17), "more": [(256, 68_900, 64), (1, 6890, 10)]}


@case("PCA.encode", SHAPES, **BATCHES)
def encode(setting, batch, count, wanted):
    model, mean, basis = shape_model(setting, count, wanted)
    return Problem(
        [torch.randn(batch, count, 3)], model.encode, plain(lambda x: (x.flatten(1) - mean) @ basis.T)
    )


@case("PCA.decode", SHAPES, **BATCHES)
def decode(setting, batch, count, wanted, cast=False):
    model, mean, basis = shape_model(setting, count, wanted)
    peers = plain(lambda z: torch.addmm(mean, z, basis).view(len(z), -1, 3))
    return Problem([torch.randn(batch, wanted)], (model.to(setting.dtype) if cast else model).decode, peers)


@case("PCA.decode, cast model", SHAPES, tiny=(1, 12, 3), odd=(256, 6890, 64), variants=("bfloat16",))
def decode_cast(setting, batch, count, wanted):
    """The model has the dtype of the codes, as the peer's arrays do."""
    return decode(setting, batch, count, wanted, cast=True)


@case(
    "BilinearModel",
    "{} × {} frames × {} vertices, {} × {} components",
    tiny=(1, 4, 12, 2, 3),
    odd=(3, 31, 2345, 7, 17),
    more=[(4, 64, 68_900, 16, 64)],
)
def bilinear(setting, batch, frames, count, in_time, in_shape):
    shapes, mean, basis = shape_model(setting, count, in_shape)
    times = geomops.dct_basis(frames, in_time, dtype=setting.wide).to(setting.device)
    model, times = geomops.BilinearModel(times, shapes), setting.put(times)

    def formula(x):
        coefficients = times.T @ ((x.flatten(2) - mean) @ basis.T)
        return (times @ coefficients @ basis + mean).view(x.shape)

    return Problem([torch.randn(batch, frames, count, 3)], model, plain(formula))


@case(
    "trajectory_basis",
    "{} × {}, windows of {}",
    tiny=(9, 6, 4),
    odd=(333, 51, 31),
    more=[(3000, 510, 64)],
    **FITS,
)
def trajectory_basis(setting, length, size, frames):
    def formula(clip):
        windows = clip.to(torch.promote_types(clip.dtype, torch.float32)).unfold(0, frames, 1).flatten(0, 1)
        windows = windows - windows.mean(1, keepdim=True)
        return torch.linalg.eigh(windows.T @ windows)[1][:, -2:].flip(1)

    return Problem(
        [torch.randn(length, size).cumsum(0)],
        lambda clip: geomops.trajectory_basis([clip], frames, 3)[:, 1:],
        {"eager": formula},
        check=lambda theirs, ours: float((1 - (theirs * ours).sum(0).abs()).abs().max()),
        tolerance=1e-3,
    )


@case("dct_basis", tiny=(4, 2), odd=(331, 77), more=[(2000, 500)], passes=(FORWARD,), variants=("1 thread",))
def dct_basis(setting, frames, count):
    def formula():
        angles = torch.outer(torch.arange(frames, dtype=torch.float64) + 0.5, torch.arange(count) * 1.0)
        return torch.nn.functional.normalize((angles * (math.pi / frames)).cos(), dim=0).float()

    return Problem([], lambda: geomops.dct_basis(frames, count), {"eager": formula})
