"""Norms and reciprocals whose derivatives stay finite at zero."""

from torch import Tensor


def safe_norm(vectors: Tensor) -> Tensor:
    """The norm over the last axis, with derivatives of every order finite (zero) at zero."""
    square = vectors.square().sum(-1)
    return square.masked_fill(square == 0, 1).sqrt().masked_fill(square == 0, 0)


def safe_inverse(values: Tensor) -> Tensor:
    zero = values == 0
    return values.masked_fill(zero, 1).reciprocal().masked_fill(zero, 0)


def unit_vectors(vectors: Tensor) -> Tensor:
    """Zero stays zero. Scaling first keeps the squares in range."""
    scaled = vectors * safe_inverse(vectors.detach().abs().amax(-1, keepdim=True))
    return scaled * safe_inverse(safe_norm(scaled)).unsqueeze(-1)
