"""Small meshes for tests."""

import itertools

import torch

import geomops


def cube(dtype=torch.float32):
    """[0, 1]³ as 12 outward triangles. The last two are its lid, z = 1."""
    vertices = torch.tensor(list(itertools.product((0, 1), repeat=3)), dtype=dtype)
    quads = torch.tensor([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    return vertices, quads[:, [0, 1, 2, 0, 2, 3]].view(-1, 3)


def sheet(rows, columns, dtype=torch.float32):
    """A flat, regular grid that faces +z."""
    vertices = torch.cartesian_prod(torch.arange(rows), torch.arange(columns), torch.arange(1)).to(dtype)
    corner = torch.arange(rows * columns).view(rows, columns)[:-1, :-1].reshape(-1, 1)
    return vertices, (corner + torch.tensor([0, columns, columns + 1, 0, columns + 1, 1])).view(-1, 3)


def bowl():
    """An open, irregular mesh of 43 vertices, the last of which is in no face."""
    vertices, faces = geomops.icosphere(1, dtype=torch.float64)
    return torch.cat([vertices, vertices[:1] * 0.5]), faces[:-7]


def joined(*meshes):
    offsets = itertools.accumulate((len(vertices) for vertices, _ in meshes), initial=0)
    return torch.cat([v for v, _ in meshes]), torch.cat(
        [f + n for (_, f), n in zip(meshes, offsets, strict=False)]
    )


def unwelded(vertices, faces):
    return vertices[faces].flatten(0, 1), torch.arange(faces.numel()).view(-1, 3)


def box_distance(points):
    """The signed distance to `cube()`."""
    beyond = (points - 0.5).abs() - 0.5
    return beyond.relu().norm(dim=-1) + beyond.amax(-1).clamp_max(0)
