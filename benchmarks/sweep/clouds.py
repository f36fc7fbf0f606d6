"""Plain PyTorch compares all pairs, so at the large size the peer is a library with a tree."""

import torch

import geomops
from benchmarks.measure import relative_error
from benchmarks.works.clouds import (
    all_pairs_chamfer,
    all_squares,
    as_arrays,
    farthest_loop,
    near_surface,
    tree_chamfer,
    tree_neighbors,
)

from .pair import LARGE, Pair, row


def clouds(scale):
    shapes = scale.pick(((5,), (7,)), ((3, 701), (3, 1103)), ((300_000,), (500_000,)))
    return [near_surface(scale.setting, *shape) for shape in shapes]


def library(ours, theirs, inputs):
    return Pair(ours, theirs, inputs, peer="pykdtree", differentiable=False, compiles="ours")


@row("nearest_points")
def _(scale):
    def ours(points, cloud):
        return geomops.nearest_points(points, cloud, 5).distance

    def plain(points, cloud):
        index = all_squares(points.detach(), cloud.detach()).topk(5, largest=False).indices
        return (points[..., None, :] - cloud[..., None, :, :].take_along_dim(index[..., None], -2)).norm(
            dim=-1
        )

    if scale.size == LARGE:
        return library(ours, tree_neighbors("pykdtree", 5), clouds(scale))
    # Points rounded to bfloat16 have ties, which topk settles in any order, so only values are compared.
    return Pair(ours, plain, clouds(scale), error=relative_error if scale.dtype == torch.bfloat16 else None)


@row("chamfer_distance")
def _(scale):
    if scale.size == LARGE:
        return library(geomops.chamfer_distance, tree_chamfer("pykdtree"), clouds(scale))
    return Pair(geomops.chamfer_distance, all_pairs_chamfer, clouds(scale))


@row("PointTree")
def _(scale):
    from pykdtree.kdtree import KDTree

    points, cloud = (x.view(-1, 3).to(scale.dtype) for x in clouds(scale))
    ours, theirs = geomops.PointTree(cloud), KDTree(as_arrays(cloud)[0])
    return library(
        lambda x: geomops.nearest_points(x.to(ours.points.dtype), ours).distance,
        lambda x: theirs.query(as_arrays(x)[0].astype(theirs.data.dtype, copy=False))[0],
        [points],
    )


@row("farthest_points")
def _(scale):
    count = scale.pick(3, 101, 64)
    return Pair(
        lambda cloud: geomops.farthest_points(cloud, count),
        lambda cloud: farthest_loop(cloud, count),
        clouds(scale)[1:],
        differentiable=False,
        compiles="ours",
    )


@row("interpolate_on_surface")
def _(scale):
    mesh = scale.mesh()
    topology = geomops.Topology(mesh.faces, len(mesh.vertices))
    location = geomops.sample_surface(mesh.vertices, topology, scale.pick(5, 3001, 500_000))

    def plain(values):
        corners = values[mesh.faces[location.face]]
        return (corners * location.barycentric[..., None].to(values.dtype)).sum(-2)

    values = torch.randn(len(mesh.vertices), scale.pick(3, 7, 24))
    return Pair(lambda x: geomops.interpolate_on_surface(x, mesh.faces, location), plain, [values])


@row("surface_metrics")
def _(scale):
    nearest = tree_neighbors("pykdtree", 1)

    def ours(a, b):
        return torch.tensor(geomops.surface_metrics(a, b, threshold=0.01)[1:4])

    def theirs(a, b):
        there, back = nearest(a, b), nearest(b, a)
        return [there.mean(), back.mean(), max(there.max(), back.max())]

    pair = library(ours, theirs, [x.view(-1, 3) for x in clouds(scale)])
    pair.compiles = False
    return pair
