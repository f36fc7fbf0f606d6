"""Finds the few points that a body must pose to give some keypoints. All of this runs on the CPU, in float64."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_floating
from geomops._runtime.indices import as_indices
from geomops.ops.sparse.sparse_product import sparse_product
from geomops.prepared.body_arrays import BodyArrays
from geomops.prepared.sparse_matrix import SparseMatrix


class BodyPoints(NamedTuple):
    """N points, which are skinned like vertices, and of which K keypoints are made."""

    of_vertices: Tensor  # Sparse (N, V): each point at rest as a combination of the vertices at rest
    weights: Tensor  # (N, J)
    regressor: Tensor | None  # Sparse (K, N), or None where the keypoints are the points


def _sparse(rows: Tensor, columns: Tensor, values: Tensor, *shape: int) -> Tensor:
    return torch.sparse_coo_tensor(
        torch.stack([rows, columns]), values, shape, check_invariants=True
    ).coalesce()


def _checked_regressor(regressor: Any, num_vertices: int) -> Tensor:
    if isinstance(regressor, Tensor):
        if regressor.requires_grad:
            raise ValueError(
                "regressor requires a gradient, but a keypoint module's is constant; "
                "detach it, or learn it as regressor @ model(...).vertices"
            )
        regressor = regressor.to_dense()
        check_floating("regressor", regressor)
    if len(regressor.shape) != 2 or regressor.shape[1] != num_vertices:
        raise ValueError(f"regressor must have shape (K, {num_vertices}), got {tuple(regressor.shape)}")
    matrix = regressor if isinstance(regressor, SparseMatrix) else SparseMatrix(regressor)
    return matrix.to("cpu").to_sparse_coo()


def _vertices(indices: Tensor, weights: Tensor, regressor: Tensor | None = None) -> BodyPoints:
    count = len(indices)
    selection = _sparse(torch.arange(count), indices, weights.new_ones(count), count, len(weights))
    return BodyPoints(selection, weights[indices], regressor)


def _used_vertices(regressor: Tensor, weights: Tensor) -> BodyPoints:
    is_used = regressor.values() != 0
    keypoint, vertex = regressor.indices()[:, is_used]
    indices, point = vertex.unique(return_inverse=True)
    compact = _sparse(keypoint, point, regressor.values()[is_used], len(regressor), len(indices))
    return _vertices(indices, weights, compact)


def _joint_centroids(regressor: Tensor, weights: Tensor, has_remainder: bool) -> BodyPoints:
    """One point for each keypoint and joint, however many vertices the regressor reads.

    Under linear skinning, Σᵥ rᵥ Σⱼ wᵥⱼ Tⱼ(xᵥ) = Σⱼ mⱼ Tⱼ(cⱼ), where cⱼ is the centroid of the xᵥ under the masses
    rᵥ wᵥⱼ, and mⱼ is their total. Positive and negative masses get separate centroids, so that no total is near zero.
    """
    count, joints = weights.shape
    # What a row lacks of one goes to a last column, whose points follow no joint and get only the translation.
    padded = torch.cat([weights, (1 - weights.sum(1, keepdim=True)) * has_remainder], 1)
    keypoint, vertex = regressor.indices()
    entry, joint = (padded != 0)[vertex].nonzero().T
    mass = regressor.values()[entry] * padded[vertex[entry], joint]
    entry, joint, mass = (x[mass != 0] for x in (entry, joint, mass))
    keys, point = ((keypoint[entry] * (joints + 1) + joint) * 2 + (mass < 0)).unique(return_inverse=True)
    totals = mass.new_zeros(len(keys)).index_add(0, point, mass)
    return BodyPoints(
        _sparse(point, vertex[entry], mass / totals[point], len(keys), count),
        torch.eye(joints + 1, joints, dtype=torch.float64)[keys // 2 % (joints + 1)],
        _sparse(keys // 2 // (joints + 1), torch.arange(len(keys)), totals, len(regressor), len(keys)),
    )


def points_for(arrays: BodyArrays, indices_or_regressor: Any, method: str) -> BodyPoints:
    """The fewest points that give these keypoints."""
    given, weights = indices_or_regressor, arrays.weights.to("cpu").to_sparse_coo().to_dense()
    if not isinstance(given, SparseMatrix) and not hasattr(given, "tocoo"):
        given = as_tensor(given)
    if isinstance(given, Tensor) and given.dim() < 2:
        return _vertices(as_indices("indices", given, len(weights), "K")[0].cpu().long(), weights)
    regressor = _checked_regressor(given, len(weights))
    choices = [_used_vertices(regressor, weights)]
    if method == "linear":
        choices.append(_joint_centroids(regressor, weights, arrays.misses_translation(arrays.template.dtype)))
    return min(choices, key=lambda points: len(points.weights))


def arrays_of_points(arrays: BodyArrays, points: BodyPoints) -> BodyArrays:
    """The same skeleton, with the points in place of the vertices."""
    point, vertex = points.of_vertices.indices()
    used, columns = vertex.unique(return_inverse=True)
    matrix = SparseMatrix(
        _sparse(point, columns, points.of_vertices.values(), len(points.weights), len(used))
    )

    def at_points(values: Tensor) -> Tensor:
        needed = values.index_select(-2, used.to(values.device)).to("cpu", torch.float64)
        return sparse_product(needed, matrix).to(values)

    weights = SparseMatrix(points.weights).to(arrays.device)
    return arrays.with_vertices(at_points(arrays.template), at_points(arrays.basis), weights)
