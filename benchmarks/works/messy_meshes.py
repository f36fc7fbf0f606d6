import functools

import numpy as np
import torch

import geomops
from benchmarks.setting import Mesh
from benchmarks.work import FORWARD, OURS, Problem, Work
from geomops.shapes import blob

from .mesh_queries import distance_error, open3d_scene, signed_distances

UNFLAWED = "geomops without the flaw"


def spoiled(mesh, kind):
    """The mesh as data sets hold them: with each face again in reverse, or as loose faces wound at random."""
    vertices, faces = mesh.vertices, mesh.faces
    if kind == "double-sided":
        return vertices, torch.cat([faces, faces.flip(1)])
    corners = vertices[torch.where(torch.rand(len(faces), 1) < 0.4, faces.flip(1), faces)].flatten(0, 1)
    return corners + 1e-6 * vertices.std() * torch.randn_like(corners), torch.arange(len(corners)).view(-1, 3)


def messy_grid(setting, mesh, kind):
    """Open3D's signs are wrong on these, so it vouches only for sizes. The unspoiled mesh gives the signs."""
    vertices, faces = (mesh.vertices, mesh.faces) if kind == "as it is" else spoiled(mesh, kind)
    grid = geomops.Grid.around(vertices, setting.size(128, 8))
    points, indices = grid.points(), faces.numpy().astype(np.uint32)
    inside = geomops.voxelize(mesh.vertices, mesh.faces, grid)

    def error(theirs, ours):
        wrong = float(((ours < 0) != inside).sum() / inside.sum().clamp_min(1))
        return max(distance_error(np.abs(theirs), ours.abs()), wrong / 15)

    prepare = {
        OURS: lambda: lambda v: geomops.sample_grid(geomops.MeshSDF(v, faces), grid),
        "Open3D": lambda: lambda v: signed_distances(open3d_scene(v, indices), points),
    }
    return Problem([vertices], prepare, error=error, tolerance=1e-3)


def sphere_with(setting, subdivisions, holes=0, repeats=0, stray=False):
    """A flaw that once made queries far slower, beside our own speed without it."""
    vertices, whole = geomops.icosphere(setting.size(subdivisions, 3))
    faces = torch.cat(
        [whole[torch.randperm(len(whole))[setting.size(holes, holes // 500) :]], whole[:1].expand(repeats, 3)]
    )
    flawed = Mesh("flawed", vertices, faces)
    if stray:
        flawed = Mesh(
            "flawed",
            torch.cat([vertices, 1e6 + torch.eye(3)]),
            torch.cat([faces, len(vertices) + torch.arange(3)[None]]),
        )
    points = 2.4 * torch.rand(setting.size(64**3, 500), 3) - 1.2
    prepare = {
        OURS: lambda: geomops.MeshSDF(flawed.vertices, flawed.faces),
        UNFLAWED: lambda: geomops.MeshSDF(vertices, whole),
    }
    return Problem([points], prepare, error=distance_error, tolerance=5e-3)


def one_of_a_pack(setting):
    vertices, faces = blob(3)

    def query(count):
        pack = geomops.MeshSDF.pack([(vertices.clone(), faces) for _ in range(count)])
        return functools.partial(pack, mesh_index=count // 2)

    return Problem(
        [torch.randn(500, 3)], {OURS: lambda: query(setting.size(500, 20)), UNFLAWED: lambda: query(1)}
    )


def works(setting):
    """The sign is decided on the host, and these flaws slowed the CPU's search."""
    if setting.device != "cpu":
        return
    closed = [
        mesh
        for mesh in setting.meshes
        if geomops.MeshSDF(mesh.vertices, mesh.faces).is_closed and "chair" not in mesh.name
    ]
    messy = [(mesh, "as it is") for mesh in setting.meshes if "chair" in mesh.name]
    middling = min(closed, key=lambda mesh: abs(len(mesh.faces) - 25_000), default=None)
    messy += [(middling, kind) for kind in ("double-sided", "as a soup") if middling]
    for mesh, kind in messy:
        setup = functools.partial(messy_grid, setting, mesh, kind)
        yield Work(
            "MeshSDF", f"messy mesh, {kind}: the build and 128³", ("Open3D",), {FORWARD: 15}, setup, mesh.name
        )
    flaws = {
        "2,700 holes in 327,680 faces": functools.partial(sphere_with, setting, 7, holes=2700),
        "1,500 holes in 81,920 faces": functools.partial(sphere_with, setting, 6, holes=1500),
        "one face repeated 20,000 times": functools.partial(sphere_with, setting, 6, repeats=20_000),
        "a stray face far away": functools.partial(sphere_with, setting, 6, stray=True),
        "500 points on one mesh of 500": functools.partial(one_of_a_pack, setting),
    }
    for name, setup in flaws.items():
        yield Work("MeshSDF", f"flaw: {name}", (UNFLAWED,), {FORWARD: 0.33}, setup)
