"""Errors of our result against a peer's. Each takes (theirs, ours), and a NaN counts as a failure."""

import math

import torch


def worst(*errors):
    """Python's max would drop a NaN that does not come first."""
    return math.nan if any(map(math.isnan, errors)) else max(map(float, errors))


def on_host(values):
    if hasattr(values, "strides") and not values.flags.c_contiguous:
        values = values.copy()  # Torch refuses negative strides.
    return torch.as_tensor(values).detach().cpu().double()


def relative_error(theirs, ours):
    ours = on_host(ours)
    theirs = on_host(theirs).reshape(ours.shape)
    return float((theirs - ours).norm() / theirs.norm())


def share_unequal(theirs, ours):
    """For results that jump, such as the hits of rays, where a norm would be ruled by a few ties."""
    ours = on_host(ours)
    close = torch.isclose(on_host(theirs).reshape(ours.shape), ours, rtol=1e-3, atol=1e-4)
    return float((~close).double().mean())


def distance_error(theirs, ours, is_inside=None):
    """The relative error of the sizes, or the share of signs that differ, whichever is larger.

    Where a peer's signs are not exact, `is_inside(indices)` decides a sample of the disputed ones.
    """
    theirs, ours = on_host(theirs).flatten(), on_host(ours).flatten()
    on_surface = theirs.abs() < 1e-6 * theirs.abs().max()
    disputed = ((theirs * ours < 0) & ~on_surface).nonzero()[:, 0]
    share = len(disputed) / len(ours)
    if is_inside and share:
        sample = disputed[:: len(disputed) // 32 + 1]
        share *= float((is_inside(sample) != (ours[sample] < 0)).double().mean())
    return worst(relative_error(theirs.abs(), ours.abs()), share)


def surface_error(theirs, ours):
    """Of two (vertices, faces) in any order: the relative error of the area, or the mean distance from the
    vertices of one to those of the other in edge lengths, whichever is larger."""
    from scipy.spatial import KDTree

    vertices = [on_host(mesh[0]) for mesh in (theirs, ours)]
    if not (len(vertices[1]) and vertices[1].isfinite().all()):
        return math.inf
    corners = [v[on_host(mesh[1]).long()] for v, mesh in zip(vertices, (theirs, ours), strict=True)]
    areas = [torch.linalg.cross(c[:, 1] - c[:, 0], c[:, 2] - c[:, 0]).norm(dim=1).sum() for c in corners]
    edge = (corners[0][:, 1] - corners[0][:, 0]).norm(dim=1).mean()
    gaps = [KDTree(a.numpy()).query(b.numpy())[0].mean() for a, b in (vertices, vertices[::-1])]
    return worst((areas[1] / areas[0] - 1).abs(), max(gaps) / edge)
