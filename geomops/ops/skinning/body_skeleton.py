"""Everything that a body model does per joint, as one op."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.reference.skinning import body_skeleton as reference

from .kinematic_chain import chain_scratch, check_skeleton


class _Arguments(NamedTuple):
    betas: Tensor  # (..., B), which drive the first rows of joint_basis
    expression: Tensor | None  # (..., E), which drives its rows from expression_start on
    pose: Tensor | None  # (..., 3J) axis-angle vectors, or None where rotations are given
    rotations: Tensor | None  # (..., J, 3, 3)
    translation: Tensor | None  # (..., 3)
    pose_mean: Tensor | None  # (3J,), which is added to a pose, and never to rotations
    joint_template: Tensor  # (J, 3)
    joint_basis: Tensor  # (K, J, 3)
    links: Tensor
    levels: Tensor
    expression_start: int
    pose_features: bool


def _feature_count(a: _Arguments) -> int:
    count, directions = a.betas.shape[-1], a.joint_basis.shape[0]
    if count > directions:
        raise ValueError(f"betas has {count} coefficients, but the model has {directions}")
    if a.expression is not None:
        if not 0 <= a.expression_start <= directions:
            raise ValueError(f"expression_start must be from 0 to {directions}, got {a.expression_start}")
        given, available = a.expression.shape[-1], directions - a.expression_start
        if given > available:
            raise ValueError(f"expression has {given} coefficients, but the model has {available}")
        count += given
    return count + (9 * (a.links.shape[0] - 1) if a.pose_features else 0)


class _BodySkeleton(Op[_Arguments]):
    """Poses a skeleton whose rest joints are linear in the betas and the expression.

    The features are the coefficients of the blend shapes, in the order of `BodyArrays.basis`: the expression
    backwards, then with `pose_features` the row-major R - I of each joint but the first, then the betas.
    """

    name = "body_skeleton"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    outputs = ("features", "posed", "transforms")
    differentiable = batched = ("betas", "expression", "pose", "rotations", "translation")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        check_skeleton(a.links, a.levels)
        dtype, batch, joints = accumulation_dtype(a.betas.dtype), a.betas.shape[:-1], a.links.shape[0]
        if joints == 0:
            raise ValueError("links must hold at least one joint")
        if (a.pose is None) == (a.rotations is None):
            raise TypeError("body_skeleton takes either pose or rotations")
        check_exact("betas", a.betas, dtype, ..., "B")
        check_exact("expression", a.expression, dtype, *batch, "E")
        check_exact("pose", a.pose, dtype, *batch, 3 * joints)
        check_exact("rotations", a.rotations, dtype, *batch, joints, 3, 3)
        check_exact("translation", a.translation, dtype, *batch, 3)
        check_exact("pose_mean", a.pose_mean, dtype, 3 * joints)
        check_exact("joint_template", a.joint_template, dtype, joints, 3)
        check_exact("joint_basis", a.joint_basis, dtype, "K", joints, 3)
        shapes = (*batch, _feature_count(a)), (*batch, joints, 3), (*batch, joints, 4, 4)
        return [(shape, dtype) for shape in shapes]

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return (
            *contiguous(a.betas, a.expression, a.pose, a.rotations, a.translation),
            *contiguous(a.pose_mean, a.joint_template, a.joint_basis, a.links, a.levels),
            a.expression_start,
            a.pose_features,
            chain_scratch(a.betas, a.betas.shape[:-1], a.links.shape[0]),
        )

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, needs)
        native.run_native("body_skeleton_backward", *self.kernel_inputs(a), *contiguous(*gradients), *found)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return reference.body_skeleton(
            betas=a.betas,
            expression=a.expression,
            pose=a.pose,
            rotations=a.rotations,
            translation=a.translation,
            pose_mean=a.pose_mean,
            joint_template=a.joint_template,
            joint_basis=a.joint_basis,
            links=a.links,
            expression_start=a.expression_start,
            pose_features=a.pose_features,
        )


body_skeleton = _BodySkeleton()
