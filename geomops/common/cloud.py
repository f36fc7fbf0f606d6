"""What the cloud ops share with their references: result types and option checks."""

from typing import NamedTuple

from torch import Tensor


class Neighbors(NamedTuple):
    """The k nearest points of a cloud to each query, nearest first.

    Attributes:
        distance: (..., P, k), not squared. NaN where a query has no answer.
        index: (..., P, k) int64 rows of the cloud. -1 where a query has no answer.
    """

    distance: Tensor
    index: Tensor  # type: ignore[assignment]
