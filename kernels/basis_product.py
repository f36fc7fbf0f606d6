"""Products with a basis of shapes. On a GPU, the matrix product is cuBLAS's."""

import torch
from torch import Tensor


def basis_product(
    x: Tensor,
    basis: Tensor,
    mean: Tensor | None,
    scale: Tensor | None,
    projects: bool,
    divide: bool,
    out: Tensor,
) -> None:
    rows, apply_scale = basis.flatten(1), torch.div if divide else torch.mul
    items = (out if projects else x).shape[:-1].numel()
    codes_shape, samples_shape = (items, rows.shape[0]), (items, rows.shape[1])
    # Calls with `out` keep their precision under autocast.
    if projects:
        x = x.to(basis.dtype) if mean is None else x - mean
        x = x if scale is None else apply_scale(x, scale)
        torch.mm(x.reshape(samples_shape), rows.T, out=out.view(codes_shape))
    elif mean is not None and scale is None:
        torch.addmm(mean.flatten(), x.view(codes_shape), rows, out=out.view(samples_shape))
    else:
        torch.mm(x.view(codes_shape), rows, out=out.view(samples_shape))
        if scale is not None:
            apply_scale(out, scale, out=out)
        if mean is not None:
            out.add_(mean)
