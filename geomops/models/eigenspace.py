"""The leading eigenvectors of a scatter matrix XᵀX, by a method that suits the shape of X."""

from collections.abc import Callable

import torch
from torch import Tensor

from geomops.ops.skinning.basis_product import combine, project

_BAND = 72  # Rows of a symmetric product that are computed at once, up to the diagonal.
_OVERSAMPLING = 8
_TOLERANCE = 2e-3  # Iteration stops when no eigenvalue is expected to be short by more than this fraction.
_RESOLUTION = 1e-10  # The least ratio to the largest eigenvalue at which one keeps three digits.


def leading(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues of a symmetric matrix, descending, and their eigenvectors as rows.

    Only the lower triangle is read.
    """
    values, vectors = torch.linalg.eigh(matrix.double())
    return values.flip(0)[:count].clamp_min(0), vectors.flip(1)[:, :count].T


def are_resolved(values: Tensor) -> Tensor:
    """Which of some descending eigenvalues stand clear of the first one's rounding error."""
    return values >= values[0] * _RESOLUTION


def orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T


def from_gram(wide: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The leading eigenpairs for few samples, in float64. X maps the eigenvectors of XXᵀ to those of XᵀX."""
    gram = wide.new_zeros(len(wide), len(wide))
    for top in range(0, len(wide), _BAND):
        gram[top : top + _BAND, : top + _BAND] = project(wide[top : top + _BAND], wide[: top + _BAND])
    values, mixtures = leading(gram, count)
    return values, orthonormal(combine(mixtures, wide))


def by_block_krylov(multiply: Callable[[Tensor], Tensor], like: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The leading eigenpairs by block Krylov iteration. `multiply` takes rows Q to Q XᵀX.

    `like` is one sample. The start is fixed and lies in feature space, so the order of the samples does not matter.
    """
    size = len(like)
    start = torch.randn(
        (min(count + _OVERSAMPLING, size), size), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    block = orthonormal(multiply(start.to(like)))
    basis, images = block, multiply(block)
    while True:
        # The lower triangle pairs each image with the larger directions before it, and so keeps its digits.
        values, mixtures = leading(project(images, basis), len(start))
        values, gaps, mixtures = values[:count], values[:count] - values[-1], mixtures[:count]
        # Only the newest images reach outside the basis, so the residuals are mixtures of those parts.
        outside = images[-len(block) :]
        for _ in range(2):
            outside = outside - combine(project(outside, basis), basis)
        residuals = combine(mixtures[:, -len(block) :].to(like), outside).double().norm(dim=1)
        converged = (residuals.square() / gaps).fmin(residuals) <= _TOLERANCE * values
        # One block alone has small residuals on a flat spectrum, even if it has missed a larger eigenvalue.
        if len(basis) == size or (len(basis) > len(start) and (converged | ~are_resolved(values)).all()):
            return values, orthonormal(combine(mixtures.to(like), images))
        block = orthonormal(outside[: size - len(basis)])
        block = orthonormal(block - combine(project(block, basis), basis))
        basis, images = torch.cat([basis, block]), torch.cat([images, multiply(block)])
