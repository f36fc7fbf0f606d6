"""Rotations and the kinematic chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import native
from .._runtime.checks import (
    accumulation_dtype,
    at_least_float32,
    broadcast_batches,
    check_exact,
    check_floating,
    check_shape,
)
from .._runtime.layout import contiguous, packed
from .._runtime.op import Op, Spec, Tensors
from ..prepared.skeleton import Skeleton
from ..reference import kinematics as reference
from .point_queries import same_precision

_CONVERTED_SIZES = {3: 9, 16: 8}


class _Source(NamedTuple):
    source: Tensor


class _ConvertJoints(Op[_Source]):
    """(..., 3) axis-angle vectors to (..., 9) matrices, or (..., 16) rigid matrices to dual quaternions."""

    name = "convert_joints"
    Arguments = _Source
    kernel = native.Kernel(name)
    differentiable = batched = ("source",)

    def describe(self, a: _Source) -> Sequence[Spec]:
        size = 16 if a.source.shape[-1:] == (16,) else 3
        check_exact("source", a.source, accumulation_dtype(a.source.dtype), ..., size)
        return (((*a.source.shape[:-1], _CONVERTED_SIZES[size]), a.source.dtype),)

    def kernel_inputs(self, a: _Source) -> Tensors:
        return packed(a.source), None

    def backward(self, a: _Source, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, needs)
        if needs[0]:
            self.kernel(contiguous(a.source, *gradients), found)
        return found

    def formula(self, a: _Source, notes: Tensors) -> Tensors:
        if a.source.shape[-1] == 16:
            return (reference.dual_quaternions(a.source),)
        return (reference.axis_angle_to_matrix(a.source).flatten(-2),)


class _ChainArguments(NamedTuple):
    rotations: Tensor
    joints: Tensor
    links: Tensor


class _KinematicChain(Op[_ChainArguments]):
    name = "kinematic_chain"
    Arguments = _ChainArguments
    kernel = native.Kernel(name)
    outputs = ("posed", "transforms")
    differentiable = batched = ("rotations", "joints")

    def describe(self, a: _ChainArguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.rotations.dtype)
        check_exact("links", a.links, torch.int32, "J", 2)
        check_exact("rotations", a.rotations, dtype, ..., a.links.shape[0], 3, 3)
        check_exact("joints", a.joints, dtype, *a.rotations.shape[:-1])
        return (a.joints.shape, dtype), ((*a.joints.shape[:-1], 4, 4), dtype)

    def kernel_inputs(self, a: _ChainArguments) -> Tensors:
        return contiguous(*a)

    def backward(
        self, a: _ChainArguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        transforms, by_transforms = a.joints.new_empty((2, *a.joints.shape[:-1], 4, 4))
        by_transforms.zero_() if gradients[1] is None else by_transforms.copy_(gradients[1])
        found = self.new_gradients(a, (True, True))
        native.run_native(
            "kinematic_chain_backward", *contiguous(*a, transforms, gradients[0]), by_transforms, *found
        )
        return found

    def formula(self, a: _ChainArguments, notes: Tensors) -> Tensors:
        return reference.chain_formula(*a)


convert_joints, _kinematic_chain = _ConvertJoints(), _KinematicChain()


def axis_angle_to_matrix(axis_angle: Tensor) -> Tensor:
    """Rodrigues' formula, (..., 3) to (..., 3, 3). The values and all derivatives are exact at zero."""
    check_floating("axis_angle", axis_angle)
    check_shape("axis_angle", axis_angle, ..., 3)
    return convert_joints(at_least_float32(axis_angle))[0].unflatten(-1, (3, 3))


def kinematic_chain(rotations: Tensor, joints: Tensor, skeleton: Skeleton | Any) -> tuple[Tensor, Tensor]:
    """Turn each joint about its rest position, and carry its descendants along.

    Args:
        rotations: (..., J, 3, 3), each relative to the parent.
        joints: (..., J, 3), the rest positions. The two batch shapes broadcast.
        skeleton: a Skeleton, or the parents to build one from.

    Returns:
        The posed joints (..., J, 3), and the rest-to-posed transforms (..., J, 4, 4) that `skin` takes.
    """
    check_floating("joints", joints)
    links = (skeleton if isinstance(skeleton, Skeleton) else Skeleton(skeleton).to(joints.device)).links
    rotations = same_precision("rotations", rotations, "joints", joints)
    check_shape("rotations", rotations, ..., links.shape[0], 3, 3)
    check_shape("joints", joints, ..., links.shape[0], 3)
    if rotations.shape[:-1] != joints.shape:
        batch = broadcast_batches(rotations=rotations.shape[:-3], joints=joints.shape[:-2])
        rotations, joints = rotations.expand(*batch, -1, 3, 3), joints.expand(*batch, -1, 3)
    return _kinematic_chain(rotations, at_least_float32(joints), links)
