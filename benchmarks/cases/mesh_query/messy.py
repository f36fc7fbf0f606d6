import functools

import torch

import geomops
from benchmarks.case import FORWARD, Problem, case, library
from benchmarks.checks import distance_error, relative_error
from geomops.shapes import blob

from .peers import open3d_with_build


def spoiled(mesh, kind):
    """The mesh as data sets hold them: with each face again in reverse, or as loose faces wound at random."""
    vertices, faces = mesh.vertices, mesh.faces
    if kind == "double-sided":
        return vertices, torch.cat([faces, faces.flip(1)])
    corners = vertices[torch.where(torch.rand(len(faces), 1) < 0.4, faces.flip(1), faces)].flatten(0, 1)
    return corners + 1e-6 * vertices.std() * torch.randn_like(corners), torch.arange(len(corners)).view(-1, 3)


@case(
    "MeshSDF, messy mesh",
    "the build and {2}³, {0} {1}",
    tiny=("blob 2", "double-sided", 8),
    sizes=[("chair", "as it is", 128), ("body", "double-sided", 128), ("body", "as a soup", 128)],
    passes=(FORWARD,),
)
def messy_grid(setting, name, kind, side):
    """Open3D's signs are wrong on these, so it vouches only for sizes. The unspoiled mesh gives the signs."""
    mesh = setting.mesh(name)
    vertices, faces = mesh if kind == "as it is" else spoiled(mesh, kind)
    grid = geomops.Grid.around(vertices, side)

    def verify(ours):
        inside = geomops.voxelize(*mesh, grid)
        assert ((ours < 0) != inside).sum() <= 0.01 * inside.sum()

    return Problem(
        [vertices],
        lambda v: geomops.sample_grid(geomops.MeshSDF(v, faces), grid),
        {"Open3D": library(lambda: functools.partial(open3d_with_build(faces), grid.points()))},
        check=lambda theirs, ours: relative_error(abs(theirs), ours.abs()),
        tolerance=1e-3,
        verify=verify,
    )


@case(
    "MeshSDF, flawed sphere",
    "{1}³ points, {0} faces, {3} {2}",
    tiny=(1280, 8, "repeats of one face", 20),
    sizes=[
        (81_920, 64, "holes", 1500),
        (327_680, 64, "holes", 2700),
        (81_920, 64, "repeats of one face", 20_000),
        (81_920, 64, "stray face far away", 1),
        (81_920, 64, "holes", 0),
        (327_680, 64, "holes", 0),
    ],
    passes=(FORWARD,),
)
def flawed(setting, face_count, side, flaw, count):
    """Flaws that can slow a search. They have no peer: the sizes with no holes give the times to compare."""
    vertices, faces = geomops.icosphere((face_count // 20).bit_length() // 2)
    if flaw == "holes":
        faces = faces[torch.randperm(len(faces))[count:]]
    elif flaw == "repeats of one face":
        faces = torch.cat([faces, faces[:1].expand(count, 3)])
    else:
        faces = torch.cat([faces, len(vertices) + torch.arange(3)[None]])
        vertices = torch.cat([vertices, 1e6 + torch.eye(3)])
    points = 2.4 * torch.rand(side**3, 3) - 1.2

    def verify(ours):
        assert distance_error(points.norm(dim=-1) - 1, ours) <= 15 / face_count + 2e-3

    return Problem([points], geomops.MeshSDF(vertices, faces), {}, verify=verify)


@case(
    "MeshSDF.pack",
    "{} points on one mesh of {}",
    tiny=(50, 3),
    sizes=[(500, 500), (500, 1)],
    passes=(FORWARD,),
)
def one_of_a_pack(setting, count, meshes):
    vertices, faces = blob(3)
    pack = geomops.MeshSDF.pack([(vertices.clone(), faces) for _ in range(meshes)])
    return Problem(
        [torch.randn(count, 3)],
        functools.partial(pack, mesh_index=meshes // 2),
        {},
        expected=lambda points: geomops.reference.mesh_sdf(points, vertices, faces),
    )


@case(
    "make_watertight",
    "{1} cells or {2} leaves, {0}",
    tiny=("blob 2", 32, 500),
    sizes=[("koala", 128, 20_000), ("chair", 128, 20_000)],
    passes=(FORWARD,),
)
def wrapping(setting, name, resolution, leaves):
    vertices, faces = setting.mesh(name)
    size = float((vertices.amax(0) - vertices.amin(0)).max())

    def peer():
        import point_cloud_utils

        return lambda v: point_cloud_utils.make_mesh_watertight(v.numpy(), faces.numpy(), leaves)

    def error(theirs, ours):
        """The mean distance between the two surfaces, as a share of the size."""
        meshes = [(torch.as_tensor(v).float(), torch.as_tensor(f)) for v, f in (theirs, ours)]
        return geomops.surface_metrics(*meshes, threshold=0, samples=5000).chamfer / size

    def verify(ours):
        assert geomops.MeshSDF(*ours).is_closed
        assert (
            torch.stack(ours[0].aminmax(dim=0)) - torch.stack(vertices.aminmax(dim=0))
        ).abs().max() < size / 8

    return Problem(
        [vertices],
        lambda v: geomops.make_watertight(v, faces, resolution),
        {"point-cloud-utils": library(peer)},
        check=error,
        tolerance=2 / resolution,
        verify=verify,
    )
