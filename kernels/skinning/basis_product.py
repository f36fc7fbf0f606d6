"""Products with a basis of shapes. On a GPU, the matrix product is cuBLAS's."""

import torch
from torch import Tensor

from geomops._runtime.dtypes import as_dtype


def basis_product(
    x: Tensor,
    basis: Tensor,
    mean: Tensor | None,
    scale: Tensor | None,
    projects: bool,
    divide: bool,
    out: Tensor,
) -> None:
    apply_scale, items = torch.div if divide else torch.mul, (out if projects else x).shape[:-1].numel()
    if scale is not None and basis.shape[0] < items:  # The basis is then smaller than the samples.
        basis, scale = apply_scale(basis, scale), None
    rows = basis.flatten(1)
    codes_shape, samples_shape = (items, rows.shape[0]), (items, rows.shape[1])
    # Calls with `out` keep their precision under autocast.
    if projects:
        x = as_dtype(x, basis.dtype) if mean is None else x - mean
        x = x if scale is None else apply_scale(x, scale)
        torch.mm(_shaped(x, samples_shape), rows.T, out=_shaped(out, codes_shape))
    elif mean is not None and scale is None:
        torch.addmm(mean.flatten(), _shaped(x, codes_shape), rows, out=_shaped(out, samples_shape))
    else:
        torch.mm(_shaped(x, codes_shape), rows, out=_shaped(out, samples_shape))
        if scale is not None and mean is not None:
            (torch.addcdiv if divide else torch.addcmul)(mean, out, scale, out=out)
        elif scale is not None:
            apply_scale(out, scale, out=out)


def _shaped(x: Tensor, shape: tuple[int, int]) -> Tensor:
    return x if x.shape == shape else x.view(shape)
