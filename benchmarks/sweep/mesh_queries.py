"""Plain PyTorch measures every point against every face, so past the tiny size the peers are libraries."""

import numpy as np
import torch

import geomops
from benchmarks.works.mesh_queries import (
    as_array,
    distance_error,
    libigl_winding_numbers,
    open3d_rays,
    open3d_scene,
    ray_error,
    signed_distances,
)

from .pair import LARGE, TINY, Pair, row


def closed_mesh(scale):
    return geomops.icosphere(0) if scale.size == TINY else geomops.shapes.blob(scale.pick(None, 4, 6))


def queries(scale, large=2_000_000):
    vertices, faces = closed_mesh(scale)
    return 2 * torch.rand(scale.pick(5, 3001, large), 3) - 1, vertices, faces


def library(ours, theirs, inputs, peer="Open3D", **options):
    return Pair(ours, theirs, inputs, peer=peer, differentiable=False, compiles="ours", **options)


def scene_of(vertices, faces):
    return open3d_scene(vertices, faces.numpy().astype(np.uint32))


def nearest_points(scene, points):
    return scene.compute_closest_points(as_array(points), nthreads=torch.get_num_threads())["points"].numpy()


def unprepared(name, pick, by_library, **options):
    @row(name)
    def _(scale):
        points, vertices, faces = queries(scale, 200_000)

        def through(api):
            return lambda p, v: pick(getattr(api, name)(p, v, faces))

        if scale.size == TINY:
            faces = faces[1:]  # The winding number of a closed mesh has no gradient to compare.
            return Pair(through(geomops), through(geomops.reference), [points, vertices])
        return library(through(geomops), lambda p, v: by_library(p, v, faces), [points, vertices], **options)


unprepared("mesh_sdf", lambda d: d, lambda p, v, f: signed_distances(scene_of(v, f), p), error=distance_error)
# Two faces can be equally near to within rounding.
unprepared(
    "closest_points", lambda c: c.point, lambda p, v, f: nearest_points(scene_of(v, f), p), tolerance=1e-2
)
unprepared(
    "winding_number",
    lambda w: w,
    lambda p, v, f: libigl_winding_numbers(v, f)(p),
    peer="libigl",
    tolerance=2e-2,
)


def prepared(scale):
    points, vertices, faces = queries(scale)
    return geomops.MeshSDF(vertices.to(torch.promote_types(scale.dtype, torch.float32)), faces), [points]


@row("MeshSDF")
def _(scale):
    sdf, inputs = prepared(scale)
    scene = scene_of(sdf.vertices, sdf.faces)
    return library(sdf, lambda p: signed_distances(scene, p), inputs, error=distance_error)


@row("MeshSDF.closest")
def _(scale):
    sdf, inputs = prepared(scale)
    scene = scene_of(sdf.vertices, sdf.faces)
    return library(lambda p: sdf.closest(p).point, lambda p: nearest_points(scene, p), inputs, tolerance=1e-2)


@row("MeshSDF.winding_number")
def _(scale):
    sdf, inputs = prepared(scale)
    return library(
        sdf.winding_number, libigl_winding_numbers(sdf.vertices, sdf.faces), inputs, "libigl", tolerance=2e-2
    )


@row("MeshSDF.cast_rays")
def _(scale):
    sdf, (origins,) = prepared(scale)
    scene = scene_of(sdf.vertices, sdf.faces)
    return library(
        lambda *rays: sdf.cast_rays(*rays).distance,
        lambda *rays: open3d_rays(scene, *rays)(),
        [origins, torch.randn_like(origins)],
        error=ray_error,
    )


@row("voxelize")
def _(scale):
    vertices, faces = closed_mesh(scale)
    grid = geomops.Grid(-1.3, 1.3, (192,) * 3 if scale.size == LARGE else scale.pick((4, 5, 6), (45, 37, 53)))
    points = grid.points().numpy()

    def occupancy(v):
        return scene_of(v, faces).compute_occupancy(points, nthreads=torch.get_num_threads()).numpy()

    pair = library(lambda v: geomops.voxelize(v, faces, grid), occupancy, [vertices], tolerance=1e-2)
    pair.compiles = False
    return pair
