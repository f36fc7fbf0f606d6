"""Generated meshes."""

import functools
import itertools
import math

import torch
from torch import Tensor

from ._runtime.indices import as_count
from .prepared.base import builder

MAX_SUBDIVISIONS = 10


@functools.cache
@builder
def _icosahedron() -> tuple[Tensor, Tensor]:
    golden = (1 + math.sqrt(5)) / 2
    rectangle = torch.tensor(
        [[0, a, b * golden] for a in (-1, 1) for b in (-1, 1)], dtype=torch.float64, device="cpu"
    )
    vertices = torch.cat([rectangle.roll(shift, 1) for shift in range(3)])
    triples = torch.tensor(list(itertools.permutations(range(12), 3)), device="cpu")
    corners = vertices[triples]
    adjacent = ((corners - corners.roll(1, 1)).norm(dim=-1) < 2.5).all(1)  # Edges have length 2.
    return vertices, triples[adjacent & (torch.linalg.det(corners) > 0) & (triples.argmin(1) == 0)]


def icosphere(
    subdivisions: int = 3, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor]:
    """The unit sphere as 10·4ⁿ + 2 vertices and 20·4ⁿ outward faces, for n subdivisions.

    The vertices have this dtype, and both results are on this device. Each subdivision appends its new vertices.

    Example:
        >>> vertices, faces = geomops.icosphere(1)
        >>> vertices.shape, faces.shape
        (torch.Size([42, 3]), torch.Size([80, 3]))
    """
    if as_count("subdivisions", subdivisions) > MAX_SUBDIVISIONS:
        raise ValueError(
            f"subdivisions must be at most {MAX_SUBDIVISIONS} (21 million faces), got {subdivisions}"
        )
    vertices, faces = _icosahedron()
    vertices = vertices / vertices.norm(dim=1, keepdim=True)
    for _ in range(subdivisions):
        count, following = len(vertices), faces.roll(-1, 1)
        edges, middle = (faces.minimum(following) * count + faces.maximum(following)).unique(
            return_inverse=True
        )
        added, middle = vertices[edges // count] + vertices[edges % count], middle + count
        vertices = torch.cat([vertices, added / added.norm(dim=1, keepdim=True)])
        outer = torch.stack([faces, middle, middle.roll(1, 1)], dim=-1)
        faces = torch.cat([outer, middle.unsqueeze(1)], dim=1).flatten(0, 1)
    return vertices.to(device, dtype or torch.get_default_dtype()), faces.to(device, copy=True)


def blob(subdivisions: int = 4) -> tuple[Tensor, Tensor]:
    """A closed, lobed shape, for demos and benchmarks that are given no mesh."""
    sphere, faces = icosphere(subdivisions)
    x, y, z = sphere.unbind(1)
    radius = (
        1 + 0.35 * torch.sin(4 * x + 1) * torch.sin(3 * y) * torch.cos(4 * z) + 0.2 * torch.sin(5 * z + 2 * x)
    )
    return sphere * radius.unsqueeze(1) * sphere.new_tensor([1, 0.75, 0.55]), faces
