import numpy as np
import torch

import geomops
from benchmarks.case import FORWARD, UNCOMPILED, Peer, Problem, case, library, nbytes
from benchmarks.checks import distance_error, share_unequal

from . import peers

LEFT_OUT = {"only a container": "Closest"}
CLOSED, OPEN = ("spot", "body", "cycloidal", "koala"), ("bunny", "clothed body")
LABEL, ONCE = "{1}³ points, {2}, {0}", {"passes": (FORWARD,)}
KINDS = "lattice", "uniform", "near the surface"
TINY = "icosahedron", 2, "uniform"
BLOBS = {"tiny": ("icosahedron", 5), "odd": ("blob 4", 3001), **ONCE}
POINTS = "{1} points, {0}"


def at_each(names, side):
    return [(name, side, kind) for kind in KINDS for name in names]


def equals_at_samples(expected):
    """A check of 64 results against expected(their places), since a GPU may have no peer."""

    def verify(found):
        found = found.flatten()
        places = torch.randint(len(found), (64,)).to(found.device)
        exact = expected(places)
        size = float(exact.nan_to_num(posinf=0).abs().max())
        torch.testing.assert_close(found[places].double(), exact, rtol=0, atol=1e-5 * size)

    return verify


def error_on(mesh, points):
    """Open3D's signs are often wrong where parts touch, so the exact winding number decides disputes."""

    def is_inside(places):
        chosen = points.cpu().view(-1, 3)[places].double()
        return geomops.reference.winding_number(chosen, mesh.vertices.double(), mesh.faces).abs() > 0.5

    def error(theirs, ours):
        theirs = theirs if hasattr(theirs, "shape") else [interaction.d for interaction in theirs]
        return distance_error(theirs, ours, is_inside)

    return error


def query_points(mesh, kind, side, device):
    vertices, count = mesh.vertices.to(device), side**3
    grid = geomops.Grid.around(vertices, side, padding=0)
    size = grid.upper[0] - grid.lower[0]
    if kind == "lattice":
        return grid.points(device=device).view(-1, 3)
    if kind == "near the surface":
        on_surface = geomops.sample_surface(
            vertices, geomops.Topology(mesh.faces, len(vertices)).to(device), count
        ).points
        away = torch.nn.functional.normalize(torch.randn_like(on_surface))
        return on_surface + away * torch.rand(count, 1, device=device) * 0.01 * size
    return vertices.new_tensor(grid.lower) + size * torch.rand(count, 3, device=device)


def queries(setting, mesh, points, others, signed=True, grid=None):
    sdf = geomops.MeshSDF(mesh.vertices.to(setting.device, setting.wide), mesh.faces, signed=signed)

    def expected(places):
        chosen = points.to(setting.device)[places].double()
        return geomops.reference.mesh_sdf(chosen, sdf.vertices.double(), sdf.faces, signed=signed)

    moved = nbytes(mesh.vertices, mesh.faces.int(), points[:, 0], *([] if grid else [points]))
    return Problem(
        [points],
        (lambda _: geomops.sample_grid(sdf, grid)) if grid else sdf,
        others,
        check=error_on(mesh, points),
        tolerance=1e-3,
        verify=equals_at_samples(expected),
        floor=[(moved, 0)],
        graph=len(points) <= 1000,
    )


def signing_peers(mesh, count):
    warp = Peer(lambda: peers.warp(mesh, count), devices=("cuda",))
    return {"Open3D": library(peers.open3d, mesh), "Warp": warp}


@case(
    "MeshSDF, signed",
    LABEL,
    tiny=TINY,
    sizes=[*at_each(CLOSED, 64), *[(name, 10, "uniform") for name in CLOSED]],
    odd=("blob 4", 15, "uniform"),
    more=[("blob 6", 126, "uniform")],
    gpu=[*at_each(("koala", "cycloidal"), 256), ("koala", 10, "uniform")],
    **ONCE,
)
def signed(setting, name, side, kind):
    mesh = setting.mesh(name)
    return queries(
        setting, mesh, query_points(mesh, kind, side, setting.device), signing_peers(mesh, side**3)
    )


@case("MeshSDF, unsigned", LABEL, tiny=TINY, sizes=at_each(CLOSED, 64), **ONCE)
def unsigned(setting, name, side, kind):
    mesh = setting.mesh(name)
    points = query_points(mesh, kind, side, setting.device)
    return queries(setting, mesh, points, {"FCPW": library(peers.fcpw, mesh, side**3)}, signed=False)


@case("MeshSDF, open mesh", LABEL, tiny=TINY, sizes=at_each(OPEN, 64), gpu=at_each(["bunny"], 256), **ONCE)
def open_mesh(setting, name, side, kind):
    mesh = setting.mesh(name)
    points = query_points(mesh, kind, side, setting.device)
    problem = queries(setting, mesh, points, {"libigl": library(peers.libigl, mesh)})
    if name == "clothed body":  # libigl fills the open skirt, so only `verify` can judge the signs.
        problem.check = lambda theirs, ours: distance_error(abs(theirs), ours.abs())
    return problem


@case(
    "sample_grid, a MeshSDF",
    "{1}³, {0}",
    tiny=("icosahedron", 6),
    sizes=[("spot", 256)],
    gpu=[("koala", 256)],
    **ONCE,
)
def on_grid(setting, name, side):
    mesh = setting.mesh(name)
    grid = geomops.Grid.around(mesh.vertices, side, padding=0)
    points = grid.points(device=setting.device).view(-1, 3)
    return queries(setting, mesh, points, signing_peers(mesh, len(points)), grid=grid)


