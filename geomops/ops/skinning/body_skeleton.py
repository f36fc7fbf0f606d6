"""Everything that a body model does per joint, as one op."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.reference.skinning import kinematics as reference

from .kinematics import chain_scratch, check_skeleton


class _Arguments(NamedTuple):
    pose: Tensor  # (..., 3J)
    betas: Tensor  # (..., K or fewer)
    translation: Tensor | None  # (..., 3)
    pose_mean: Tensor | None  # (3J,)
    joint_template: Tensor  # (J, 3)
    joint_basis: Tensor  # (K, J, 3)
    links: Tensor
    levels: Tensor


class _BodySkeleton(Op[_Arguments]):
    """The features are the coefficients of the blend shapes: R - I of each joint but the first, then the betas."""

    name = "body_skeleton"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    outputs = ("features", "posed", "transforms")
    differentiable = batched = ("pose", "betas", "translation")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_skeleton(a.links, a.levels)
        dtype, batch, joints = accumulation_dtype(a.pose.dtype), a.pose.shape[:-1], a.links.shape[0]
        if joints == 0:
            raise ValueError("links must hold at least one joint")
        check_exact("pose", a.pose, dtype, ..., 3 * joints)
        check_exact("betas", a.betas, dtype, *batch, "K")
        check_exact("translation", a.translation, dtype, *batch, 3)
        check_exact("pose_mean", a.pose_mean, dtype, 3 * joints)
        check_exact("joint_template", a.joint_template, dtype, joints, 3)
        check_exact("joint_basis", a.joint_basis, dtype, "K", joints, 3)
        used = a.betas.shape[-1]
        if used > a.joint_basis.shape[0]:
            raise ValueError(f"betas has {used} coefficients, but the model has {a.joint_basis.shape[0]}")
        shapes = (*batch, 9 * (joints - 1) + used), (*batch, joints, 3), (*batch, joints, 4, 4)
        return [(shape, dtype) for shape in shapes]

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(*a), chain_scratch(a.pose, a.pose.shape[:-1], a.links.shape[0])

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, needs)
        native.run_native("body_skeleton_backward", *self.kernel_inputs(a), *contiguous(*gradients), *found)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return reference.body_skeleton(
            pose=a.pose if a.pose_mean is None else a.pose + a.pose_mean,
            betas=a.betas,
            translation=a.translation,
            joint_template=a.joint_template,
            joint_basis=a.joint_basis,
            links=a.links,
        )


body_skeleton = _BodySkeleton()
