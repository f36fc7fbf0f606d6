from dataclasses import dataclass

import torch

import geomops
from tests.case import Case, normal

_FIXED = torch.randn(70, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(3))


@dataclass
class Trees:
    """The same cloud in both precisions."""

    single: geomops.PointTree
    double: geomops.PointTree

    def to(self, device):
        return Trees(self.single.to(device), self.double.to(device))

    def like(self, points):
        return self.double if points.dtype == torch.float64 else self.single


def clouds(ndim=3, shared=False):
    return lambda batch: [normal(*batch, 35, ndim), normal(*(() if shared else batch), 70, ndim)]


def lengths_of(cloud, length):
    return torch.full(cloud.shape[:-2], length, device=cloud.device)


def nearest(variant, inputs, call, **options):
    return Case("nearest_points", variant, inputs, call, units=((1, 1), (1,)), cuda_module=True, **options)


def chamfer(variant, inputs, call, power, **options):
    return Case(
        "chamfer_distance", variant, inputs, call, units=((1, 1), (power,)), cuda_module=True, **options
    )


def ragged_chamfer(api, _, a, b):
    lengths = {"a_lengths": lengths_of(a, 20), "b_lengths": lengths_of(b, 41)}
    return api.chamfer_distance(a, b, squared=False, reduction="none", **lengths)


def interpolation(variant, shared, **options):
    def call(api, topology, weights, values):
        face = (torch.arange(9, device=weights.device) * 5 % 21 - 1).roll(1).expand(weights.shape[:-1])
        location = geomops.SurfaceSamples(points=None, face=face, barycentric=weights)
        return api.interpolate_on_surface(values, topology, location)

    return Case(
        "interpolate_on_surface",
        variant,
        lambda batch: [normal(*batch, 9, 3), normal(*(() if shared else batch), 12, 5)],
        call,
        lambda: geomops.Topology(geomops.icosphere(0)[1]),
        batched=1 if shared else None,
        units=((0, 1), (1,)),
        cuda_module=True,
        **options,
    )


CASES = [
    interpolation("batched", shared=False, main=True),
    interpolation("shared", shared=True),
    nearest("three", clouds(), lambda api, _, points, cloud: api.nearest_points(points, cloud, 3), main=True),
    nearest(
        "shared-flat-ragged",
        clouds(ndim=2, shared=True),
        lambda api, _, points, cloud: api.nearest_points(points, cloud, lengths=lengths_of(cloud, 50)),
        batched=1,
    ),
    Case(
        "nearest_points",
        "tree",
        lambda batch: [normal(*batch, 9, 3)],
        lambda api, trees, points: api.nearest_points(points, trees.like(points), 2),
        lambda: Trees(geomops.PointTree(_FIXED.float()), geomops.PointTree(_FIXED.float().double())),
        cuda_module=True,
    ),
    chamfer("squared", clouds(), lambda api, _, a, b: api.chamfer_distance(a, b), 2, reduces=True, main=True),
    chamfer("shared-flat-ragged", clouds(ndim=2, shared=True), ragged_chamfer, 1, batched=1),
]
