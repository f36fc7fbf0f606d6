"""SMPL-style models of bodies, hands and heads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_floating, check_shape
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.indices import as_count
from geomops.common.skinning import check_method
from geomops.io.body_files import body_arguments
from geomops.io.writing import PathLike
from geomops.models.body import checked_inputs, pose_body, pose_skeleton
from geomops.prepared.base import builder
from geomops.prepared.body_arrays import BodyArrays, stacked_basis  # Released pickles name BodyArrays here.
from geomops.prepared.skeleton import Skeleton
from geomops.prepared.sparse_matrix import SparseMatrix
from geomops.prepared.topology import as_faces

from .base import PreparedModule
from .body_keypoints import BodyKeypoints


class Body(NamedTuple):
    """A posed body. The translation is in all three fields.

    Attributes:
        vertices: (..., V, 3).
        joints: (..., J, 3).
        transforms: (..., J, 4, 4), each of which takes a point at rest along with its joint, as `skin` expects.
    """

    vertices: Tensor
    joints: Tensor
    transforms: Tensor


def _constant(name: str, value: Any, *shape: Any) -> Tensor:
    tensor = as_tensor(value.toarray() if hasattr(value, "toarray") else value).to_dense()
    check_floating(name, tensor)
    check_shape(name, tensor, *shape)
    if tensor.requires_grad:
        raise ValueError(
            f"{name} requires a gradient, but a BodyModel's arrays are constant; detach it, learn a change of "
            "the template as offsets=, or use skin"
        )
    if not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite")
    return tensor


def _rest_joints(
    template: Tensor, shapes: Tensor, joints: int, regressor: Any, joint_template: Any, joint_dirs: Any
) -> tuple[Tensor, Tensor]:
    """The joints' template (J, 3) and their directions (K, J, 3)."""
    if (regressor is None) == (joint_template is None) or (regressor is not None and joint_dirs is not None):
        raise TypeError("give either J_regressor, or joint_template with any joint_dirs")
    if regressor is not None:
        matrix = _constant("J_regressor", regressor, joints, len(template)).to(template.device, torch.float64)
        return matrix @ template.double(), torch.einsum("jv,vck->kjc", matrix, shapes.double())
    joint_template = _constant("joint_template", joint_template, joints, 3)
    if joint_dirs is None:
        return joint_template, shapes.new_zeros((shapes.shape[-1], joints, 3))
    return joint_template, _constant("joint_dirs", joint_dirs, joints, 3, shapes.shape[-1]).movedim(-1, 0)


