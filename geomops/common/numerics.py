"""Norms, reciprocals and means that stay finite at zero, as do their derivatives."""

from torch import Tensor


def safe_norm(vectors: Tensor, dim: int = -1) -> Tensor:
    """The norm over an axis, with derivatives of every order finite (zero) at zero."""
    square = vectors.square().sum(dim)
    return square.masked_fill(square == 0, 1).sqrt().masked_fill(square == 0, 0)


def safe_inverse(values: Tensor) -> Tensor:
    """1 / values, or zero where a value is zero."""
    zero = values == 0
    return values.masked_fill(zero, 1).reciprocal().masked_fill(zero, 0)


def unit_vectors(vectors: Tensor) -> Tensor:
    """Each vector over its length, or zero. Dividing by the largest entry first keeps the squares in range."""
    scaled = vectors * safe_inverse(vectors.detach().abs().amax(-1, keepdim=True))
    return scaled * safe_inverse(safe_norm(scaled)).unsqueeze(-1)


def batch_mean(losses: Tensor) -> Tensor:
    """The mean over a batch of any shape, or zero for an empty one."""
    if losses.dim() == 0:
        return losses
    return losses.mean() if losses.numel() > 1 else losses.sum()
