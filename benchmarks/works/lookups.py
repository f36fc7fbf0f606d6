"""grid_sdf and sample_features. Points lie inside the maps, where all implementations agree."""

import functools
import itertools
import math

import torch
from torch.nn.functional import grid_sample

import geomops
from benchmarks.setting import shape_name
from benchmarks.work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes

# A point within rounding of a cell's border gets the slope of either side.
TOLERANCE = 2e-2


def by_grid_sample(points, features, parts=1, mode="bilinear"):
    """(N, P, ndim) and (N, C, *sizes) -> (N, P, C).

    On CPU grid_sample runs one thread per batch item, so it can also get one item's points in `parts`.
    """
    count, ndim = points.shape[0], points.shape[-1]
    if parts > 1:
        features = features.expand(parts, *features.shape[1:])
    places = points.reshape(len(features), *[1] * (ndim - 1), -1, ndim)
    sampled = grid_sample(features, places, mode=mode, padding_mode="border", align_corners=True)
    return sampled.flatten(2).mT.contiguous().view(count, -1, features.shape[1])


def by_indexing(points, features):
    """The same by index_select, which has derivatives of every order, and which Inductor fuses."""
    rows, sizes = features.movedim(1, -1).flatten(0, -2), features.shape[2:]
    first = torch.arange(len(points), device=points.device)[:, None] * math.prod(sizes)
    taps = []
    for axis, (coordinate, size) in enumerate(zip(points.unbind(-1)[::-1], sizes, strict=True)):
        position, stride = (coordinate + 1) * ((size - 1) / 2), math.prod(sizes[axis + 1 :])
        cell = position.detach().floor().clamp(0, size - 2)
        first, fraction = first + cell.long() * stride, position - cell
        taps.append([(0, 1 - fraction), (stride, fraction)])
    terms = []
    for corner in itertools.product(*taps):
        steps, weights = zip(*corner, strict=True)
        weight = functools.reduce(torch.mul, weights).view(-1, 1)
        terms.append(weight * rows.index_select(0, first.view(-1) + sum(steps)))
    return functools.reduce(torch.add, terms).view(*points.shape[:2], -1)


def on_volume(sample):
    """A lookup of features, as one of the values on a grid."""
    return lambda points, values: sample(points.flip(-1)[None], values[None, None]).view(-1)


def slope_penalty(slopes):
    return (slopes.norm(dim=-1) - 1).square().mean()


def eikonal_step(lookup, upstream):
    """The gradient of an eikonal loss by the nodes. `upstream` stands for a network after the lookup."""

    def step(points, nodes):
        points, nodes = points.detach().requires_grad_(), nodes.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(lookup(points, nodes), points, upstream, create_graph=True)
        return torch.autograd.grad(slope_penalty(slopes), nodes)[0]

    return step


def compiled_eikonal_step(lookup, upstream):
    """torch.compile has no backward of a backward, but it does trace torch.func."""

    def loss(points, nodes):
        return slope_penalty(torch.func.vjp(lambda p: lookup(p, nodes), points)[1](upstream)[0])

    return compiled(torch.func.grad(loss, argnums=1))


@functools.cache
def grid_sample_has_second_derivatives(device):
    points, features = (torch.rand(shape, device=device) for shape in ((1, 1, 3), (1, 1, 2, 2, 2)))
    try:
        eikonal_step(by_grid_sample, torch.ones(1, 1, 1, device=device))(points, features)
    except RuntimeError:
        return False
    return True


def peers_of(setting, items, eikonal):
    names = ["index_select", *(["compiled"] if setting.device == "cuda" else [])]
    if not eikonal or grid_sample_has_second_derivatives(setting.device):
        names += [
            "grid_sample",
            *(["grid_sample, batched"] if setting.device == "cpu" and items == 1 else []),
        ]
    return tuple(names)


