"""SMPL-style models of bodies, hands and heads."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._runtime.checks import (
    accumulation_dtype,
    as_dtype,
    as_tensor,
    broadcast_batches,
    check_floating,
    check_option,
    check_shape,
    expand_to,
)
from ..files import PathLike
from ..models.body_files import read_body_file
from ..ops.basis_product import combine
from ..ops.kinematics import axis_angle_to_matrix, kinematic_chain
from ..ops.skin import skin
from ..prepared.base import Prepared, builder
from ..prepared.skeleton import Skeleton
from ..prepared.sparse_matrix import SparseMatrix
from ..prepared.topology import as_faces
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


class BodyArrays(Prepared):
    """A model's arrays, laid out so that one product applies all blend shapes."""

    template: Tensor  # (V, 3)
    basis: Tensor  # (9(J - 1) + K, V, 3): the pose directions, then the shape directions
    joint_template: Tensor  # (J, 3)
    joint_basis: Tensor  # (K, J, 3)
    weights: SparseMatrix
    skeleton: Skeleton
    identity: Tensor
    faces: Tensor | None
    pose_mean: Tensor | None
    hands_components: Tensor | None
    hands_mean: Tensor | None

    def _sources(self) -> dict[str, Any]:
        """A pickle holds the arrays of vertices with their last two axes flattened."""
        return {name: x.flatten(-2) if name in _OF_VERTICES else x for name, x in self.__dict__.items()}

    def _rebuild(self, **sources: Any) -> None:
        self._set(
            **{
                name: x.unflatten(-1, (x.shape[-1] // 3, 3)) if name in _OF_VERTICES else x
                for name, x in sources.items()
            }
        )


class BodyModel(PreparedModule):
    """The model of the SMPL paper: shape blend shapes, regressed joints, pose blend shapes, and skinning.

    The arrays have the shapes of the model files: v_template (V, 3), shapedirs (V, 3, K), posedirs
    (V, 3, 9(J - 1)), J_regressor (J, V), weights (V, J), and parents (J,), whose first entry is not read.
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
        check_option("method", method, ("linear", "dual_quaternion"))
        template, skeleton = _constant("v_template", v_template, "V", 3), Skeleton(parents)
        count, joints, dtype = len(template), len(skeleton.links), accumulation_dtype(template.dtype)
        shapes = _constant("shapedirs", shapedirs, count, 3, "K").to(template.device, dtype)
        poses = _constant("posedirs", posedirs, count, 3, 9 * (joints - 1)).to(shapes)
        regressor = _constant("J_regressor", J_regressor, joints, count).to(template.device, torch.float64)
        optional = {
            "pose_mean": (pose_mean, 3 * joints),
            "hands_components": (hands_components, ...),
            "hands_mean": (hands_mean, ...),
        }
        arrays = BodyArrays()
        arrays._set(
            template=template.to(dtype, memory_format=torch.contiguous_format, copy=True),
            basis=torch.cat([poses, shapes], dim=-1).movedim(-1, 0).contiguous(),
            joint_template=(regressor @ template.double()).to(dtype),
            joint_basis=torch.einsum("jv,vck->kjc", regressor, shapes.double()).to(dtype).contiguous(),
            weights=SparseMatrix(_constant("weights", weights, count, joints)),
            skeleton=skeleton,
            identity=torch.eye(3, dtype=dtype).flatten().repeat(joints - 1),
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
        arrays, shapes = self.arrays, {}
        for name, tensor, size in (
            ("betas", betas, "K"),
            ("pose", pose, 3 * self.num_joints),
            ("translation", translation, 3),
        ):
            if tensor is not None or name != "translation":
                check_floating(name, tensor)  # type: ignore[arg-type]
                check_shape(name, tensor, ..., size)  # type: ignore[arg-type]
                shapes[name] = tensor.shape[:-1]  # type: ignore[union-attr]
        used, batch = betas.shape[-1], broadcast_batches(**shapes)
        if used > self.num_betas:
            raise ValueError(f"betas has {used} coefficients, but the model has {self.num_betas}")
        dtype = accumulation_dtype(torch.promote_types(betas.dtype, pose.dtype))
        betas, pose = (
            expand_to(name, as_dtype(x, dtype), (*batch, x.shape[-1]))
            for name, x in (("betas", betas), ("pose", pose))
        )
        if arrays.pose_mean is not None:
            pose = pose + arrays.pose_mean.to(dtype)
        rotations = axis_angle_to_matrix(pose.unflatten(-1, (self.num_joints, 3)))
        features = torch.cat(
            [rotations.flatten(-3)[..., 9:] - as_dtype(arrays.identity, dtype), betas], dim=-1
        )
        shaped = _blend(features, arrays.basis, arrays.template)
        rest_joints = _blend(betas, arrays.joint_basis, arrays.joint_template)
        joints, transforms = kinematic_chain(rotations, rest_joints, arrays.skeleton)
        vertices = skin(shaped, transforms, arrays.weights, method=self.method)
        if translation is None:
            return Body(vertices, joints, transforms)
        shift = translation.to(dtype).unsqueeze(-2)
        return Body(
            vertices + shift,
            joints + shift,
            transforms + torch.nn.functional.pad(shift.unsqueeze(-1), (3, 0, 0, 1)),
        )

    def extra_repr(self) -> str:
        return f"{self.num_vertices} vertices, {self.num_joints} joints, {self.num_betas} betas"


def _blend(coefficients: Tensor, basis: Tensor, template: Tensor) -> Tensor:
    used, dtype = coefficients.shape[-1], coefficients.dtype
    return combine(
        coefficients,
        as_dtype(basis if used == basis.shape[0] else basis[:used], dtype),
        as_dtype(template, dtype),
    )