@case("MeshSDF, building the tree", tiny=("icosahedron",), sizes=[(name,) for name in CLOSED], **ONCE)
def building(setting, name):
    """One query forces the build of Open3D, which is lazy."""
    vertices, faces = setting.mesh(name)
    return Problem(
        [vertices[:1] + 1, vertices],
        lambda point, v: geomops.MeshSDF(v, faces)(point),
        {"Open3D": library(peers.open3d_with_build, faces)},
        check=distance_error,
    )


POSES = [("body", 32, 4096)]


@case(
    "MeshSDF, refit and backward",
    "{1} poses × {2} points, {0}",
    tiny=("blob 2", 2, 50),
    sizes=POSES,
    gpu=POSES,
    **ONCE,
)
def poses(setting, name, batch, count):
    """Ours refits and runs a backward. Open3D rebuilds per pose, and has only a forward."""
    rest, faces = setting.mesh(name)
    unit = (rest - rest.mean(0)) / rest.std()
    vertices = unit + 0.3 * torch.sin(unit @ (0.5 * torch.randn(batch, 3, 3)) + torch.randn(batch, 1, 3))
    low, high = vertices.aminmax(dim=1, keepdim=True)
    points = low + (high - low) * torch.rand(batch, count, 3)
    sdf = geomops.MeshSDF(unit.to(setting.device), faces)

    def ours(p, v):
        leaves = p.detach().requires_grad_(), v.detach().requires_grad_()
        distances = sdf.update(leaves[1])(leaves[0])
        return distances.detach(), *torch.autograd.grad(distances, leaves, distances.detach())

    def open3d():
        query = peers.open3d_with_build(faces)
        return lambda p, v: np.stack(list(map(query, p, v)))

    def verify(found):
        """The gradient of d²/2 leads from the closest point to the query, and the vertices take its opposite."""
        distances, by_points, by_vertices = (x.cpu() for x in found)
        equals_at_samples(
            lambda places: geomops.reference.mesh_sdf(
                points[-1, places].double(), vertices[-1].double(), faces
            )
        )(distances[-1])
        torch.testing.assert_close(by_points.norm(dim=-1), distances.abs(), rtol=1e-3, atol=1e-4)
        torch.testing.assert_close(by_vertices.sum(1), -by_points.sum(1), rtol=1e-3, atol=1e-2)

    return Problem(
        [points, vertices],
        ours,
        {"Open3D": library(open3d)},
        check=lambda theirs, found: distance_error(theirs, found[0]),
        tolerance=1e-3,
        verify=verify,
        floor=[(2 * nbytes(points, vertices, points[..., 0]), 0)],
        graph=True,
    )


def scattered(setting, name, count):
    return setting.mesh(name), 2 * torch.rand(count, 3) - 1


def prepared(setting, mesh):
    return geomops.MeshSDF(mesh.vertices.to(setting.wide), mesh.faces)


@case("mesh_sdf", POINTS, **BLOBS, more=[("blob 6", 200_000)])
def unprepared_distances(setting, *size):
    (vertices, faces), points = scattered(setting, *size)
    others = {"Open3D": library(peers.open3d_with_build, faces)}
    return Problem(
        [points, vertices], lambda p, v: geomops.mesh_sdf(p, v, faces), others, check=distance_error
    )


# Two faces can be equally near to within rounding, so a few closest points may lie far from the peer's.
TIES = {"check": share_unequal, "tolerance": 1e-2}


@case("closest_points", POINTS, **BLOBS, more=[("blob 6", 200_000)])
def unprepared_closest(setting, *size):
    (vertices, faces), points = scattered(setting, *size)
    others = {"Open3D": library(peers.open3d_with_build, faces, peers.closest_points)}
    return Problem([points, vertices], lambda p, v: geomops.closest_points(p, v, faces).point, others, **TIES)


@case("MeshSDF.closest", POINTS, **BLOBS, more=[("blob 6", 2_000_000)])
def closest(setting, *size):
    mesh, points = scattered(setting, *size)
    sdf, others = prepared(setting, mesh), {"Open3D": library(peers.open3d, mesh, peers.closest_points)}
    return Problem([points], lambda p: sdf.closest(p).point, others, **TIES)


@case("winding_number", POINTS, **BLOBS, more=[("blob 6", 200_000)])
def unprepared_winding(setting, *size):
    (vertices, faces), points = scattered(setting, *size)

    def libigl():
        peers.libigl_winding_numbers(vertices, faces)  # This imports it.
        return lambda p, v: peers.libigl_winding_numbers(v, faces)(p)

    def ours(p, v):
        return geomops.winding_number(p, v, faces)

    # libigl approximates far parts of the mesh.
    return Problem([points, vertices], ours, {"libigl": library(libigl)}, tolerance=1e-2)


@case("MeshSDF.winding_number", POINTS, **BLOBS, more=[("blob 6", 2_000_000)])
def winding(setting, *size):
    mesh, points = scattered(setting, *size)
    others = {"libigl": library(peers.libigl_winding_numbers, *mesh)}
    return Problem([points], prepared(setting, mesh).winding_number, others, tolerance=1e-2)


@case(
    "voxelize",
    "{1}, {0}",
    tiny=("icosahedron", (4, 5, 6)),
    odd=("blob 4", (45, 37, 53)),
    more=[("blob 6", (192, 192, 192))],
    variants=UNCOMPILED,
    **ONCE,
)
def voxelize(setting, name, shape):
    (vertices, faces), grid = setting.mesh(name), geomops.Grid(-1.3, 1.3, shape)

    def open3d():
        query, points = peers.open3d_with_build(faces, peers.occupancy), grid.points()
        return lambda v: query(points, v)

    return Problem(
        [vertices], lambda v: geomops.voxelize(v, faces, grid), {"Open3D": library(open3d)}, tolerance=1e-2
    )
