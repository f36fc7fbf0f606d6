import functools

import torch

import geomops
from benchmarks.work import FORWARD, OURS, Problem, Work

PEER = "point-cloud-utils"


def wrapping(setting, mesh):
    vertices, faces = mesh.vertices, mesh.faces
    size = float((vertices.amax(0) - vertices.amin(0)).max())
    resolution, leaves = setting.size(128, 48), setting.size(20_000, 5_000)

    def peer():
        import point_cloud_utils

        return lambda v: point_cloud_utils.make_mesh_watertight(v.numpy(), faces.numpy(), leaves)

    def error(theirs, ours):
        """The mean distance between the two surfaces, as a share of the size. Ours must also be closed."""
        meshes = [(torch.as_tensor(v).float(), torch.as_tensor(f)) for v, f in (theirs, ours)]
        if not geomops.MeshSDF(*meshes[1]).is_closed:
            return torch.inf
        return geomops.surface_metrics(*meshes, threshold=0, samples=5000).chamfer / size

    prepare = {OURS: lambda: lambda v: geomops.make_watertight(v, faces, resolution), PEER: peer}
    return Problem([vertices], prepare, error=error, tolerance=2 / resolution)


def works(setting):
    """The peer runs only on the host."""
    if setting.device != "cpu":
        return
    chosen = [setting.mesh_near(50_000), *(mesh for mesh in setting.meshes if "chair" in mesh.name)]
    for mesh in {mesh.name: mesh for mesh in chosen}.values():
        setup = functools.partial(wrapping, setting, mesh)
        yield Work("make_watertight", "128 cells, or 20,000 leaves", (PEER,), {FORWARD: 3}, setup, mesh.name)
