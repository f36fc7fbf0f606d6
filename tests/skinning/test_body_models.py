"""BodyModel and its keypoints, against the formula of the SMPL paper."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import geomops
from geomops.nn import BodyModel
from tests.support import Calls, assert_close, assert_matches_reference, with_gradients

from .bodies import by_the_paper, from_arrays, model_arrays


@pytest.mark.parametrize("size", [0, -1e-8, 0.49 / 3**0.5, 0.51 / 3**0.5, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_model_follows_the_paper_even_at_the_zero_pose(backend, size, dtype):
    arrays = model_arrays()
    model = from_arrays(arrays).to(backend.device)
    inputs = [backend.tensor(x, dtype) for x in (torch.randn(3), torch.full((18,), size), torch.randn(3))]
    assert_matches_reference(lambda *x: model(*x)[:2], lambda *x: by_the_paper(arrays, *x), inputs)


def test_batches_broadcast_and_the_transforms_give_the_joints():
    arrays = model_arrays()
    model, pose, translation = from_arrays(arrays).half(), torch.randn(2, 3, 18), torch.randn(3, 3)
    with torch.autocast("cpu"):
        body = model(torch.zeros(0), pose, translation)
    assert_close(
        body.vertices[1, 2],
        by_the_paper(arrays, torch.zeros(0).double(), pose[1, 2].double(), translation[2].double())[0],
    )
    rest = torch.tensor(arrays["J_regressor"] @ arrays["v_template"]).float()
    assert_close(
        (body.transforms[..., :3, :3] @ rest.unsqueeze(-1))[..., 0] + body.transforms[..., :3, 3], body.joints
    )


@pytest.mark.parametrize("joints", [1, 33, 129])
def test_models_of_few_and_many_joints(device_backend, joints):
    arrays = model_arrays(joints, betas=37)
    model = from_arrays(arrays).to(device_backend.device)
    inputs = [device_backend.tensor(torch.randn(size)) for size in (37, 3 * joints, 3)]
    assert_matches_reference(lambda *x: model(*x)[:2], lambda *x: by_the_paper(arrays, *x), inputs)


@pytest.mark.parametrize("method", ["linear", "dual_quaternion"])
@pytest.mark.parametrize("weight_scale", [1, 0.7])
def test_a_translation_moves_every_vertex_whatever_its_weights_sum_to(device_backend, method, weight_scale):
    arrays = model_arrays()
    arrays["weights"][:5] *= weight_scale
    arrays["weights"][5] *= weight_scale == 1
    model = from_arrays(arrays).to(device_backend.device)
    model.method = method
    inputs = [device_backend.tensor(torch.randn(2, size), torch.float64) for size in (4, 18, 3)]
    assert_close(
        with_gradients(lambda *x: model(*x).vertices, inputs),
        with_gradients(lambda *x: model(*x[:2]).vertices + x[2].unsqueeze(1), inputs),
        1e-12,
    )


def inputs_of_every_kind(*batch, betas=2, expressions=3):
    """For a model of `model_arrays`. The matrices are no rotations, since they must be used as given."""
    shapes = {
        "betas": (betas,),
        "rotations": (6, 3, 3),
        "translation": (3,),
        "expression": (expressions,),
        "offsets": (40, 3),
    }
    return {name: torch.randn(*batch, *shape, dtype=torch.float64) for name, shape in shapes.items()}


def by_name(call, names):
    return lambda *values: call(**dict(zip(names, values, strict=True)))


def expressive_paper(arrays, start):
    def call(betas, expression, **others):
        padded = torch.cat([betas, betas.new_zeros(start - len(betas)), expression])
        return by_the_paper(arrays, padded, **others)

    return call


@pytest.mark.parametrize(("betas", "expressions"), [(2, 3), (4, 5), (0, 1), (1, 0)])
def test_matrices_expressions_and_offsets_follow_the_paper(backend, betas, expressions):
    arrays, inputs = model_arrays(betas=9), inputs_of_every_kind(betas=betas, expressions=expressions)
    # A mean pose is for axis-angle vectors only.
    model = from_arrays(arrays, expression_start=4, pose_mean=torch.ones(18)).to(backend.device)
    ours, paper = by_name(lambda **x: model(**x)[:2], inputs), by_name(expressive_paper(arrays, 4), inputs)
    assert_matches_reference(ours, paper, [backend.tensor(x) for x in inputs.values()])


@pytest.mark.parametrize("count", [3, 4, 5, 9])
def test_betas_alone_drive_all_directions_in_order(count):
    arrays, inputs = model_arrays(betas=9), [torch.randn(count), torch.randn(18)]
    model = from_arrays(arrays, expression_start=4)
    assert (model.num_betas, model.num_expressions) == (9, 5)
    assert_matches_reference(lambda *x: model(*x)[:2], lambda *x: by_the_paper(arrays, *x), inputs)


@pytest.mark.parametrize("name", ["betas", "pose", "rotations"])
def test_one_float64_argument_makes_the_call_float64(name):
    turns = {"rotations": torch.ones(6, 3, 3)} if name == "rotations" else {"pose": torch.ones(18)}
    inputs = {"betas": torch.ones(4, dtype=torch.float16), **turns}
    assert small()(**inputs).vertices.dtype == torch.float32
    assert small()(**inputs | {name: inputs[name].double()}).vertices.dtype == torch.float64


def test_a_model_keeps_its_own_copy_of_the_arrays():
    arrays = {name: torch.tensor(x) for name, x in model_arrays().items() if x.dtype == np.float64}
    arrays |= {"J_regressor": None, "joint_template": torch.randn(6, 3).double()}
    model, inputs = small(**arrays), (torch.randn(4), torch.randn(18))
    before = model(*inputs)
    for name in arrays.keys() - {"J_regressor"}:
        arrays[name].zero_()
    assert_close(model(*inputs), before, 0)


def test_a_pose_may_be_flat_by_joint_or_absent():
    arrays, betas, pose, mean = model_arrays(), *(torch.randn(n).double() for n in (4, (6, 6, 3), 18))
    model = from_arrays(arrays, pose_mean=mean)
    assert_close(
        model(betas, pose).vertices[4], by_the_paper(arrays, betas, pose[4].flatten() + mean)[0], 1e-12
    )
    assert_close(model(betas)[:2], by_the_paper(arrays, betas, mean), 1e-12)


@pytest.mark.parametrize(
    ("joints", "betas", "pose", "batch"),
    [
        (1, (), (3,), ()),
        (1, (), (5, 3), (5,)),
        (1, (1,), (1, 3), (1,)),
        (1, (), (1, 3), None),
        (1, (5,), (5, 1, 3), None),
        (3, (), (3, 3), ()),
        (3, (), (3, 9), (3,)),
        (3, (), (2, 3, 3), (2,)),
        (3, (), (3, 3, 3), None),
        (3, (), (2, 3, 3, 3), None),
    ],
)
def test_a_pose_that_could_mean_two_things_is_refused(joints, betas, pose, batch):
    model, inputs = from_arrays(model_arrays(joints)), (torch.ones(*betas, 4), torch.ones(pose))
    if batch is None:
        with pytest.raises(ValueError, match="could be"):
            model(*inputs)
    else:
        assert model(*inputs).vertices.shape == (*batch, 40, 3)


@pytest.mark.parametrize("name", inputs_of_every_kind())
def test_any_one_argument_may_carry_the_batch(name):
    model, inputs = from_arrays(model_arrays(betas=9), expression_start=4), inputs_of_every_kind()
    values = inputs_of_every_kind(3)[name]
    for call in model, model.joints, model.keypoints([3, 1]):
        each = [call(**inputs | {name: value}) for value in values]
        expected = map(torch.stack, zip(*each, strict=True)) if call is model else torch.stack(each)
        assert_close(call(**inputs | {name: values}), list(expected) if call is model else expected, 1e-12)


def test_joints_alone_pose_no_vertex(device_backend):
    arrays, inputs = model_arrays(betas=9), inputs_of_every_kind()
    model, paper = (
        from_arrays(arrays, expression_start=4).to(device_backend.device),
        expressive_paper(arrays, 4),
    )
    values = [device_backend.tensor(x) for x in inputs.values()]
    device_backend.ran.clear()
    assert_matches_reference(
        by_name(model.joints, inputs), by_name(lambda **x: paper(**x)[1], inputs), values
    )
    assert device_backend.ran - {"signature"} == {"body_skeleton", "body_skeleton_backward"}


def regressor():
    """Its rows have negative entries and do not sum to one, and the last is empty."""
    matrix = torch.zeros(4, 40, dtype=torch.float64)
    matrix[[0, 0, 1, 1, 1, 2], [31, 2, 2, 17, 39, 8]] = torch.randn(6).double()
    return matrix


SELECTIONS = {
    "list": lambda matrix: [39, 0, 7, 7],
    "array": lambda matrix: np.array([39, 0, 7, 7], np.int32),
    "dense": lambda matrix: matrix,
    "numpy": lambda matrix: matrix.numpy(),
    "sparse": lambda matrix: matrix.to_sparse(),
    "scipy": lambda matrix: scipy.sparse.csc_matrix(matrix.numpy()),
    "prepared": geomops.SparseMatrix,
}


@pytest.mark.parametrize("form", SELECTIONS)
def test_keypoints_follow_the_paper(device_backend, form):
    arrays, inputs, matrix = model_arrays(betas=9), inputs_of_every_kind(), regressor()
    model, paper = (
        from_arrays(arrays, expression_start=4).to(device_backend.device),
        expressive_paper(arrays, 4),
    )
    keypoints = model.keypoints(SELECTIONS[form](matrix))
    rows = torch.eye(40).double()[[39, 0, 7, 7]] if form in ("list", "array") else matrix
    values = [device_backend.tensor(x, torch.float64) for x in inputs.values()]
    assert_matches_reference(
        by_name(keypoints, inputs), by_name(lambda **x: rows @ paper(**x)[0], inputs), values
    )


@pytest.mark.parametrize("weight_scale", [1, -0.7])
@pytest.mark.parametrize("method", ["linear", "dual_quaternion"])
def test_a_dense_regressor_poses_a_point_per_joint_and_sign(device_backend, method, weight_scale):
    arrays, matrix = model_arrays(count=200), torch.randn(3, 200).double()
    arrays["weights"][:9] *= weight_scale
    arrays["weights"][100] = arrays["weights"][101]
    matrix[0], matrix[0, 100], matrix[0, 101] = 0, 1, -1  # These masses cancel exactly.
    matrix[1] = matrix[1].abs()
    model = from_arrays(arrays, method=method).to(device_backend.device)
    shapes = {"betas": (4,), "pose": (2, 18), "translation": (3,), "offsets": (200, 3)}
    inputs = [device_backend.tensor(torch.randn(shape), torch.float64) for shape in shapes.values()]
    keypoints, rows = by_name(model.keypoints(matrix), shapes), matrix.to(device_backend.device)
    expected = with_gradients(by_name(lambda **x: rows @ model(**x).vertices, shapes), inputs)
    with Calls() as calls:
        assert_close(with_gradients(keypoints, inputs), expected, 1e-12)
    posed = calls.seen[torch.ops.geomops.skin.default][0].shape[1]
    assert posed == 200 if method == "dual_quaternion" else posed <= 3 * 2 * 7


def test_keypoints_pose_only_their_vertices_by_the_models_method():
    arrays, inputs, matrix = model_arrays(), (torch.randn(4), torch.randn(2, 18), torch.randn(3)), regressor()
    arrays["weights"][2] = 0
    model = from_arrays(arrays, method="dual_quaternion")
    keypoints = model.keypoints(matrix)
    with Calls() as calls:
        found = keypoints(*inputs)
    assert calls.seen[torch.ops.geomops.skin.default][0].shape == (2, 5, 3)
    assert_close(found, matrix @ model(*inputs).vertices.double())
    assert model.keypoints(torch.zeros(0, dtype=torch.long))(*inputs).shape == (2, 0, 3)
    assert small().keypoints(0 * matrix)(*inputs).equal(torch.zeros(2, 4, 3))


def test_keypoints_stand_alone_in_a_parent_module(device_backend):
    model, inputs = from_arrays(model_arrays(betas=9), expression_start=4), inputs_of_every_kind(2)
    parent = torch.nn.ModuleDict({"body": model, "keypoints": model.keypoints(regressor())})
    expected = parent["body"](**inputs), parent["keypoints"](**inputs)
    assert not parent.state_dict()
    assert len(pickle.dumps(parent["keypoints"])) < len(pickle.dumps(model)) / 2
    inputs = {name: x.to(device_backend.device) for name, x in inputs.items()}
    for copied in copy.deepcopy(parent), pickle.loads(pickle.dumps(parent)):
        copied.half().to(device_backend.device)
        assert_close([module(**inputs) for module in copied.values()], expected, 1e-12)


@pytest.mark.parametrize("has_joint_dirs", [True, False])
@pytest.mark.parametrize("betas_batch", [(), (2,)], ids=["shared", "batched"])
def test_a_rig_without_a_regressor_or_pose_blend_shapes(device_backend, has_joint_dirs, betas_batch):
    arrays = model_arrays()
    arrays["posedirs"] *= 0
    joint_dirs = np.einsum("jv,vck->jck", arrays["J_regressor"], arrays["shapedirs"])
    model = from_arrays(
        arrays,
        posedirs=None,
        J_regressor=None,
        joint_template=arrays["J_regressor"] @ arrays["v_template"],
        joint_dirs=joint_dirs if has_joint_dirs else None,
    ).to(device_backend.device)

    def paper(betas, poses):
        bodies = []
        for own, pose in zip(betas.expand(2, 4), poses, strict=True):
            fixed_joints = by_the_paper(
                arrays, 0 * own, pose, offsets=torch.tensor(arrays["shapedirs"]) @ own
            )
            bodies.append(by_the_paper(arrays, own, pose) if has_joint_dirs else fixed_joints)
        return [torch.stack(parts) for parts in zip(*bodies, strict=True)]

    inputs = [device_backend.tensor(x) for x in (torch.randn(*betas_batch, 4), torch.randn(2, 18))]
    assert_matches_reference(lambda *x: model(*x)[:2], paper, inputs)


def test_expressions_of_a_rig_without_pose_blend_shapes():
    arrays, inputs = model_arrays(betas=9), inputs_of_every_kind()
    model = from_arrays(arrays, posedirs=None, expression_start=4)
    arrays["posedirs"] *= 0
    assert_close(model(**inputs)[:2], expressive_paper(arrays, 4)(**inputs), 1e-12)


def test_without_pose_blend_shapes_any_joint_may_be_the_root():
    joints = torch.tensor([[1.0, 0, 0], [0, 0, 0]])
    rig = BodyModel(
        2 * joints, torch.zeros(2, 3, 0), parents=[1, -1], weights=torch.eye(2), joint_template=joints
    )
    posed = rig(torch.zeros(0), torch.tensor([[0, 0, 0], [0, 0, torch.pi / 2]]))
    assert_close(posed.vertices, [[0, 2, 0], [0, 0, 0]])


class EveryCall(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = from_arrays(model_arrays(betas=9), expression_start=4)
        self.chosen, self.regressed = self.body.keypoints([5, 1]), self.body.keypoints(regressor())

    def forward(self, betas, rotations, translation, expression, offsets):
        given = {"translation": translation, "expression": expression, "offsets": offsets}
        return (
            self.body(betas, rotations=rotations, **given).vertices,
            self.body.joints(betas[0], rotations[..., 0], **given),
            self.chosen(torch.cat([betas, expression], -1), rotations=rotations),
            self.regressed(betas, **given),
        )


@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_every_call_traces_with_a_dynamic_batch(tracer):
    module, example = EveryCall(), tuple(inputs_of_every_kind(7).values())
    if tracer == "export":
        batch = torch.export.Dim("batch")
        traced = torch.export.export(module, example, dynamic_shapes=[{0: batch}] * len(example)).module()
    else:
        torch.compiler.reset()
        traced = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
        with_gradients(traced, example)
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in 3, 6:
            inputs = inputs_of_every_kind(size).values()
            assert_close(with_gradients(traced, inputs), with_gradients(module, inputs), 1e-12)


@pytest.mark.parametrize("name", inputs_of_every_kind())
def test_a_wrong_argument_is_named(name):
    model, inputs = from_arrays(model_arrays(betas=9), expression_start=4), inputs_of_every_kind(2)
    wrong = {
        f"{name} is on meta, but the model is on cpu": inputs[name].to("meta"),
        f"{name} must be float32": inputs[name].long(),
        f"{name} must have shape": inputs[name].sum(),
        rf"{name} \(5,\).* do not broadcast": inputs_of_every_kind(5)[name],
    }
    for message, value in wrong.items():
        for call in model, model.joints, model.keypoints([1]):
            with pytest.raises((TypeError, ValueError), match=message):
                call(**inputs | {name: value})


def small(**options):
    return from_arrays(model_arrays(), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: small(posedirs=np.zeros((45, 120))), r"posedirs must have shape \(40, 3, 45\)"),
        (lambda: small(parents=[1, -1, 0, 0, 0, 0]), "root at joint 0"),
        (lambda: small(weights=None), "needs parents and weights"),
        (lambda: small(method="lienar"), "method must be one of"),
        (lambda: small(J_regressor=None), "either J_regressor, or joint_template"),
        (lambda: small(joint_template=np.zeros((6, 3))), "either J_regressor, or joint_template"),
        (lambda: small(joint_dirs=np.zeros((6, 3, 4))), "either J_regressor, or joint_template"),
        (lambda: small(expression_start=5), "expression_start is 5, but shapedirs has 4"),
        (lambda: small(v_template=torch.ones(40, 3, requires_grad=True)), "v_template requires a gradient"),
        (lambda: small()(torch.ones(5)), "betas has 5 coefficients, but the model has 4"),
        (lambda: small(expression_start=2)(torch.ones(5)), "betas has 5 coefficients, but the model has 4"),
        (lambda: small()(torch.ones(4), torch.ones(15)), r"pose must have shape \(\.\.\., 18\) or"),
        (lambda: small()(torch.ones(4), torch.ones(6, 3, 3)), "give matrices as rotations="),
        (lambda: small()(torch.ones(4), torch.ones(18), rotations=torch.ones(6, 3, 3)), "not both"),
        (lambda: small()(torch.ones(2), expression=torch.ones(1)), "build it with expression_start"),
        (lambda: small(expression_start=2)(torch.ones(3), expression=torch.ones(1)), "start at 2"),
        (lambda: small(expression_start=2)(torch.ones(2), expression=torch.ones(3)), "expression has 3"),
        (lambda: small().keypoints([40]), "index 40, but there are 40"),
        (lambda: small().keypoints([-1]), "negative index"),
        (lambda: small().keypoints(torch.ones(40)), "indices must hold integers"),
        (lambda: small().keypoints(torch.ones(2, 40, dtype=torch.long)), "regressor must be float32"),
        (lambda: small().keypoints(torch.ones(40, 2)), r"regressor must have shape \(K, 40\)"),
        (lambda: small().keypoints(torch.ones(2, 40, requires_grad=True)), "regressor requires a gradient"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
