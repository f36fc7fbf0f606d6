"""What skinning and its reference share."""

from torch import Tensor

from geomops._runtime.checks import check_option
from geomops.prepared.sparse_matrix import entry_rows


def check_method(method: str) -> None:
    check_option("method", method, ("linear", "dual_quaternion"))


def dense_weights(starts: Tensor, columns: Tensor, values: Tensor, joints: int) -> Tensor:
    """The (V, J) matrix of weights that are given as compressed rows."""
    places = entry_rows(starts, columns.shape[0]).long() * joints + columns
    return values.new_zeros((starts.shape[0] - 1) * joints).scatter_add(0, places, values).view(-1, joints)