def problem(setting, ours, adapt, points, nodes, result_shape, eikonal):
    """`adapt` turns a lookup of features into one that takes these points and nodes."""
    parts = math.gcd(torch.get_num_threads(), points.shape[-2])
    lookups = {
        OURS: ours,
        "index_select": adapt(by_indexing),
        "grid_sample": adapt(by_grid_sample),
        "grid_sample, batched": adapt(functools.partial(by_grid_sample, parts=parts)),
    }
    upstream = setting.normal(*result_shape)
    if eikonal:
        prepare = {name: functools.partial(eikonal_step, each, upstream) for name, each in lookups.items()}
        prepare["compiled"] = lambda: compiled_eikonal_step(lookups["index_select"], upstream)
        floor = ((nbytes(points, nodes, nodes, upstream), 0), (0, 0))
    else:
        prepare = {name: lambda each=each: each for name, each in lookups.items()}
        prepare["compiled"] = lambda: compiled(lookups["index_select"])
        floor = ((nbytes(points, nodes, upstream), 0), (nbytes(points, nodes, upstream, points, nodes), 0))
    return Problem([points, nodes], prepare, floor, tolerance=TOLERANCE)


def inner_points(*shape):
    return 1.99 * torch.rand(shape) - 0.995


def volume(setting, count, eikonal=False):
    side, count = setting.size((128, count), (8, 96))
    grid = geomops.Grid(-1, 1, (side,) * 3)
    points, values = inner_points(count, 3).to(setting.device), setting.normal(*grid.shape)
    ours = functools.partial(geomops.grid_sdf, grid=grid)
    return problem(setting, ours, on_volume, points, values, (count,), eikonal)


def our_features(points, features):
    return geomops.sample_features(features, points, coords="corners")


def maps(setting, shape, count, channels_last=True, eikonal=False):
    items, channels, *sizes = setting.size(shape, [min(size, 8) for size in shape])
    points = inner_points(items, setting.size(count, 96), len(sizes)).to(setting.device)
    features = setting.normal(items, *sizes, channels).movedim(-1, 1)
    features = features if channels_last else features.contiguous()
    return problem(
        setting, our_features, lambda f: f, points, features, (*points.shape[:2], channels), eikonal
    )


def lookup_work(setting, op, name, targets, setup, items=1, eikonal=False):
    if setting.device == "cuda" and not eikonal:
        targets = {BOTH: targets[BOTH]}  # Each further pass would compile its peer again.
    return Work(
        op,
        f"eikonal step, {name}" if eikonal else name,
        peers_of(setting, items, eikonal),
        targets,
        functools.partial(setup, setting, eikonal=eikonal),
        small=True,
    )


def works(setting):
    for name, count, targets, eikonal in (
        ("linear, 1M points in 128³", 2**20, {FORWARD: 4, BOTH: 4}, False),
        ("400,000 points in 128³", 400_000, {FORWARD: 6}, True),
    ):
        if setting.device == "cuda":
            name, count = "400,000 points in 128³", 400_000
        setup = functools.partial(volume, count=count)
        yield lookup_work(setting, "grid_sdf", name, targets, setup, eikonal=eikonal)
    plane, cube = (1, 32, 256, 256), (1, 16, 64, 64, 64)
    for shape, count, channels_last, targets, eikonal in (
        (plane, 200_000, True, {FORWARD: 2, BOTH: 6}, False),
        (cube, 200_000, True, {FORWARD: 2, BOTH: 6}, False),
        ((4, 256, 128, 128), 8000, True, {FORWARD: 2, BOTH: 6}, False),
        (plane, 200_000, False, {BOTH: 1}, False),
        (cube, 200_000, True, {FORWARD: 6}, True),
    ):
        name = f"{shape_name(*shape)}{', channels-last' * channels_last}, {count:,} points each"
        setup = functools.partial(maps, shape=shape, count=count, channels_last=channels_last)
        yield lookup_work(setting, "sample_features", name, targets, setup, shape[0], eikonal)
