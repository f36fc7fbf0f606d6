"""grid_sdf and sample_features. Points lie inside the maps, where all implementations agree."""

import functools
import itertools
import math

import torch
from torch.nn.functional import grid_sample

import geomops
from benchmarks.case import FORWARD, Problem, case, compiled, nbytes, plain, traffic

# A point within rounding of a cell's border gets the slope of either side.
SLOPE_TOLERANCE = 2e-2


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


def by_catmull_rom(points, values):
    """torch has no tricubic filter. The points must lie a cell away from the border of the cube."""
    side, steps = len(values), torch.arange(-1, 3, device=values.device)
    position = (points + 1) * ((side - 1) / 2)
    cell = position.detach().floor().clamp(1, side - 3)
    t, (x, y, z) = position - cell, cell.long().unbind(-1)
    taps = [(2 - t) * t * t - t, (3 * t - 5) * t * t + 2, ((4 - 3 * t) * t + 1) * t, (t - 1) * t * t]
    weights = (torch.stack(taps, -1) / 2).unbind(1)
    offsets = ((steps[:, None, None] * side + steps[:, None]) * side + steps).flatten()
    nodes = ((x * side + y) * side + z)[:, None] + offsets
    near = values.flatten().index_select(0, nodes.flatten()).view(-1, 4, 4, 4)
    return (((near * weights[2][:, None, None]).sum(-1) * weights[1][:, None]).sum(-1) * weights[0]).sum(-1)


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


def samplers(setting, points, mode="bilinear"):
    found = {"grid_sample": functools.partial(by_grid_sample, mode=mode)}
    parts = math.gcd(torch.get_num_threads(), points.shape[-2])
    if setting.device == "cpu" and parts > 1 and points[..., 0, 0].numel() == 1:
        found["grid_sample, batched"] = functools.partial(by_grid_sample, parts=parts, mode=mode)
    return found


def problem(setting, ours, adapt, points, nodes, result_shape, eikonal):
    """`adapt` turns a lookup of features into one that takes these points and nodes."""
    lookups = {"index_select": adapt(by_indexing)}
    if not eikonal or grid_sample_has_second_derivatives(setting.device):
        lookups |= {name: adapt(each) for name, each in samplers(setting, points).items()}
    upstream = torch.randn(result_shape)
    if not eikonal:
        peers = lookups | {"compiled": compiled(lookups["index_select"])}
        options = {"gradient_tolerance": SLOPE_TOLERANCE, "floor": traffic([points, nodes], nbytes(upstream))}
        return Problem([points, nodes], ours, peers, **options, graph=True)
    options = {"tolerance": SLOPE_TOLERANCE, "floor": [(nbytes(points, nodes, nodes, upstream), 0)]}
    upstream = setting.put(upstream)
    peers = {name: eikonal_step(each, upstream) for name, each in lookups.items()}
    peers["compiled"] = compiled_eikonal_step(lookups["index_select"], upstream)
    return Problem([points, nodes], eikonal_step(ours, upstream), peers, **options, graph=True)


def inner_points(*shape):
    return 1.99 * torch.rand(shape) - 0.995


def volume(setting, count, shape, eikonal=False):
    ours = functools.partial(geomops.grid_sdf, grid=geomops.Grid(-1, 1, shape))
    return problem(
        setting, ours, on_volume, inner_points(count, len(shape)), torch.randn(shape), (count,), eikonal
    )


IN_GRID, CUBE = "{} points in {}", (128, 128, 128)


@case("grid_sdf, 2D linear", IN_GRID, tiny=(10, (5, 5)), odd=(50_040, (99, 99)), more=[(10**7, (2048, 2048))])
@case(
    "grid_sdf, 3D linear",
    IN_GRID,
    tiny=(10, (4, 4, 4)),
    sizes=[(2**20, CUBE)],
    odd=(50_040, (37, 37, 37)),
    more=[(10**7, (256, 256, 256))],
    gpu=[(400_000, CUBE)],
)
def linear(setting, count, shape):
    return volume(setting, count, shape)


@case("grid_sdf, 3D cubic", "{} points in {}³", tiny=(10, 4), odd=(50_040, 37), more=[(10**5, 256)])
def cubic(setting, count, side):
    points, grid = inner_points(count, 3) * (1 - 2 / (side - 1)), geomops.Grid(-1, 1, (side,) * 3)
    ours = functools.partial(geomops.grid_sdf, grid=grid, mode="cubic")
    return Problem([points, torch.randn(grid.shape)], ours, plain(by_catmull_rom))


STEP = [(400_000, CUBE)]


@case("grid_sdf, eikonal step", IN_GRID, tiny=(10, (4, 4, 4)), sizes=STEP, gpu=STEP, passes=(FORWARD,))
def volume_step(setting, count, shape):
    return volume(setting, count, shape, eikonal=True)


def maps(setting, shape, count, layout, eikonal=False):
    items, channels, *sizes = shape
    points, features = (
        inner_points(items, count, len(sizes)),
        torch.randn(items, *sizes, channels).movedim(-1, 1),
    )
    features = features if layout == "last" else features.contiguous()

    def ours(points, features):
        return geomops.sample_features(features, points, coords="corners")

    return problem(setting, ours, lambda f: f, points, features, (items, count, channels), eikonal)


IN_MAPS = "{}, {} points each, channels {}"
PLANES = [
    ((1, 32, 256, 256), 200_000, "last"),
    ((4, 256, 128, 128), 8000, "last"),
    ((1, 32, 256, 256), 200_000, "first"),
]
VOLUMES, TINY_VOLUME = [((1, 16, 64, 64, 64), 200_000, "last")], ((1, 3, 4, 4, 4), 10, "first")


@case(
    "sample_features, 3D linear",
    IN_MAPS,
    tiny=TINY_VOLUME,
    sizes=VOLUMES,
    odd=((1, 19, 21, 21, 21), 5040, "first"),
    more=[((1, 32, 64, 64, 64), 200_000, "first"), ((2, 3, 128, 128, 128), 1000, "first")],
    gpu=VOLUMES,
)
@case(
    "sample_features, 2D linear",
    IN_MAPS,
    tiny=((1, 3, 5, 5), 10, "first"),
    sizes=[*PLANES, ((1, 3, 256, 256), 200_000, "first")],
    odd=((1, 19, 99, 99), 5040, "first"),
    more=[
        ((1, 1, 256, 256), 200_000, "first"),
        ((8, 3, 512, 512), 1000, "first"),
        ((2, 32, 256, 256), 10_000, "first"),
        ((1, 64, 128, 128), 100, "first"),
    ],
    gpu=PLANES,
)
def linear_features(setting, shape, count, layout):
    return maps(setting, shape, count, layout)


@case(
    "sample_features, 2D cubic",
    "{}, {} points each",
    tiny=((1, 3, 5, 5), 10),
    odd=((1, 19, 99, 99), 5040),
    more=[((1, 32, 256, 256), 200_000)],
)
def cubic_features(setting, shape, count):
    points = inner_points(shape[0], count, 2)
    peers = samplers(setting, points, "bicubic")
    return Problem(
        [points, torch.randn(shape)],
        lambda points, features: geomops.sample_features(features, points, coords="corners", mode="cubic"),
        peers | {"compiled": compiled(peers["grid_sample"])},
        gradient_tolerance=SLOPE_TOLERANCE,
    )


@case(
    "sample_features, eikonal step", IN_MAPS, tiny=TINY_VOLUME, sizes=VOLUMES, gpu=VOLUMES, passes=(FORWARD,)
)
def features_step(setting, shape, count, layout):
    return maps(setting, shape, count, layout, eikonal=True)
