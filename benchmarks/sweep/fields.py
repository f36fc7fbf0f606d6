import functools
import math

import torch

import geomops
from benchmarks.works.fields import surface_error
from benchmarks.works.lookups import TOLERANCE, by_grid_sample, inner_points, on_volume

from .pair import TINY, Pair, row


def parts_of(scale, count):
    return 1 if scale.size == TINY else math.gcd(torch.get_num_threads(), count)


def lookup(scale, ndim, mode):
    side = scale.pick(4, 37, 256) if ndim == 3 else scale.pick(5, 99, 2048)
    grid, count = (
        geomops.Grid(-1, 1, (side,) * ndim),
        scale.pick(10, 50_040, 10**7 if mode == "linear" else 10**5),
    )
    inputs = [inner_points(count, ndim), torch.randn(grid.shape)]

    sampled = on_volume(functools.partial(by_grid_sample, parts=parts_of(scale, count)))

    # torch's bicubic filter is not Catmull-Rom, and it has no tricubic one.
    plain = (
        sampled if mode == "linear" else functools.partial(geomops.reference.grid_sdf, grid=grid, mode=mode)
    )
    return Pair(functools.partial(geomops.grid_sdf, grid=grid, mode=mode), plain, inputs, tolerance=TOLERANCE)


for ndim, mode in (3, "linear"), (2, "linear"), (3, "cubic"):
    row(f"grid_sdf, {ndim}D {mode}")(functools.partial(lookup, ndim=ndim, mode=mode))


def feature_lookup(scale, ndim, mode):
    channels, count = scale.pick((3, 10), (19, 5040), (32, 200_000))
    side = scale.pick(4, 21, 64) if ndim == 3 else scale.pick(5, 99, 256)
    return Pair(
        lambda points, maps: geomops.sample_features(maps, points, coords="corners", mode=mode),
        functools.partial(by_grid_sample, parts=parts_of(scale, count), mode=f"bi{mode}"),
        [inner_points(1, count, ndim), torch.randn(1, channels, *[side] * ndim)],
        tolerance=TOLERANCE,
    )


for ndim, mode in (2, "linear"), (3, "linear"), (2, "cubic"):
    row(f"sample_features, {ndim}D {mode}")(functools.partial(feature_lookup, ndim=ndim, mode=mode))


def odd_grid(scale, large):
    return geomops.Grid(-1, 1, scale.pick((4, 5, 6), (45, 37, 53), (large,) * 3))


def lattice(grid, dtype):
    axes = [torch.linspace(-1, 1, n, dtype=dtype) for n in grid.shape]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), -1)


def in_chunks(field, grid, dtype):
    return torch.cat([field(part) for part in lattice(grid, dtype).view(-1, 3).split(2**16)]).view(grid.shape)


def ball(radius):
    return lambda points: points.norm(dim=-1) - radius


@row("Grid.points")
def _(scale):
    grid = odd_grid(scale, 256)
    return Pair(
        lambda: grid.points(dtype=scale.dtype),
        lambda: lattice(grid, scale.dtype),
        [],
        differentiable=False,
    )


@row("sample_grid, a formula")
def _(scale):
    grid = odd_grid(scale, 256)
    return Pair(
        lambda radius: geomops.sample_grid(ball(radius), grid, dtype=scale.dtype),
        lambda radius: in_chunks(ball(radius), grid, scale.dtype),
        [torch.tensor([0.75])],
        compiles=False,
    )


@row("sample_grid, a network")
def _(scale):
    grid, nn = odd_grid(scale, 128), torch.nn
    network = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    network.to(scale.dtype)
    return Pair(
        lambda: geomops.sample_grid(network, grid),
        lambda: in_chunks(network, grid, scale.dtype),
        [],
        list(network.parameters()),
        compiles=False,
    )


def scikit_image(values):
    from skimage.measure import marching_cubes

    return marching_cubes(values.float().numpy(), 0)[0]


@row("marching_cubes")
def _(scale):
    points = lattice(odd_grid(scale, 512), torch.float32)
    values = points.norm(dim=-1) - 0.75 + 0.05 * (9 * points[..., 0]).sin()
    options = {"differentiable": False, "compiles": False, "error": surface_error, "tolerance": 2e-2}
    return Pair(
        lambda v: geomops.marching_cubes(v)[0], scikit_image, [values], peer="scikit-image", **options
    )


@row("extract_surface, a formula")
def _(scale):
    grid = odd_grid(scale, 384)
    return Pair(
        lambda radius: geomops.extract_surface(ball(radius), grid, dtype=scale.dtype)[0],
        lambda radius: scikit_image(in_chunks(ball(radius), grid, scale.dtype)),
        [torch.tensor([0.7])],
        peer="plain PyTorch and scikit-image",
        differentiable=False,
        compiles=False,
        error=lambda theirs, ours: abs(len(theirs) / len(ours) - 1),
        tolerance=2e-2,
    )
