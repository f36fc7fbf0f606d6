"""What the heatmap ops share with their references: result types and option checks."""

from typing import NamedTuple

from torch import Tensor


class HeatmapMoments(NamedTuple):
    mean: Tensor  # (..., ndim)
    covariance: Tensor  # (..., ndim, ndim)
    peak: Tensor  # (...), the largest probability
    logsumexp: Tensor  # (...), of beta * logits
