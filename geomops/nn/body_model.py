"""SMPL-style models of bodies, hands and heads."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import as_tensor, check_floating, check_option, check_shape
from geomops._runtime.dtypes import accumulation_dtype, as_dtype
from geomops.io.body_files import read_body_file
from geomops.io.writing import PathLike
from geomops.models.devices import check_device
from geomops.ops.skinning.basis_product import combine
from geomops.ops.skinning.body_skeleton import body_skeleton
from geomops.ops.skinning.skin import skin_checked
from geomops.prepared.base import Prepared, builder
from geomops.prepared.skeleton import Skeleton
from geomops.prepared.sparse_matrix import SparseMatrix
from geomops.prepared.topology import as_faces
from geomops.reference.skinning.skin import METHODS

from .base import PreparedModule


class Body(NamedTuple):
    vertices: Tensor  # (..., V, 3)
    joints: Tensor  # (..., J, 3)
    transforms: Tensor  # (..., J, 4, 4), from rest to posed


def _constant(name: str, value: Any, *shape: Any) -> Tensor:
    tensor = as_tensor(value.toarray() if hasattr(value, "toarray") else value).to_dense()
    check_floating(name, tensor)
    check_shape(name, tensor, *shape)
    if tensor.requires_grad:
        raise ValueError(
            f"{name} requires a gradient, but a BodyModel's arrays are constant; detach it, or use skin"
        )
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite")
    return tensor


_OF_VERTICES = "template", "basis", "joint_template", "joint_basis"
_DERIVED = "weight_sums", "weight_error"


class BodyArrays(Prepared):
    """A model's arrays, laid out so that one product applies all blend shapes."""

    template: Tensor  # (V, 3)
    basis: Tensor  # (9(J - 1) + K, V, 3): the pose directions, then the shape directions
    joint_template: Tensor  # (J, 3)
    joint_basis: Tensor  # (K, J, 3)
    weights: SparseMatrix
    skeleton: Skeleton
    weight_sums: Tensor  # (V, 1)
    weight_error: float  # The largest distance of one of those from 1
    faces: Tensor | None
    pose_mean: Tensor | None
    hands_components: Tensor | None
    hands_mean: Tensor | None

    def _sources(self) -> dict[str, Any]:
        """A pickle holds the arrays of vertices with their last two axes flattened."""
        return {
            name: x.flatten(-2) if name in _OF_VERTICES else x
            for name, x in self.__dict__.items()
            if name not in _DERIVED
        }

    def _rebuild(self, identity: Tensor | None = None, **sources: Any) -> None:
        """Older pickles hold an `identity`, which nothing reads."""
        for name in _OF_VERTICES:
            sources[name] = sources[name].unflatten(-1, (sources[name].shape[-1] // 3, 3))
        self._fill(**sources)

    def _fill(self, **fields: Any) -> None:
        self._set(**fields)
        sums = self.weights.to("cpu").to_sparse_coo().to_dense().sum(1, keepdim=True)
        error = float((sums - 1).abs().max()) if len(sums) else 0.0
        self._set(weight_sums=sums.to(self.template), weight_error=error)


class BodyModel(PreparedModule):
    """The model of the SMPL paper: shape blend shapes, regressed joints, pose blend shapes, and skinning.

    The arrays have the shapes of the model files: v_template (V, 3), shapedirs (V, 3, K), posedirs
    (V, 3, 9(J - 1)), J_regressor (J, V), weights (V, J), and parents (J,), whose first joint is the root.
    They are constants, and are kept in the precision of v_template. `pose_mean` (3J,) is added to each pose.
    """

    @builder
    def __init__(
        self,
        v_template: Any,
        shapedirs: Any,
        posedirs: Any,
        J_regressor: Any,
        parents: Any,
        weights: Any,
        *,
        faces: Any = None,
        pose_mean: Any = None,
        hands_components: Any = None,
        hands_mean: Any = None,
        method: str = "linear",
    ) -> None:
        super().__init__()
        check_option("method", method, METHODS)
        template, skeleton = _constant("v_template", v_template, "V", 3), Skeleton(parents)
        count, joints, dtype = len(template), len(skeleton.links), accumulation_dtype(template.dtype)
        if skeleton.parents[0] >= 0:
            raise ValueError("parents must have its root at joint 0, which has no pose blend shapes")
        shapes = _constant("shapedirs", shapedirs, count, 3, "K").to(template.device, dtype)
        poses = _constant("posedirs", posedirs, count, 3, 9 * (joints - 1)).to(shapes)
        regressor = _constant("J_regressor", J_regressor, joints, count).to(template.device, torch.float64)
        optional = {
            "pose_mean": (pose_mean, 3 * joints),
            "hands_components": (hands_components, ...),
            "hands_mean": (hands_mean, ...),
        }
        arrays = BodyArrays()
        arrays._fill(
            template=template.to(dtype, memory_format=torch.contiguous_format, copy=True),
            basis=torch.cat([poses, shapes], dim=-1).movedim(-1, 0).contiguous(),
            joint_template=(regressor @ template.double()).to(dtype),
            joint_basis=torch.einsum("jv,vck->kjc", regressor, shapes.double()).to(dtype).contiguous(),
            weights=SparseMatrix(_constant("weights", weights, count, joints)),
            skeleton=skeleton,
            faces=None if faces is None else as_faces(faces, count)[0].long(),
            **{
                name: None if x is None else _constant(name, x, size).to(dtype)
                for name, (x, size) in optional.items()
            },
        )
        self.arrays, self.method = arrays.to(template.device), method
        self.num_vertices, self.num_joints, self.num_betas = count, joints, shapes.shape[-1]

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        *,
        flat_hand_mean: bool | None = None,
        dtype: torch.dtype = torch.float32,
        method: str = "linear",
    ) -> "BodyModel":
        """From a SMPL, SMPL-H, SMPL-X, MANO or FLAME file, .npz or .pkl. No code in the file is run.

        A file with hand poses needs `flat_hand_mean`: True makes a zero pose the flat hand, and False the
        file's relaxed mean hand.
        """
        file = read_body_file(path)
        parents, hands = file["kintree_table"].reshape(len(file["kintree_table"]), -1)[0], {}
        for name in "hands_components", "hands_mean":
            if f"{name}l" in file and f"{name}r" in file:
                hands[name] = np.stack([file[f"{name}l"], file[f"{name}r"]])
            elif name in file:
                hands[name] = file[name]
        if "hands_mean" in hands and flat_hand_mean is None:
            raise ValueError(
                f"{path} has a mean hand pose: give flat_hand_mean=True to ignore it, or False to add it"
            )
        if "hands_mean" in hands and not flat_hand_mean:
            # The fingers are the last joints, left before right.
            hands["pose_mean"] = np.pad(
                hands["hands_mean"].ravel(), (3 * len(parents) - hands["hands_mean"].size, 0)
            )
        arrays = file["shapedirs"], file["posedirs"], file["J_regressor"], parents, file["weights"]
        return cls(as_tensor(file["v_template"]).to(dtype), *arrays, faces=file["f"], method=method, **hands)

    @property
    def faces(self) -> Tensor | None:
        return self.arrays.faces

    @property
    def parents(self) -> Tensor:
        return self.arrays.skeleton.parents

    @property
    def hands_components(self) -> Tensor | None:
        """The rows of the hand pose basis: (N, 45), or (2, N, 45) for the left and right hands."""
        return self.arrays.hands_components

    @property
    def hands_mean(self) -> Tensor | None:
        return self.arrays.hands_mean

    def forward(self, betas: Tensor, pose: Tensor, translation: Tensor | None = None) -> Body:
        """Betas (..., K or fewer), an axis-angle pose (..., 3J) and a translation (..., 3). Batches broadcast."""
        arrays, skeleton = self.arrays, self.arrays.skeleton
        betas, pose, translation = self._checked(betas, pose, translation)
        dtype = pose.dtype
        features, joints, transforms = body_skeleton(
            pose,
            betas,
            translation,
            None if arrays.pose_mean is None else as_dtype(arrays.pose_mean, dtype),
            as_dtype(arrays.joint_template, dtype),
            as_dtype(arrays.joint_basis, dtype),
            skeleton.links,
            skeleton.levels,
        )
        basis = arrays.basis if betas.shape[-1] == self.num_betas else arrays.basis[: features.shape[-1]]
        shaped = combine(features, as_dtype(basis, dtype), as_dtype(arrays.template, dtype))
        vertices = skin_checked(shaped, transforms, arrays.weights, self.method)
        if translation is not None and arrays.weight_error > 4 * torch.finfo(dtype).eps:
            vertices = torch.addcmul(vertices, self._unweighted_share(dtype), translation.unsqueeze(-2))
        return Body(vertices, joints, transforms)

    def _checked(self, betas: Tensor, pose: Tensor, translation: Tensor | None) -> list[Any]:
        """The arguments with one batch shape and one dtype."""
        given = [("betas", betas, "K"), ("pose", pose, 3 * self.num_joints)]
        if translation is not None:
            given.append(("translation", translation, 3))
        device = self.arrays.template.device
        for name, tensor, size in given:
            check_floating(name, tensor)
            check_shape(name, tensor, ..., size)
            check_device(name, tensor, "the model", device)
        dtype = torch.float64 if torch.float64 in (betas.dtype, pose.dtype) else torch.float32
        tensors: list[Any] = [as_dtype(tensor, dtype) for _, tensor, _ in given]
        if any(tensor.shape[:-1] != pose.shape[:-1] for tensor in tensors):
            batch = broadcast_batches(**{name: tensor.shape[:-1] for name, tensor, _ in given})
            tensors = [tensor.expand(*batch, -1) for tensor in tensors]
        return [*tensors, None][:3]

    def _unweighted_share(self, dtype: torch.dtype) -> Tensor:
        """The share (V, 1) of a translation that each vertex does not get through its joints."""
        if self.method == "linear":
            return 1 - as_dtype(self.arrays.weight_sums, dtype)
        # A blend of dual quaternions is normalised, so any weight at all carries the whole translation.
        return (self.arrays.weights.rows.starts.diff() == 0).unsqueeze(1).to(dtype)

    def extra_repr(self) -> str:
        return f"{self.num_vertices} vertices, {self.num_joints} joints, {self.num_betas} betas"
