"""Generated meshes of the kinds that files hold, the real ones where they exist, and dense Laplacians."""

import numpy as np
import pytest
import torch

import geomops
from geomops.shapes import blob
from tests.conftest import MESHES
from tests.meshes import cube, joined, sheet, unwelded


def scan():
    """Irregular triangles in no useful order, with a hole and unused vertices."""
    vertices, faces = blob(4)
    order = torch.randperm(len(vertices))
    faces = order[faces[vertices[faces[:, 0], 2] > -0.4]]
    return (vertices + 0.004 * torch.randn_like(vertices))[order.argsort()], faces


def machined_part(sides=90):
    """A long prism of needles, with a fan at each end."""
    rim = torch.arange(sides)
    angles, after = rim * (2 * torch.pi / sides), rim.roll(-1)
    ring = torch.stack([angles.cos(), angles.sin(), 0 * angles], 1)
    triangles = [
        (rim, after, after + sides),
        (rim, after + sides, rim + sides),
        (0 * rim[2:], rim[2:], rim[1:-1]),
        (0 * rim[2:] + sides, rim[1:-1] + sides, rim[2:] + sides),
    ]
    faces = torch.cat([torch.stack(corners, 1) for corners in triangles])
    return torch.cat([ring, ring + torch.tensor([0, 0, 20])]), faces


GENERATED = {
    "scan": scan,
    "machined part": machined_part,
    "quads and a soup": lambda: joined(sheet(20, 30), unwelded(*cube())),
    "sphere": lambda: geomops.icosphere(3),
    "blob": lambda: blob(5),
}
KINDS = "scan", "machined part", "quads and a soup"


def for_meshes(*names):
    """Runs a test with each `name` that is generated, or is a file on this machine."""
    return pytest.mark.parametrize("name", [n for n in names if n in GENERATED or (MESHES / n).exists()])


def named_mesh(name, dtype=torch.float32):
    if name not in GENERATED:
        return geomops.load_mesh(MESHES / name, weld=False, dtype=dtype)
    vertices, faces = GENERATED[name]()
    return vertices.to(dtype), faces


def dense_laplacian(vertices, faces, weights, normalize="degree", clamp=False):
    """By NumPy, one face at a time, with cotangents from the angles themselves and areas by Heron's formula."""
    points = vertices.detach().double().numpy()
    matrix, areas = np.zeros((len(points),) * 2), np.zeros(len(points))
    for face in faces.tolist():
        for i, j, k in (face, face[1:] + face[:1], face[2:] + face[:2]):
            a, b, c = (np.linalg.norm(points[p] - points[q]) for p, q in ((i, k), (j, k), (i, j)))
            angle = np.arccos((a * a + b * b - c * c) / (2 * a * b))
            matrix[i, j] = matrix[j, i] = 1 if weights == "uniform" else matrix[i, j] + 0.5 / np.tan(angle)
            areas[k] += np.sqrt((a + b + c) * (b + c - a) * (a + c - b) * (a + b - c)) / 12
    matrix = matrix.clip(min=0) if clamp else matrix
    divisors = {"degree": matrix.sum(1), "area": areas, None: np.ones(len(points))}[normalize]
    return torch.from_numpy((np.diag(matrix.sum(1)) - matrix) / np.where(divisors, divisors, 1)[:, None])
