"""The device, sizes and meshes of a run."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

import geomops
from geomops.shapes import blob


@dataclass(frozen=True)
class Mesh:
    name: str
    vertices: torch.Tensor
    faces: torch.Tensor


@dataclass(frozen=True)
class Setting:
    device: str
    folder: Path | None
    tiny: bool  # Rehearses every step in seconds. Its timings mean nothing.

    def size(self, full, tiny):
        return tiny if self.tiny else full

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device).to(dtype)

    @functools.cached_property
    def meshes(self):
        if self.folder is None:
            shapes = [blob(n) for n in self.size((4, 5, 6), (2,))]
            vertices, faces = shapes[-1]
            shapes.append((vertices, faces[vertices[faces[:, 0], 2] > -0.5]))
            return [Mesh(f"blob of {len(faces):,} faces", vertices, faces) for vertices, faces in shapes]
        paths = sorted(
            path
            for path in self.folder.iterdir()
            if path.suffix.lower() in (".obj", ".ply", ".stl", ".off", ".glb")
        )
        if not paths:
            raise ValueError(f"{self.folder} holds no mesh files")
        return [Mesh(path.name, *geomops.load_mesh(path, weld=False)) for path in paths]

    def mesh_near(self, count):
        """The welded mesh whose vertex count is nearest."""
        welded = [mesh for mesh in self.meshes if len(mesh.faces) > 1.8 * len(mesh.vertices)] or self.meshes
        return min(welded, key=lambda mesh: max(len(mesh.vertices) / count, count / len(mesh.vertices)))

    def mesh_of(self, count):
        """Copies of that mesh, in file order, cut to `count` vertices or up to two more."""
        count = self.size(count, 150)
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
        return Mesh(mesh.name, vertices[used], faces)


def shape_name(*shape):
    return " × ".join(f"{n:,}" for n in shape)
