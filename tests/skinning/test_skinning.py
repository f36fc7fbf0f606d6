"""Rotations, the kinematic chain and skinning."""

import json
import struct

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import geomops
from geomops import SparseMatrix, axis_angle_to_matrix, reference, skin
from geomops.prepared.skeleton import as_skeleton
from tests.support import assert_close, assert_matches_reference

from .bodies import skew
from .cases import rigid


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-7), (torch.float64, 1e-13)], ids=str)
@pytest.mark.parametrize("angle", [1e-3, 1, 3.14159, 3.99, 4.01, 20])
def test_a_rotation_is_the_matrix_exponential_on_both_sides_of_the_series(backend, angle, dtype, tolerance):
    vectors = backend.tensor(angle * torch.nn.functional.normalize(torch.randn(9, 3)), dtype)
    assert_matches_reference(
        axis_angle_to_matrix, lambda r: torch.linalg.matrix_exp(skew(r)), [vectors], tolerance
    )


@pytest.mark.parametrize("angle", [300, 1e5])
def test_a_float32_rotation_keeps_its_digits_after_many_turns(backend, angle):
    def by_sines(vectors):
        size = vectors.norm(dim=-1)[:, None, None]
        axis = skew(vectors) / size
        return torch.eye(3) + size.sin() * axis + (1 - size.cos()) * axis @ axis

    vectors = backend.tensor(angle * torch.randn(50, 3))
    assert_matches_reference(axis_angle_to_matrix, by_sines, [vectors], 1e-7)


def test_second_derivatives_of_a_rotation_at_zero():
    zero = torch.zeros(3, dtype=torch.float64)
    hessians = [
        torch.func.hessian(f)(zero)
        for f in (axis_angle_to_matrix, lambda r: torch.eye(3) + skew(r) + skew(r) @ skew(r) / 2)
    ]
    assert_close(*hessians, 1e-14)


@pytest.mark.parametrize("method", ["linear", "dual_quaternion"])
def test_a_rigid_motion_of_every_joint_moves_the_result_rigidly(backend, method):
    vertices, weights, transforms, motion = (
        torch.randn(50, 3),
        torch.rand(50, 4).softmax(1),
        rigid(20, 4),
        rigid(20, 1),
    )
    before, after = (
        skin(*(backend.tensor(x) for x in (vertices, t, weights)), method=method).cpu()
        for t in (transforms, motion @ transforms)
    )
    assert_close(after, before.double() @ motion[:, 0, :3, :3].mT + motion[:, :, :3, 3])


def test_dual_quaternions_keep_the_radius_of_a_twisted_limb(backend):
    transforms = torch.eye(4).repeat(2, 1, 1)
    transforms[:, :3, :3] = axis_angle_to_matrix(torch.tensor([[0, 0, 2.8], [0, 0, -2.8]]))
    inputs = [backend.tensor(x) for x in ([[1, 0, 0]], transforms, [[0.5, 0.5]])]
    assert_close(skin(*inputs, method="dual_quaternion"), [[-1, 0, 0]])


@pytest.mark.parametrize("method", ["linear", "dual_quaternion"])
def test_many_vertices_with_any_number_of_joints_each(backend, method, threads):
    weights = (torch.randn(4500, 30) - torch.rand(4500, 1) * 3).relu().double()
    weights[:, 7] += 0.1
    inputs = [backend.tensor(x, torch.float64) for x in (torch.randn(4500, 3), rigid(3, 30), weights)]
    assert_matches_reference(
        *(lambda *x, api=api: api.skin(*x, method=method) for api in (geomops, reference)), inputs
    )
    rows = SparseMatrix(weights).to(backend.device)
    assert_matches_reference(
        lambda *x: skin(*x, rows, method=method),
        lambda *x: reference.skin(*x, weights, method=method),
        inputs[:2],
    )


