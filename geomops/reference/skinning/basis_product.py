"""The specification of products with a basis of shapes."""

import torch
from torch import Tensor


def basis_product(
    x: Tensor, basis: Tensor, mean: Tensor | None, scale: Tensor | None, *, projects: bool, divide: bool
) -> Tensor:
    """With `projects`, ((x - mean) · scale) @ basisᵀ, and otherwise (x @ basis) · scale + mean.

    The basis is (K, *shape), so samples are (..., *shape) and codes (..., K). `divide` uses 1 / scale.
    """

    def scaled(samples: Tensor) -> Tensor:
        return samples if scale is None else samples / scale if divide else samples * scale

    x = x.to(basis.dtype)
    # Autocast would round a body's coordinates by millimetres.
    with torch.autocast(x.device.type, enabled=False):
        if projects:
            return scaled(x if mean is None else x - mean).flatten(1 - basis.dim()) @ basis.flatten(1).T
        offsets = scaled((x @ basis.flatten(1)).unflatten(-1, basis.shape[1:]))
        return offsets if mean is None else offsets + mean
