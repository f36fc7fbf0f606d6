"""Keypoints on the surface of a body model."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from geomops.models.body import checked_inputs, pose_body
from geomops.models.body_points import arrays_of_points, points_for
from geomops.ops.sparse.sparse_product import sparse_product
from geomops.prepared.base import builder
from geomops.prepared.sparse_matrix import SparseMatrix

from .base import PreparedModule

if TYPE_CHECKING:
    from .body_model import BodyModel


class BodyKeypoints(PreparedModule):
    """Keypoints of a body, found by posing only the vertices they need. `BodyModel.keypoints` makes one.

    Under linear skinning, a regressor that reads many vertices is reduced to one point per keypoint and joint,
    with the same result. The module copies what it needs of the model, so it moves between devices and pickles
    on its own. Like the model, it has an empty state dict.

    Args:
        model: a BodyModel of V vertices.
        indices_or_regressor: (K,) vertex indices, for `vertices[..., indices, :]`. Or a constant (K, V) matrix,
            dense, sparse, from SciPy or a SparseMatrix, for `regressor @ vertices`.

    >>> rig = {"parents": [-1], "weights": torch.ones(3, 1), "joint_template": torch.zeros(1, 3)}
    >>> model = geomops.nn.BodyModel(torch.eye(3), torch.zeros(3, 3, 0), **rig)
    >>> middle = geomops.nn.BodyKeypoints(model, torch.tensor([[0.5, 0.5, 0]]))
    >>> middle(torch.zeros(0), translation=torch.ones(3))
    tensor([[1.5000, 1.5000, 1.0000]])
    """

    @builder
    def __init__(self, model: "BodyModel", indices_or_regressor: Any) -> None:
        super().__init__()
        points, device = points_for(model.arrays, indices_or_regressor, model.method), model.arrays.device
        self.arrays = arrays_of_points(model.arrays, points)
        self.of_vertices = SparseMatrix(points.of_vertices).to(device)
        self.regressor = None if points.regressor is None else SparseMatrix(points.regressor).to(device)
        self._num_vertices, self._method = model.num_vertices, model.method

    def forward(
        self,
        betas: Tensor,
        pose: Tensor | None = None,
        translation: Tensor | None = None,
        *,
        rotations: Tensor | None = None,
        expression: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """The keypoints (..., K, 3), from the arguments of `BodyModel.forward`. `offsets` is for all V vertices."""
        inputs = checked_inputs(
            self.arrays, self._num_vertices, betas, pose, translation, rotations, expression, offsets
        )
        if inputs.offsets is not None:
            inputs = inputs._replace(offsets=sparse_product(inputs.offsets, self.of_vertices))
        points, _, _ = pose_body(self.arrays, inputs, self._method)
        return points if self.regressor is None else sparse_product(points, self.regressor)

    def extra_repr(self) -> str:
        count = self.of_vertices.shape[0]
        return f"{count if self.regressor is None else self.regressor.shape[0]} keypoints from {count} points"
