"""The leading eigenvectors of a scatter matrix XᵀX, by a method that suits the shape of X."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.basis_product import combine, project

_BAND = 72  # Rows of a symmetric product that are computed at once, up to the diagonal.
_OVERSAMPLING = 8
# Iteration stops when the residuals predict that less than this share of the captured variance is missing.
_TOLERANCE = 1e-4


def leading(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues of a symmetric matrix, descending, and their eigenvectors as rows.

    Only the lower triangle is read.
    """
    values, vectors = torch.linalg.eigh(matrix.double())
    return values.flip(0)[:count].clamp_min(0), vectors.flip(1)[:, :count].T


def _orthonormal(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T).Q.T


def from_gram(centered: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For few samples: the eigenvectors of XXᵀ, carried over by X."""
    wide = centered.double()
    gram = wide.new_zeros(len(wide), len(wide))
    for top in range(0, len(wide), _BAND):
        gram[top : top + _BAND, : top + _BAND] = project(wide[top : top + _BAND], wide[: top + _BAND])
    values, mixtures = leading(gram, count)
    return values, _orthonormal(combine(mixtures, wide))


def by_block_krylov(multiply: Callable[[Tensor], Tensor], like: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`multiply` takes rows Q to Q XᵀX, and `like` is one sample.

    The start is fixed and lies in feature space, so the order of the samples does not matter.
    """
    size = len(like)
    start = torch.randn(
        (min(count + _OVERSAMPLING, size), size), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    block = _orthonormal(multiply(start.to(like)))
    basis, images = block, multiply(block)
    while True:
        projected = project(images, basis)
        # The lower triangle pairs each image with the larger directions before it, and so keeps its digits.
        values, mixtures = leading(projected, count)
        stepped = combine(mixtures.to(like), images)
        residuals = (stepped - combine((values.unsqueeze(1) * mixtures).to(like), basis)).norm(dim=1).double()
        noise = 100 * torch.finfo(like.dtype).eps * values[0]
        missing = (residuals.square() / values.maximum(noise)).nan_to_num(0).sum()
        if missing <= _TOLERANCE * values.sum() or len(basis) == size:
            return values, _orthonormal(stepped)
        block = images[-len(block) :][: size - len(basis)]
        for _ in range(2):
            block = _orthonormal(block - combine(project(block, basis), basis))
        basis, images = torch.cat([basis, block]), torch.cat([images, multiply(block)])