class BodyModel(PreparedModule):
    """The model of the SMPL paper, for bodies, hands, heads and any other rig with blend shapes.

    With β the betas and the expression, and R the rotations of the joints:

        rest joints = joint_template + joint_dirs β
        rest vertices = v_template + shapedirs β + posedirs (R - I) + offsets
        vertices = skin(rest vertices, the transforms of kinematic_chain(R, rest joints), weights) + translation

    The arrays are tensors, or NumPy or SciPy arrays. They are constants outside the state dict, and are kept in
    the precision of `v_template`.

    Args:
        v_template: (V, 3), the mean shape at rest.
        shapedirs: (V, 3, K), the shape directions, and after them any expression directions.
        posedirs: (V, 3, 9(J - 1)), the directions of the row-major R - I of each joint but the root, or None.
        J_regressor: (J, V), whose products with v_template and shapedirs are joint_template and joint_dirs.
        parents: (J,), as for a Skeleton. With posedirs, joint 0 must be the root.
        weights: (V, J) skinning weights.
        joint_template: (J, 3), in place of J_regressor.
        joint_dirs: (J, 3, K), beside joint_template. Without them, the shape does not move the joints.
        expression_start: the column of shapedirs at which `expression` starts, if the model has expressions.
        faces: (F, 3), kept for the caller.
        pose_mean: (3J,), added to each axis-angle pose.
        hands_components: the basis of hand poses, kept for the caller.
        hands_mean: the relaxed hand pose, kept for the caller.
        method: "linear" or "dual_quaternion", as for `skin`.

    >>> vertices, joints = torch.tensor([[1.0, 0, 0], [3, 0, 0]]), torch.tensor([[0.0, 0, 0], [2, 0, 0]])
    >>> arm = geomops.nn.BodyModel(
    ...     vertices, torch.zeros(2, 3, 0), parents=[-1, 0], weights=torch.eye(2), joint_template=joints
    ... )
    >>> bent = arm(torch.zeros(0), torch.tensor([[0, 0, 0], [0, 0, torch.pi / 2]]))
    >>> bent.vertices.round().int().tolist()
    [[1, 0, 0], [2, 1, 0]]
    """

    @builder
    def __init__(
        self,
        v_template: Any,
        shapedirs: Any,
        posedirs: Any = None,
        J_regressor: Any = None,
        parents: Any = None,
        weights: Any = None,
        *,
        joint_template: Any = None,
        joint_dirs: Any = None,
        expression_start: int | None = None,
        faces: Any = None,
        pose_mean: Any = None,
        hands_components: Any = None,
        hands_mean: Any = None,
        method: str = "linear",
    ) -> None:
        super().__init__()
        check_method(method)
        if parents is None or weights is None:
            raise TypeError("a BodyModel needs parents and weights")
        template, skeleton = _constant("v_template", v_template, "V", 3), Skeleton(parents)
        count, joints = len(template), len(skeleton.links)
        device, dtype = template.device, accumulation_dtype(template.dtype)
        shapes = _constant("shapedirs", shapedirs, count, 3, "K").to(device, dtype)
        if posedirs is not None:
            if skeleton.parents[0] >= 0:
                raise ValueError("parents must have its root at joint 0, which has no pose blend shapes")
            posedirs = _constant("posedirs", posedirs, count, 3, 9 * (joints - 1)).to(shapes)
        directions = shapes.shape[-1]
        start = directions if expression_start is None else as_count("expression_start", expression_start)
        if start > directions:
            raise ValueError(f"expression_start is {start}, but shapedirs has {directions} directions")
        joint_template, joint_basis = _rest_joints(
            template, shapes, joints, J_regressor, joint_template, joint_dirs
        )

        def own_copy(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype, memory_format=torch.contiguous_format, copy=True)

        def optional(name: str, value: Any, size: Any) -> Tensor | None:
            return None if value is None else own_copy(_constant(name, value, size))

        self.arrays = BodyArrays(
            template=own_copy(template),
            basis=stacked_basis(shapes, posedirs, directions - start),
            joint_template=own_copy(joint_template),
            joint_basis=own_copy(joint_basis),
            num_expressions=directions - start,
            weights=SparseMatrix(_constant("weights", weights, count, joints)),
            skeleton=skeleton,
            faces=None if faces is None else as_faces(faces, count)[0].long(),
            pose_mean=optional("pose_mean", pose_mean, 3 * joints),
            hands_components=optional("hands_components", hands_components, ...),
            hands_mean=optional("hands_mean", hands_mean, ...),
        ).to(device)
        self.num_vertices, self.num_joints, self.num_betas = count, joints, directions
        self.method = method

    @classmethod
    def from_file(
        cls,
        path: PathLike,
        *,
        flat_hand_mean: bool | None = None,
        expression_start: int | None = None,
        dtype: torch.dtype = torch.float32,
        method: str = "linear",
    ) -> "BodyModel":
        """The model in a SMPL, SMPL-H, SMPL-X, MANO or FLAME file. No code in the file is run.

        Args:
            path: an .npz or .pkl file.
            flat_hand_mean: needed for a file with hand poses. True makes a zero pose the flat hand, and False the
                file's relaxed mean hand.
            expression_start: the column at which expressions start. By default it is 300 in a SMPL-X or FLAME file
                of 400 directions, and 10 in one of 20. Other files then have no expressions.
            dtype: the precision that the arrays are kept in.
            method: "linear" or "dual_quaternion", as for `skin`.
        """
        arguments = body_arguments(path, flat_hand_mean)
        arguments["v_template"] = as_tensor(arguments["v_template"]).to(dtype)
        if expression_start is not None:
            arguments["expression_start"] = expression_start
        return cls(**arguments, method=method)

    @property
    def faces(self) -> Tensor | None:
        """(F, 3) int64, if the model was given them."""
        return self.arrays.faces

    @property
    def parents(self) -> Tensor:
        """(J,) int64, with -1 at the root."""
        return self.arrays.skeleton.parents

    @property
    def num_expressions(self) -> int:
        """How many of the `num_betas` directions, at their end, `expression` drives."""
        return self.arrays.num_expressions

    @property
    def hands_components(self) -> Tensor | None:
        """The rows of the hand pose basis: (N, 45), or (2, N, 45) for the left and right hands."""
        return self.arrays.hands_components

    @property
    def hands_mean(self) -> Tensor | None:
        """The relaxed hand pose: (45,), or (2, 45) for the left and right hands."""
        return self.arrays.hands_mean

    def forward(
        self,
        betas: Tensor,
        pose: Tensor | None = None,
        translation: Tensor | None = None,
        *,
        rotations: Tensor | None = None,
        expression: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Body:
        """The posed body. The batch shapes of all arguments broadcast.

        The result is float64 if the betas, the pose or the rotations are, and else float32.

        Args:
            betas: (..., K or fewer), which drive the first directions of shapedirs.
            pose: (..., 3J) or (..., J, 3) axis-angle vectors, each relative to the parent. `pose_mean` is added.
                It is zero where neither it nor rotations are given.
            translation: (..., 3).
            rotations: (..., J, 3, 3), in place of a pose. They are used as given, without `pose_mean`.
            expression: (..., `num_expressions` or fewer), which drives the directions from `expression_start` on.
            offsets: (..., V, 3), added to the rest shape before skinning. They do not move the joints.
        """
        arrays = self.arrays
        inputs = checked_inputs(
            arrays, self.num_vertices, betas, pose, translation, rotations, expression, offsets
        )
        return Body(*pose_body(arrays, inputs, self.method))

    def joints(
        self,
        betas: Tensor,
        pose: Tensor | None = None,
        translation: Tensor | None = None,
        *,
        rotations: Tensor | None = None,
        expression: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor:
        """The posed joints (..., J, 3), from the arguments of `forward`. No vertex is posed."""
        arrays = self.arrays
        inputs = checked_inputs(
            arrays, self.num_vertices, betas, pose, translation, rotations, expression, offsets
        )
        _, joints, _ = pose_skeleton(arrays, inputs, pose_features=False)
        return joints

    def keypoints(self, indices_or_regressor: Any) -> BodyKeypoints:
        """A module that gives (..., K, 3) from the arguments of `forward`, posing only the vertices it needs.

        Args:
            indices_or_regressor: (K,) vertex indices, or a constant (K, V) matrix whose rows combine vertices.
        """
        return BodyKeypoints(self, indices_or_regressor)

    def extra_repr(self) -> str:
        expressions = f" ({self.num_expressions} are expressions)" if self.num_expressions else ""
        return f"{self.num_vertices} vertices, {self.num_joints} joints, {self.num_betas} betas{expressions}"
