import geomops
from tests.case import Case, normal


def lookup(mode, shape, shared=False, main=False):
    grid = geomops.Grid((-1, -0.5, 0)[: len(shape)], (1, 1, 0.7)[: len(shape)], shape)
    return Case(
        "grid_sdf",
        f"{mode}-{'x'.join(map(str, shape))}",
        lambda batch: [0.7 * normal(*batch, 21, len(shape)), normal(*(() if shared else batch), *shape)],
        lambda api, _, points, values: api.grid_sdf(points, values, grid, mode=mode),
        batched=1 if shared else None,
        cuda_module=True,
        main=main,
    )


def feature_lookup(mode, outside, coords, shape, shared=False, main=False):
    """`shape` is that of one item of the features."""
    ndim = len(shape) - 1
    place = geomops.Grid((-1, -0.5, 0)[:ndim], (1, 1, 0.7)[:ndim], shape[1:]) if coords == "grid" else coords
    return Case(
        "sample_features",
        f"{mode}-{outside}-{coords}-{'x'.join(map(str, shape))}",
        lambda batch: [0.7 * normal(*batch, 21, ndim), normal(*(() if shared else batch), *shape)],
        lambda api, _, points, maps: api.sample_features(
            maps, points, coords=place, mode=mode, outside=outside
        ),
        batched=1 if shared else None,
        cuda_module=True,
        main=main,
    )


CASES = [
    lookup("linear", (4, 3, 5), main=True),
    lookup("linear", (5, 2), shared=True),
    lookup("cubic", (6, 2, 3), shared=True),
    lookup("cubic", (4, 7)),
    feature_lookup("linear", "border", "centers", (21, 4, 5), main=True),
    feature_lookup("linear", "zeros", "corners", (3, 4, 3, 5), shared=True),
    feature_lookup("cubic", "zeros", "centers", (2, 6, 5)),
    feature_lookup("cubic", "border", "grid", (8, 3, 2, 5), shared=True),
]
