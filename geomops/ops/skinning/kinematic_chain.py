"""The kinematic chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import check_exact, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype, at_least_float32
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.common.point_queries import same_precision
from geomops.prepared.skeleton import Skeleton, as_skeleton
from geomops.reference.skinning.kinematic_chain import formula

_MOST_SHARED_JOINTS = 128  # A GPU works on a skeleton of up to so many joints in shared memory.
_SCRATCH_PER_JOINT = 39  # This is the size of a Joint in csrc/skinning/kinematics/chain.h, which checks it.


def check_skeleton(links: Tensor, levels: Tensor) -> None:
    check_exact("links", links, torch.int32, "J", 2)
    check_exact("levels", levels, torch.int32, "depth + 1")


def chain_scratch(like: Tensor, batch: Sequence[int], joints: int) -> Tensor | None:
    """Working memory for skeletons that are too large for a GPU's shared memory."""
    if joints <= _MOST_SHARED_JOINTS or not like.is_cuda:
        return None
    return like.new_empty((*batch, joints, _SCRATCH_PER_JOINT))


class _Arguments(NamedTuple):
    rotations: Tensor
    joints: Tensor
    links: Tensor
    levels: Tensor


class _KinematicChain(Op[_Arguments]):
    name = "kinematic_chain"
    Arguments = _Arguments
    kernel = native.Kernel(name)
    outputs = ("posed", "transforms")
    differentiable = batched = ("rotations", "joints")

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.rotations.dtype)
        check_skeleton(a.links, a.levels)
        check_exact("rotations", a.rotations, dtype, ..., a.links.shape[0], 3, 3)
        check_exact("joints", a.joints, dtype, *a.rotations.shape[:-1])
        return (a.joints.shape, dtype), ((*a.joints.shape[:-1], 4, 4), dtype)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        scratch = chain_scratch(a.joints, a.joints.shape[:-2], a.links.shape[0])
        return *contiguous(a.rotations, a.joints, a.links, a.levels), scratch

    def backward(self, a: _Arguments, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        found = self.new_gradients(a, needs)
        native.run_native("kinematic_chain_backward", *self.kernel_inputs(a), *contiguous(*gradients), *found)
        return found

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return formula(a.rotations, a.joints, a.links)


_kinematic_chain = _KinematicChain()


def kinematic_chain(rotations: Tensor, joints: Tensor, skeleton: Skeleton | Any) -> tuple[Tensor, Tensor]:
    """Turn each joint about its rest position, and carry its descendants along.

    Joint j, at rest at pⱼ, moves a point by Tⱼ(x) = T_parent(pⱼ + Rⱼ (x - pⱼ)), and is posed at Tⱼ(pⱼ).

    Args:
        rotations: (..., J, 3, 3), each relative to the parent. They are used as given.
        joints: (..., J, 3), the rest positions. The two batch shapes broadcast.
        skeleton: a Skeleton, or the parents to build one from.

    Returns:
        The posed joints (..., J, 3), and the rest-to-posed transforms (..., J, 4, 4) that `skin` takes.

    >>> rotations = geomops.axis_angle_to_matrix(torch.tensor([[0, 0, torch.pi / 2], [0, 0, 0]]))
    >>> posed, transforms = geomops.kinematic_chain(rotations, torch.tensor([[0.0, 0, 0], [2, 0, 0]]), [-1, 0])
    >>> posed.round().int().tolist()
    [[0, 0, 0], [0, 2, 0]]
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