@pytest.mark.parametrize("method", ["linear", "dual_quaternion"])
@pytest.mark.parametrize(("dtype", "joints"), [(torch.float32, 63), (torch.float64, 31)], ids=str)
@pytest.mark.parametrize(("more_joints", "blocks"), [(0, 7), (1, 1024), (70, 1)])
def test_every_way_that_a_gpu_splits_the_sums(
    device_backend, monkeypatch, method, dtype, joints, more_joints, blocks
):
    monkeypatch.setattr("geomops.ops.skinning.skin._BLOCKS", blocks)
    joints += more_joints
    weights = (torch.randn(400, joints) - 1.5).relu() + 3 * torch.eye(joints)[torch.arange(400) // 9 % joints]
    inputs = [device_backend.tensor(x, dtype) for x in (torch.randn(11, 400, 3), rigid(11, joints), weights)]
    assert_matches_reference(
        *(lambda *x, api=api: api.skin(*x, method=method) for api in (geomops, reference)), inputs
    )
    rows = SparseMatrix(weights).to(device_backend.device)
    assert_matches_reference(
        lambda *x: skin(*x, rows, method=method),
        lambda *x: reference.skin(*x, weights, method=method),
        inputs[:2],
    )


def test_transforms_at_an_odd_address(device_backend):
    inputs = [device_backend.tensor(x) for x in (torch.randn(5, 9, 3), rigid(5, 4), torch.rand(9, 4))]
    inputs[1] = torch.nn.functional.pad(inputs[1].flatten(), (1, 0))[1:].view(5, 4, 4, 4)
    assert_matches_reference(skin, reference.skin, inputs)


@pytest.mark.parametrize("joints", [1, 128, 129, 300])
@pytest.mark.parametrize("shape", ["rope", "star", "random"])
def test_skeletons_of_every_shape_and_size(device_backend, joints, shape):
    parents = [
        {"rope": joint - 1, "star": 0, "random": int(torch.randint(-1, joint, ()))}[shape]
        for joint in range(joints)
    ]

    def one_joint_at_a_time(rotations, rest):
        turns, places = [rotations[:, 0]], [rest[:, 0, :, None]]
        for joint, parent in list(enumerate(parents))[1:]:
            bone = (rest[:, joint] - (rest[:, parent] if parent >= 0 else 0)).unsqueeze(-1)
            turns.append(turns[parent] @ rotations[:, joint] if parent >= 0 else rotations[:, joint])
            places.append(places[parent] + turns[parent] @ bone if parent >= 0 else bone)
        return torch.stack(places, 1)[..., 0], torch.stack(turns, 1)

    def ours(rotations, rest):
        posed, transforms = geomops.kinematic_chain(rotations, rest, parents)
        return posed, transforms[..., :3, :3]

    inputs = rigid(3, joints)[..., :3, :3], torch.randn(3, joints, 3)
    assert_matches_reference(
        ours, one_joint_at_a_time, [device_backend.tensor(x, torch.float64) for x in inputs]
    )


@pytest.mark.parametrize(
    ("given", "parents"),
    [
        ([1, -1], [1, -1]),
        ([2, -1, 1, 0], [2, -1, 1, 0]),
        ([0, 0], [-1, 0]),
        ([1, 0], [-1, 0]),
        ([2**32 - 1, 0], [-1, 0]),
    ],
)
def test_joint_0_has_a_parent_if_its_entry_can_be_one(given, parents):
    assert geomops.Skeleton(given).parents.tolist() == parents


def test_a_root_that_is_not_the_first_joint_carries_that_one(backend):
    rotations = axis_angle_to_matrix(backend.tensor([[0, 0, 0], [0, 0, torch.pi / 2]]))
    posed, _ = geomops.kinematic_chain(rotations, backend.tensor([[1, 0, 0], [0, 0, 0]]), [1, -1])
    assert_close(posed, [[0, 1, 0], [0, 0, 0]])


def test_parents_are_prepared_once_for_each_device():
    first, again = (
        as_skeleton(parents, torch.device("cpu")) for parents in ([-1, 0, 1], np.array([-1, 0, 1]))
    )
    assert first is again
    assert as_skeleton([-1, 0, 0], torch.device("cpu")).parents.tolist() == [-1, 0, 0]
    assert as_skeleton([-1, 0, 1], torch.device("meta")).links.is_meta


def test_a_nan_joint_spoils_only_its_vertices(backend):
    transforms = torch.eye(4).repeat(2, 1, 1)
    transforms[1] = torch.nan
    assert skin(*map(backend.tensor, (torch.ones(2, 3), transforms, torch.eye(2)))).isnan().any(
        1
    ).tolist() == [False, True]


def test_a_real_rig_moves_as_gltf_says(data_file):
    content = data_file("CesiumMan.glb").read_bytes()
    (size,) = struct.unpack_from("<I", content, 12)
    scene, binary = json.loads(content[20 : 20 + size]), content[28 + size :]

    def read(index):
        accessor = scene["accessors"][index]
        view, dtype = (
            scene["bufferViews"][accessor["bufferView"]],
            np.dtype({5123: "<u2", 5126: "<f4"}[accessor["componentType"]]),
        )
        width, offset = (
            {"VEC3": 3, "VEC4": 4, "MAT4": 16}[accessor["type"]],
            view.get("byteOffset", 0) + accessor.get("byteOffset", 0),
        )
        strides = view.get("byteStride", width * dtype.itemsize), dtype.itemsize
        return torch.tensor(
            np.ndarray((accessor["count"], width), dtype, binary, offset, strides).astype(np.float64)
        )

    attributes, rig, animation = (
        scene["meshes"][0]["primitives"][0]["attributes"],
        scene["skins"][0],
        scene["animations"][0],
    )
    vertices, joints, shares = (read(attributes[name]) for name in ("POSITION", "JOINTS_0", "WEIGHTS_0"))
    keys = {
        (c["target"]["node"], c["target"]["path"]): read(animation["samplers"][c["sampler"]]["output"])
        for c in animation["channels"]
    }
    parents = {child: node for node in rig["joints"] for child in scene["nodes"][node].get("children", ())}

    def world(node):
        local, xyzw = torch.eye(4).double().repeat(48, 1, 1), keys[node, "rotation"]
        half_angle = torch.atan2(xyzw[:, :3].norm(dim=1, keepdim=True), xyzw[:, 3:])
        local[:, :3, :3] = axis_angle_to_matrix(2 * half_angle * torch.nn.functional.normalize(xyzw[:, :3]))
        local[:, :3, 3] = keys[node, "translation"]
        return world(parents[node]) @ local if node in parents else local

    transforms = (
        torch.stack([world(node) for node in rig["joints"]], dim=1)
        @ read(rig["inverseBindMatrices"]).view(-1, 4, 4).mT
    )
    weights = SparseMatrix(torch.zeros(len(vertices), 19).double().scatter_add(1, joints.long(), shares))
    blended = (shares[..., None, None] * transforms[:, joints.long(), :3]).sum(2)
    expected = (blended[..., :3] @ vertices.unsqueeze(-1))[..., 0] + blended[..., 3]
    assert_close(skin(vertices.float(), transforms.float(), weights), expected)
    assert_close(
        skin(vertices.float(), transforms.float(), weights, method="dual_quaternion"), expected, 0.01
    )
    assert (expected[10] - expected[30]).norm(dim=1).max() > 0.1


@pytest.mark.parametrize("api", [geomops, reference], ids=["op", "reference"])
def test_dual_quaternion_skinning_is_kavans(api):
    """Large rotations reach every branch of the conversion, and both signs beside the heaviest joint."""
    turns, shifts = Rotation.random(12, random_state=1), np.random.default_rng(0).normal(size=(12, 3))
    vertices, weights = torch.randn(30, 3).double(), torch.randn(30, 12).double().mul(2).softmax(1)

    def product(p, q):  # Of xyzw quaternions.
        return np.append(p[3] * q[:3] + q[3] * p[:3] + np.cross(p[:3], q[:3]), p[3] * q[3] - p[:3] @ q[:3])

    real = turns.as_quat()
    dual = np.array([product(np.append(shift, 0), q) / 2 for shift, q in zip(shifts, real, strict=True)])
    expected = []
    for vertex, row in zip(vertices.numpy(), weights.numpy(), strict=True):
        signed = row * np.sign(real @ real[row.argmax()])
        q, d = np.stack([signed @ real, signed @ dual]) / np.linalg.norm(signed @ real)
        expected.append(Rotation.from_quat(q).apply(vertex) + 2 * product(d, q * [-1, -1, -1, 1])[:3])
    transforms = np.tile(np.eye(4), (12, 1, 1))
    transforms[:, :3, :3], transforms[:, :3, 3] = turns.as_matrix(), shifts
    posed = api.skin(vertices, torch.tensor(transforms), weights, method="dual_quaternion")
    assert_close(posed, np.array(expected), 1e-12)


def test_the_reference_chain_takes_parents_too():
    rotations, joints = rigid(3)[:, :3, :3], torch.randn(3, 3).double()
    assert_close(*(api.kinematic_chain(rotations, joints, [-1, 2, 0]) for api in (reference, geomops)), 1e-12)


SKIN_INPUTS = torch.ones(5, 3), torch.ones(2, 4, 4), torch.ones(5, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: geomops.Skeleton([0, 2, 3, 1]), "cycle"),
        (lambda: geomops.Skeleton([0, 1]), "cycle"),
        (lambda: geomops.Skeleton([0, 5]), "parent 5, but there are 2"),
        (lambda: skin(torch.ones(5, 3), torch.ones(2, 4, 4), torch.ones(2, 5)), r"\(5, 2\), got \(2, 5\)"),
        (lambda: skin(torch.ones(5, 3), torch.ones(2, 3, 4), torch.ones(5, 2)), "transforms must have shape"),
        (lambda: skin(*SKIN_INPUTS, method="lienar"), "method must be one of"),
        (lambda: reference.skin(*SKIN_INPUTS, method="lienar"), "method must be one of"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
