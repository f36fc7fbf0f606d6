"""Rotations and the kinematic chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import check_exact, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import as_contiguous, contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.point_queries import same_precision
from geomops.prepared.skeleton import Skeleton, as_skeleton
from geomops.reference.skinning import kinematics as reference

_MOST_SHARED_JOINTS = 128  # A GPU works on a skeleton of up to so many joints in shared memory.
_SCRATCH_PER_JOINT = 39  # The numbers in a Joint of csrc/skinning/kinematics/chain.h.


class _Source(NamedTuple):
    source: Tensor


class _ConvertJoints(Op[_Source]):
    """(..., 3) axis-angle vectors to (..., 3, 3) matrices, or rigid (..., 4, 4) to (..., 2, 4) dual quaternions."""

    name = "convert_joints"
    Arguments = _Source
    kernel = native.Kernel(name)
    differentiable = batched = ("source",)

    def describe(self, a: _Source) -> Sequence[Spec]:
        given, found = ((4, 4), (2, 4)) if a.source.shape[-1:] == (4,) else ((3,), (3, 3))
        check_exact("source", a.source, accumulation_dtype(a.source.dtype), ..., *given)
        return (((*a.source.shape[: -len(given)], *found), a.source.dtype),)

    def kernel_inputs(self, a: _Source) -> Tensors:
        return as_contiguous(a.source), None

    def backward(self, a: _Source, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, needs)
        if needs[0]:
            self.kernel(contiguous(a.source, *gradients), found)
        return found

    def formula(self, a: _Source, intermediates: Tensors) -> Tensors:
        if a.source.shape[-1] == 4:
            return (reference.dual_quaternions(a.source.flatten(-2)).unflatten(-1, (2, 4)),)
        return (reference.axis_angle_to_matrix(a.source),)


def check_skeleton(links: Tensor, levels: Tensor) -> None:
    check_exact("links", links, torch.int32, "J", 2)
    check_exact("levels", levels, torch.int32, "depth + 1")


def chain_scratch(like: Tensor, batch: Sequence[int], joints: int) -> Tensor | None:
    """Working memory for skeletons that are too large for a GPU's shared memory."""
    if joints <= _MOST_SHARED_JOINTS or not like.is_cuda:
        return None
    return like.new_empty((*batch, joints, _SCRATCH_PER_JOINT))


class _ChainArguments(NamedTuple):
    rotations: Tensor
    joints: Tensor
    links: Tensor
    levels: Tensor


class _KinematicChain(Op[_ChainArguments]):
    name = "kinematic_chain"
    Arguments = _ChainArguments
    kernel = native.Kernel(name)
    outputs = ("posed", "transforms")
    differentiable = batched = ("rotations", "joints")

    def describe(self, a: _ChainArguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.rotations.dtype)
        check_skeleton(a.links, a.levels)
        check_exact("rotations", a.rotations, dtype, ..., a.links.shape[0], 3, 3)
        check_exact("joints", a.joints, dtype, *a.rotations.shape[:-1])
        return (a.joints.shape, dtype), ((*a.joints.shape[:-1], 4, 4), dtype)

    def kernel_inputs(self, a: _ChainArguments) -> Tensors:
        return *contiguous(*a), chain_scratch(a.joints, a.joints.shape[:-2], a.links.shape[0])

    def backward(
        self, a: _ChainArguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        found = self.new_gradients(a, needs)
        native.run_native("kinematic_chain_backward", *self.kernel_inputs(a), *contiguous(*gradients), *found)
        return found

    def formula(self, a: _ChainArguments, intermediates: Tensors) -> Tensors:
        return reference.chain_formula(a.rotations, a.joints, a.links)


convert_joints, _kinematic_chain = _ConvertJoints(), _KinematicChain()


def axis_angle_to_matrix(axis_angle: Tensor) -> Tensor:
    """Rodrigues' formula, (..., 3) to (..., 3, 3). The values and all derivatives are exact at zero."""
    check_floating("axis_angle", axis_angle)
    check_shape("axis_angle", axis_angle, ..., 3)
    return convert_joints(at_least_float32(axis_angle))[0]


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
    skeleton = as_skeleton(skeleton, joints.device)
    links = skeleton.links
    rotations = same_precision("rotations", rotations, "joints", joints)
    check_shape("rotations", rotations, ..., links.shape[0], 3, 3)
    check_shape("joints", joints, ..., links.shape[0], 3)
    if rotations.shape[:-1] != joints.shape:
        batch = broadcast_batches(rotations=rotations.shape[:-3], joints=joints.shape[:-2])
        rotations, joints = rotations.expand(*batch, -1, 3, 3), joints.expand(*batch, -1, 3)
    return _kinematic_chain(rotations, at_least_float32(joints), links, skeleton.levels)
