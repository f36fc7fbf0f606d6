"""The constant arrays of a body model."""

from typing import Any

import torch
from torch import Tensor

from geomops._runtime.dtypes import as_dtype

from .base import Prepared, builder
from .skeleton import Skeleton
from .sparse_matrix import SparseMatrix

_OF_POINTS = "template", "basis", "joint_template", "joint_basis"
_DERIVED = "single_basis", "weight_sums", "weight_error"


def stacked_basis(shapes: Tensor, poses: Tensor | None, num_expressions: int) -> Tensor:
    """`BodyArrays.basis`, from (V, 3, K) shape directions that end in the expressions, and the pose directions."""
    identities, expressions = shapes.split([shapes.shape[-1] - num_expressions, num_expressions], -1)
    parts = [expressions.flip(-1), *([] if poses is None else [poses]), identities]
    return torch.cat([part.movedim(-1, 0) for part in parts]).contiguous()


class BodyArrays(Prepared):
    """A model's arrays, laid out so that one product applies all blend shapes.

    The basis holds the expression directions backwards, then the pose directions, then the shape directions. The
    first few betas and the first few expressions therefore use one run of its rows, and the rest is not read.
    """

    template: Tensor  # (V, 3)
    basis: Tensor  # (K + P, V, 3), where P is 9(J - 1) or 0
    joint_template: Tensor  # (J, 3)
    joint_basis: Tensor  # (K, J, 3), in the order of the model's shapedirs
    num_expressions: int  # How many of the K directions, at their end, are expressions
    weights: SparseMatrix
    skeleton: Skeleton
    faces: Tensor | None
    pose_mean: Tensor | None
    hands_components: Tensor | None
    hands_mean: Tensor | None
    single_basis: Tensor | None  # A float64 basis in float32, since converting it costs more than a call
    weight_sums: Tensor  # (V, 1)
    weight_error: float  # The largest distance of one of those sums from 1

    def __init__(self, **fields: Any) -> None:
        self._set(**fields)
        sums = self.weights.to("cpu").to_sparse_coo().to_dense().sum(1, keepdim=True)
        self._set(
            single_basis=self.basis.float() if self.basis.dtype == torch.float64 else None,
            weight_sums=sums.to(self.template),
            weight_error=float((sums - 1).abs().max()) if len(sums) else 0.0,
        )

    def _fields(self) -> dict[str, Any]:
        return {name: x for name, x in self.__dict__.items() if name not in _DERIVED}

    def _sources(self) -> dict[str, Any]:
        """A pickle holds the arrays of points with their last two axes flattened."""
        return {name: x.flatten(-2) if name in _OF_POINTS else x for name, x in self._fields().items()}

    @builder
    def _rebuild(self, identity: Tensor | None = None, num_expressions: int = 0, **sources: Any) -> None:
        """Older pickles have no expressions, and hold an `identity` that nothing reads."""
        for name in _OF_POINTS:
            sources[name] = sources[name].unflatten(-1, (sources[name].shape[-1] // 3, 3))
        BodyArrays.__init__(self, num_expressions=num_expressions, **sources)

    @property
    def num_pose_features(self) -> int:
        return self.basis.shape[0] - self.joint_basis.shape[0]

    @property
    def expression_start(self) -> int:
        return self.joint_basis.shape[0] - self.num_expressions

    def directions(self, num_betas: int, num_expressions: int, dtype: torch.dtype) -> Tensor:
        """The rows of the basis that a pose and so many coefficients drive."""
        basis = self.basis if self.single_basis is None or dtype == torch.float64 else self.single_basis
        first = self.num_expressions - num_expressions
        end = self.num_expressions + self.num_pose_features + num_betas
        return as_dtype(basis if end - first == basis.shape[0] else basis[first:end], dtype)

    def misses_translation(self, dtype: torch.dtype) -> bool:
        """Whether some weights are too far from summing to one for skinning to carry a whole translation."""
        return self.weight_error > 4 * torch.finfo(dtype).eps

    def with_vertices(self, template: Tensor, basis: Tensor, weights: SparseMatrix) -> "BodyArrays":
        """The same skeleton with other vertices, and no faces."""
        return BodyArrays(
            **self._fields() | {"template": template, "basis": basis, "weights": weights, "faces": None}
        )
