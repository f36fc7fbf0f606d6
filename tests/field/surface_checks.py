"""What the tests of marching cubes and of extraction share."""

import torch

from tests.support import assert_close


def assert_closed_manifold(vertices, faces):
    """Every directed edge occurs once and its reverse once, and every vertex is used."""
    keys, reverse = faces * len(vertices) + faces.roll(-1, 1), faces.roll(-1, 1) * len(vertices) + faces
    assert torch.equal(keys.flatten().sort().values, reverse.unique())
    assert len(faces.sort(1).values.unique(dim=0)) == len(faces)
    assert len(faces.unique()) == len(vertices)


def volume(vertices, faces):
    return torch.linalg.det(vertices[faces].double()).sum().item() / 6


def counted(field):
    def wrapper(points):
        wrapper.count += len(points)
        return field(points)

    wrapper.count = 0
    return wrapper


def distance(points, center, radius):
    return (points - points.new_tensor(center)).norm(dim=1) - radius


def assert_same_mesh(found, expected):
    assert torch.equal(found[1].cpu(), expected[1].cpu())
    assert_close(found[0], expected[0], 1e-7)
