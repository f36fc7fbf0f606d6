"""The codes of samples that are only partly known, and noisy."""

import math

import torch
from torch import Tensor

from geomops.common.numerics import safe_inverse

_LEVELS_PER_OCTAVE = 3


def expected_codes(directions: Tensor, offsets: Tensor, known: Tensor) -> Tensor:
    """The posterior mean (..., K) of z in offsets = z @ directions + noise, where `known` (..., D) is true.

    The prior of z is standard normal. The noise is white and Gaussian, and its level is averaged out: each level
    up to the largest singular value counts by how likely it makes the (..., D) offsets.
    """
    left, singular, right = torch.linalg.svd(directions.T * known.unsqueeze(-1), full_matrices=False)
    unit = safe_inverse(singular[..., :1])
    singular, offsets = singular * unit, offsets.masked_fill(~known, 0) * unit
    along = torch.einsum("...dk,...d->...k", left, offsets)
    unexplained = (offsets - torch.einsum("...dk,...k->...d", left, along)).square().sum(-1, keepdim=True)
    # Singular values below ten roundings of the largest mean nothing, so the levels end there.
    steps = round(-_LEVELS_PER_OCTAVE * math.log2(10 * torch.finfo(directions.dtype).eps))
    noise = (
        torch.arange(steps, dtype=offsets.dtype, device=offsets.device) * (-2 / _LEVELS_PER_OCTAVE)
    ).exp2()
    variances = singular.square().unsqueeze(-2) + noise.unsqueeze(-1)
    # The levels are spaced by ratios, so one degree of freedom less makes their prior uniform.
    freedom = known.sum(-1, keepdim=True) - singular.shape[-1] - 1
    deviance = (  # This is -2 log likelihood, for each level.
        torch.einsum("...lk,...k->...l", 1 / variances, along.square())
        + variances.log().sum(-1)
        + freedom * noise.log()
        + unexplained / noise
    )
    factors = singular * torch.einsum("...l,...lk->...k", (deviance / -2).softmax(-1), 1 / variances)
    return torch.einsum("...jk,...j->...k", right, factors * along)
