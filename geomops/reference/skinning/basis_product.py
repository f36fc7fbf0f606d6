"""The specification of products with a basis of shapes."""

import torch
from torch import Tensor


def basis_product(
    x: Tensor, basis: Tensor, mean: Tensor | None, scale: Tensor | None, projects: bool, divide: bool
) -> Tensor:
    """Samples (..., *shape) to codes (..., K) with `projects`, and else back, for a (K, *shape) basis."""

    def scaled(samples: Tensor) -> Tensor:
        return samples if scale is None else samples / scale if divide else samples * scale

    with torch.autocast(x.device.type, enabled=False):  # Half precision would cost millimetres.
        if projects:
            x = x.to(basis.dtype)
            return scaled(x if mean is None else x - mean).flatten(1 - basis.dim()) @ basis.flatten(1).T
        offsets = scaled((x @ basis.flatten(1)).unflatten(-1, basis.shape[1:]))
        return offsets if mean is None else offsets + mean
