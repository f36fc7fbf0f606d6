"""The device, dtype and meshes that a case is built with."""

import functools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

import geomops
from geomops.shapes import blob


class Mesh(NamedTuple):
    vertices: torch.Tensor
    faces: torch.Tensor


# The meshes of the published results: the file, its number of vertices, and whether it is closed.
PUBLISHED = {
    "face": ("canonical_face_model.obj", 468, False),
    "spot": ("spot.obj", 2930, True),
    "body": ("makehuman_body.obj", 13_380, True),
    "bunny": ("stanford-bunny.obj", 35_947, False),
    "koala": ("koala.obj", 49_999, True),
    "cycloidal": ("cycloidal.ply", 21_000, True),
    "clothed body": ("makehuman_with_helpers.obj", 19_158, False),
    "chair": ("chair_model.obj", 2000, False),
}
GENERATED = {
    "icosahedron": functools.partial(geomops.icosphere, 0),
    **{f"blob {level}": functools.partial(blob, level) for level in range(1, 8)},
}
# The meshes that serve where only the number of vertices is asked for.
TEMPLATES = {"icosahedron": 12, "blob 2": 162} | {
    name: PUBLISHED[name][1] for name in ("face", "spot", "body", "bunny", "koala")
}


def distance_in_size(count, wanted):
    return abs(math.log(count / wanted))


@functools.cache
def load(path):
    return Mesh(*geomops.load_mesh(path, weld=False))


@functools.cache
def candidates(folder):
    """(name, mesh, whether it is closed) for what can stand in for a published mesh."""
    if folder is None:
        meshes = {f"blob {level}": Mesh(*blob(level)) for level in (3, 4, 5, 6)}
        for name, (vertices, faces) in list(meshes.items()):
            used, faces = faces[vertices[faces[:, 0], 2] > -0.5].unique(return_inverse=True)
            meshes[f"open {name}"] = Mesh(vertices[used], faces)
    else:
        suffixes = ".obj", ".ply", ".stl", ".off", ".glb"
        meshes = {
            path.name: load(path) for path in sorted(folder.iterdir()) if path.suffix.lower() in suffixes
        }
        if not meshes:
            raise ValueError(f"{folder} holds no mesh files")
    return [(name, mesh, geomops.MeshSDF(*mesh).is_closed) for name, mesh in meshes.items()]


@dataclass
class Setting:
    """Meshes come in host memory and in float32. `used` collects their names for the results."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    folder: Path | None = None
    used: set = field(default_factory=set)

    @property
    def wide(self):
        """The dtype for what has no 16-bit form."""
        return torch.promote_types(self.dtype, torch.float32)

    def put(self, tensor):
        """For a tensor that is no input: on the device, and if floating, in the dtype."""
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    def mesh(self, name):
        """A name of PUBLISHED or GENERATED, or any file name. If the folder lacks it, a like mesh stands in."""
        file, count, closed = PUBLISHED.get(name, (name, 10_000, True))
        if name in GENERATED:
            return Mesh(*GENERATED[name]())
        if self.folder and (self.folder / file).exists():
            mesh = load(self.folder / file)
        else:
            file, mesh, _ = min(
                candidates(self.folder),
                key=lambda each: (each[2] != closed, distance_in_size(len(each[1].vertices), count)),
            )
        self.used.add(file)
        return mesh

    def mesh_near(self, count):
        """The whole mesh whose vertex count is nearest."""
        return self.mesh(min(TEMPLATES, key=lambda name: distance_in_size(TEMPLATES[name], count)))

    def mesh_of(self, count):
        """Copies of that mesh, in file order, cut to `count` vertices or up to two more."""
        mesh = self.mesh_near(count)
        size = len(mesh.vertices)
        copies = range(-(-count // size))
        vertices = torch.cat(
            [mesh.vertices + 3 * i * mesh.vertices.abs().max() * torch.eye(3)[0] for i in copies]
        )
        faces = torch.cat([mesh.faces + i * size for i in copies])
        # Dropping the last faces, rather than the last vertices, leaves no vertex unused.
        first_use = torch.full((len(vertices),), len(faces)).scatter_reduce(
            0, faces.flatten(), torch.arange(len(faces)).repeat_interleave(3), "amin"
        )
        used, faces = faces[
            first_use[faces].amax(1) <= first_use.sort().values[min(count, len(vertices)) - 1]
        ].unique(return_inverse=True)
        return Mesh(vertices[used], faces)

    def batch_of(self, batch, count):
        """The topology of `mesh_of(count)` on the device, and (batch, V, 3) shaken copies of its vertices."""
        vertices, faces = self.mesh_of(count)
        edge = (vertices[faces[:, 0]] - vertices[faces[:, 1]]).norm(dim=1).median()
        # In bfloat16, and far from the origin, only a hard shake keeps faces from collapsing.
        shake = 0.3 * vertices.std() if self.dtype == torch.bfloat16 else 0.1 * edge
        return geomops.Topology(faces.to(self.device)), vertices + shake * torch.randn(batch, *vertices.shape)
