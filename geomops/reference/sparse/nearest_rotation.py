"""The specification of the rotation nearest to a matrix."""

import math

import torch
from torch import Tensor

from geomops.common.numerics import unit_vectors
from geomops.common.sparse import ROTATION_STEPS


def formula(matrices: Tensor) -> Tensor:
    """The rotation nearest to each of (..., 3, 3) matrices of rank 2 or 3.

    Adding its cofactors keeps a matrix's singular vectors, and drives its signed singular values together. An SVD
    would wait for the GPU, and has no derivative where two of them are equal, as at a flat, regular vertex.
    """

    def with_norm_of_a_rotation(x: Tensor) -> Tensor:
        return math.sqrt(3) * unit_vectors(x.flatten(-2)).unflatten(-1, (3, 3))

    x = with_norm_of_a_rotation(matrices)
    for _ in range(ROTATION_STEPS):
        x = with_norm_of_a_rotation(x + torch.linalg.cross(x.roll(-1, -2), x.roll(1, -2)))
    return x
