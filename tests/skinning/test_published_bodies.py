"""Body files in the forms in which they are published."""

import os
import pickle
import struct
import sys
import types

import numpy as np
import pytest
import torch

from geomops import skin
from geomops.nn import BodyModel
from tests.support import assert_close

from .bodies import by_the_paper, from_arrays, model_arrays


class Python2Pickler(pickle._Pickler):
    """Writes bytes as Python 2 wrote its strings, and NumPy and SciPy under their old module names."""

    def save_bytes(self, data):
        self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

    def save_global(self, target, name=None):
        module = {"builtins": "__builtin__", "copyreg": "copy_reg"}.get(target.__module__, target.__module__)
        self.write(pickle.GLOBAL + f"{module.replace('._', '.')}\n{name or target.__name__}\n".encode())

    dispatch = pickle._Pickler.dispatch | {bytes: save_bytes, types.FunctionType: save_global}


def as_chumpy(arrays, monkeypatch):
    def wrap(module, name, **state):
        monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
        kind = type(name, (), {"__module__": module})
        setattr(sys.modules[module], name, kind)
        wrapped = kind()
        wrapped.__dict__.update(state, _dirty_vars=set())
        return wrapped

    padded = np.pad(arrays["shapedirs"], ((0, 0), (0, 0), (0, 3)))
    selected = np.arange(padded.size).reshape(padded.shape)[..., :-3]
    return arrays | {
        "shapedirs": wrap(
            "chumpy.reordering",
            "Select",
            a=wrap("chumpy.ch", "Ch", x=padded),
            idxs=selected.ravel(),
            preferred_shape=selected.shape,
        ),
        "posedirs": wrap("chumpy.ch", "Ch", x=np.asfortranarray(arrays["posedirs"])),
        "bs_style": "lbs",
    }


@pytest.mark.parametrize("form", ["npz", "python2-0", "python2-2", "2", "4", "5"])
def test_model_files_of_every_form(tmp_path, monkeypatch, form):
    sparse, arrays = pytest.importorskip("scipy.sparse"), model_arrays()
    path = tmp_path / ("MODEL.NPZ" if form == "npz" else "model.pkl")
    matrix = {"4": sparse.csr_matrix, "5": sparse.coo_matrix}.get(form, sparse.csc_matrix)(
        arrays["J_regressor"]
    )
    with path.open("wb") as file:
        if form == "npz":
            np.savez(file, **arrays, joint2num={"pelvis": 0})
        elif form.startswith("python2"):
            Python2Pickler(file, int(form[-1])).dump(as_chumpy(arrays, monkeypatch) | {"J_regressor": matrix})
        else:
            pickle.dump(
                arrays | {"J_regressor": matrix, "weights": arrays["weights"].astype(">f8")}, file, int(form)
            )
    model, inputs = BodyModel.from_file(path), (torch.randn(4), torch.randn(18))
    assert_close(model(*inputs), from_arrays(arrays)(*inputs))
    assert model.faces.tolist() == [[0, 1, 2]]


def test_a_file_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model.pkl").write_bytes(pickle.dumps(model_arrays() | {"extra": Payload()}))
    with pytest.raises(ValueError, match="mkdir"):
        BodyModel.from_file(tmp_path / "model.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("sides", [("",), ("l", "r")])
def test_hand_files_need_a_choice_of_mean(tmp_path, sides):
    joints, means = 1 + 15 * len(sides), [np.full(45, 0.1 + i) for i in range(len(sides))]
    hands = {f"hands_mean{s}": m for s, m in zip(sides, means, strict=True)} | {
        f"hands_components{s}": np.eye(45) for s in sides
    }
    np.savez(tmp_path / "hand.npz", **model_arrays(joints), **hands)
    with pytest.raises(ValueError, match="flat_hand_mean"):
        BodyModel.from_file(tmp_path / "hand.npz")
    flat, relaxed = (
        BodyModel.from_file(tmp_path / "hand.npz", flat_hand_mean=choice) for choice in (True, False)
    )
    mean = torch.tensor(np.concatenate([np.zeros(3), *means])).float()
    assert_close(flat.hands_mean.flatten(), mean[3:])
    assert flat.hands_components.shape == (*[2] * (len(sides) - 1), 45, 45)
    assert_close(relaxed(torch.ones(2), 0 * mean), flat(torch.ones(2), mean))


@pytest.mark.parametrize(
    ("joints", "directions", "given", "start"),
    [(55, 400, None, 300), (5, 400, None, 300), (55, 20, None, 10), (5, 20, None, 10), (5, 150, 100, 100)],
)
def test_an_expression_drives_the_files_expression_directions(tmp_path, joints, directions, given, start):
    arrays = model_arrays(joints, betas=directions)
    np.savez(tmp_path / "model.npz", **arrays)
    model = BodyModel.from_file(tmp_path / "model.npz", expression_start=given, dtype=torch.float64)
    betas, expression, pose = (torch.randn(size).double() for size in (7, 6, 3 * joints))
    coefficients = torch.cat([betas, torch.zeros(start - 7), expression])
    assert_close(
        model(betas, pose, expression=expression)[:2], by_the_paper(arrays, coefficients, pose), 1e-12
    )


@pytest.mark.parametrize(("joints", "directions"), [(24, 300), (24, 20), (52, 16), (5, 300)])
def test_other_files_have_no_expressions(tmp_path, joints, directions):
    np.savez(tmp_path / "model.npz", **model_arrays(joints, betas=directions))
    with pytest.raises(ValueError, match="expression_start"):
        BodyModel.from_file(tmp_path / "model.npz")(torch.ones(1), expression=torch.ones(1))


def test_a_file_is_skinned_by_the_method_asked_for(tmp_path):
    arrays, inputs = model_arrays(), (torch.randn(4), torch.randn(18))
    np.savez(tmp_path / "model.npz", **arrays | {"posedirs": 0 * arrays["posedirs"]})
    body = BodyModel.from_file(tmp_path / "model.npz", method="dual_quaternion")(*inputs)
    rest = torch.tensor(arrays["v_template"] + arrays["shapedirs"] @ inputs[0].numpy()).float()
    weights = torch.tensor(arrays["weights"]).float()
    assert_close(body.vertices, skin(rest, body.transforms, weights, method="dual_quaternion"))


def test_a_missing_key_is_named(tmp_path):
    np.savez(tmp_path / "model.npz", **{key: x for key, x in model_arrays().items() if key != "posedirs"})
    with pytest.raises(ValueError, match="has no posedirs"):
        BodyModel.from_file(tmp_path / "model.npz")
