"""Checks the arguments of a body model, and poses its skeleton and its vertices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import check_floating, check_shape
from geomops._runtime.dtypes import as_dtype
from geomops.ops.skinning.basis_product import combine
from geomops.ops.skinning.body_skeleton import body_skeleton
from geomops.ops.skinning.skin import skin_checked
from geomops.prepared.body_arrays import BodyArrays

from .devices import check_device


class BodyInputs(NamedTuple):
    """Checked arguments of one dtype, whose batch shapes broadcast to `batch`. One of pose and rotations is None."""

    batch: tuple[int, ...]
    betas: Tensor
    expression: Tensor | None = None
    pose: Tensor | None = None  # (..., 3J)
    rotations: Tensor | None = None
    translation: Tensor | None = None
    offsets: Tensor | None = None


def _flat_pose(pose: Tensor, joints: int, is_batched: bool) -> Tensor:
    """A pose of shape (..., 3J) or (..., J, 3) as the first. `is_batched` says that the betas have a batch."""
    check_floating("pose", pose)
    shape = pose.shape
    by_joint = len(shape) >= 2 and shape[-1] == 3 and shape[-2] == joints
    if len(shape) >= 1 and shape[-1] == 3 * joints:
        # With one joint, the two forms overlap. A lone (1, 3) broadcasts alike in both, if the betas have a batch.
        if by_joint and not (len(shape) == 2 and is_batched):
            raise ValueError(
                f"pose of shape {tuple(shape)} could be (..., 3J) or (..., J, 3), since the model has one joint; "
                "drop the axis of size 1, or give rotations=axis_angle_to_matrix(...) of shape (..., 1, 3, 3)"
            )
        return pose
    if not by_joint:
        hint = "; give matrices as rotations=" if shape[-3:] == (joints, 3, 3) else ""
        raise ValueError(
            f"pose must have shape (..., {3 * joints}) or (..., {joints}, 3), got {tuple(shape)}{hint}"
        )
    # A traced batch may have any size, and this comparison would bar it from being 3.
    if joints == 3 and len(shape) >= 3 and not torch.compiler.is_compiling() and shape[-3] == 3:
        raise ValueError(
            f"pose of shape {tuple(shape)} could be three poses or one of matrices, since the model has three "
            "joints; give pose.flatten(-2), or the matrices as rotations="
        )
    return pose.flatten(-2)


def _split_coefficients(arrays: BodyArrays, betas: Tensor, expression: Tensor | None) -> tuple[Tensor, Any]:
    """Betas drive all directions in order, so any that reach past the shape directions are the expression."""
    count, start = betas.shape[-1], arrays.expression_start
    if expression is None:
        if not start < count <= start + arrays.num_expressions:
            return betas, None
        return betas[..., :start], betas[..., start:]
    if arrays.num_expressions == 0:
        raise ValueError(
            "expression was given, but the model has no such directions; build it with expression_start="
        )
    if count > start:
        raise ValueError(f"betas has {count} coefficients, but the model's expressions start at {start}")
    return betas, expression


def checked_inputs(
    arrays: BodyArrays,
    num_vertices: int,
    betas: Tensor,
    pose: Tensor | None,
    translation: Tensor | None,
    rotations: Tensor | None,
    expression: Tensor | None,
    offsets: Tensor | None,
) -> BodyInputs:
    """The arguments of `BodyModel.forward`, where `offsets` has a row for each of `num_vertices`."""
    joints, device = arrays.joint_template.shape[0], arrays.template.device
    check_floating("betas", betas)
    if pose is not None and rotations is not None:
        raise TypeError("give either pose or rotations, not both")
    if pose is not None:
        pose = _flat_pose(pose, joints, betas.dim() > 1)
    elif rotations is None:
        pose = betas.new_zeros(3 * joints)
    given: dict[str, Any] = {}
    batches = {}
    for name, tensor, shape in (
        ("betas", betas, ("K",)),
        ("pose", pose, (3 * joints,)),
        ("rotations", rotations, (joints, 3, 3)),
        ("translation", translation, (3,)),
        ("expression", expression, ("E",)),
        ("offsets", offsets, (num_vertices, 3)),
    ):
        if tensor is not None:
            check_floating(name, tensor)
            check_shape(name, tensor, ..., *shape)
            check_device(name, tensor, "the model", device)
            given[name], batches[name] = tensor, tensor.shape[: -len(shape)]
    is_double = torch.float64 in (betas.dtype, given["rotations" if pose is None else "pose"].dtype)
    given = {name: as_dtype(x, torch.float64 if is_double else torch.float32) for name, x in given.items()}
    given["betas"], given["expression"] = _split_coefficients(arrays, given["betas"], given.get("expression"))
    return BodyInputs(broadcast_batches(**batches), **given)


def _expanded(tensor: Tensor | None, batch: tuple[int, ...], trailing: int) -> Tensor | None:
    if tensor is None or (tensor.dim() == len(batch) + trailing and tensor.shape[:-trailing] == batch):
        return tensor
    return tensor.expand(*batch, *[-1] * trailing)


def pose_skeleton(
    arrays: BodyArrays, inputs: BodyInputs, pose_features: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of the blend shapes, the posed joints and their transforms."""
    batch, dtype = inputs.batch, inputs.betas.dtype
    return body_skeleton(
        _expanded(inputs.betas, batch, 1),
        _expanded(inputs.expression, batch, 1),
        _expanded(inputs.pose, batch, 1),
        _expanded(inputs.rotations, batch, 3),
        _expanded(inputs.translation, batch, 1),
        None if arrays.pose_mean is None else as_dtype(arrays.pose_mean, dtype),
        as_dtype(arrays.joint_template, dtype),
        as_dtype(arrays.joint_basis, dtype),
        arrays.skeleton.links,
        arrays.skeleton.levels,
        arrays.expression_start,
        pose_features,
    )


def _missed_translation(arrays: BodyArrays, method: str, dtype: torch.dtype) -> Tensor:
    """The fraction (V, 1) of a translation that does not reach each vertex through its joints."""
    if method == "linear":
        return 1 - as_dtype(arrays.weight_sums, dtype)
    # A blend of dual quaternions is normalised, so any weight at all carries the whole translation.
    return (arrays.weights.rows.starts.diff() == 0).unsqueeze(1).to(dtype)


def pose_body(arrays: BodyArrays, inputs: BodyInputs, method: str) -> tuple[Tensor, Tensor, Tensor]:
    """The posed vertices, joints and transforms."""
    betas, expression, dtype = inputs.betas, inputs.expression, inputs.betas.dtype
    has_pose_shapes = arrays.num_pose_features > 0
    features, joints, transforms = pose_skeleton(arrays, inputs, has_pose_shapes)
    directions = arrays.directions(betas.shape[-1], 0 if expression is None else expression.shape[-1], dtype)
    # Where only the betas shape the body, one that is shared by a batch of poses is shaped only once.
    coefficients = features if has_pose_shapes or expression is not None else betas
    rest = combine(coefficients, directions, as_dtype(arrays.template, dtype))
    if inputs.offsets is not None:
        rest = rest + inputs.offsets
    vertices = skin_checked(rest, transforms, arrays.weights, method)
    if inputs.translation is not None and arrays.misses_translation(dtype):
        missed = _missed_translation(arrays, method, dtype)
        vertices = torch.addcmul(vertices, missed, inputs.translation.unsqueeze(-2))
    return vertices, joints, transforms
