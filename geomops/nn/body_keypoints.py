"""Keypoints on the surface of a body model."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_floating
from geomops._runtime.indices import as_indices
from geomops.models.body import checked_inputs, pose_body
from geomops.ops.sparse.sparse_product import sparse_product
from geomops.prepared.base import Prepared, builder
from geomops.prepared.sparse_matrix import SparseMatrix

from .base import PreparedModule

if TYPE_CHECKING:
    from .body_model import BodyModel


def _regressor_entries(regressor: Any, num_vertices: int) -> Tensor:
    """The regressor as a sparse tensor on the CPU."""
    if isinstance(regressor, Tensor):
        if regressor.requires_grad:
            raise ValueError(
                "regressor requires a gradient, but a keypoint module's is constant; "
                "detach it, or learn it as regressor @ model(...).vertices"
            )
        regressor = regressor.to_dense()
        check_floating("regressor", regressor)
    if len(regressor.shape) != 2 or regressor.shape[1] != num_vertices:
        raise ValueError(f"regressor must have shape (K, {num_vertices}), got {tuple(regressor.shape)}")
    matrix = regressor if isinstance(regressor, SparseMatrix) else SparseMatrix(regressor)
    return matrix.to("cpu").to_sparse_coo()


class KeypointSources(Prepared):
    """The vertices that keypoints are made of, and how."""

    indices: Tensor  # (N,) int64
    regressor: SparseMatrix | None  # (K, N), or None where the keypoints are those vertices

    def __init__(self, indices_or_regressor: Any, num_vertices: int) -> None:
        given = indices_or_regressor
        if not isinstance(given, SparseMatrix) and not hasattr(given, "tocoo"):
            given = as_tensor(given)
        if isinstance(given, Tensor) and given.dim() < 2:
            self._set(indices=as_indices("indices", given, num_vertices, "K")[0].long(), regressor=None)
            return
        entries = _regressor_entries(given, num_vertices)
        is_used = entries.values() != 0
        rows, columns = entries.indices()[:, is_used]
        indices, columns = columns.unique(return_inverse=True)
        shape = entries.shape[0], len(indices)
        compact = torch.sparse_coo_tensor(
            torch.stack([rows, columns]), entries.values()[is_used], shape, check_invariants=True
        )
        self._set(indices=indices, regressor=SparseMatrix(compact))


class BodyKeypoints(PreparedModule):
    """Keypoints of a body, found by posing only the vertices they need. `BodyModel.keypoints` makes one.

    It copies what it needs of the model, so it moves between devices and pickles on its own. Like the model, it
    has an empty state dict.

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
        self.sources = KeypointSources(indices_or_regressor, model.num_vertices).to(model.arrays.device)
        self.arrays = model.arrays.of_vertices(self.sources.indices)
        self.num_vertices, self.method = model.num_vertices, model.method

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
        arrays, sources = self.arrays, self.sources
        inputs = checked_inputs(
            arrays, self.num_vertices, betas, pose, translation, rotations, expression, offsets
        )
        if inputs.offsets is not None:
            inputs = inputs._replace(offsets=inputs.offsets.index_select(-2, sources.indices))
        vertices, _, _ = pose_body(arrays, inputs, self.method)
        return vertices if sources.regressor is None else sparse_product(vertices, sources.regressor)

    def extra_repr(self) -> str:
        indices, regressor = self.sources.indices, self.sources.regressor
        return f"{len(indices) if regressor is None else regressor.shape[0]} keypoints from {len(indices)} vertices"
