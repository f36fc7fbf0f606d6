"""Body files as users save them again. test_published_bodies.py has the forms in which they are published."""

import collections
import os
import pickle

import numpy as np
import pytest

from geomops.io.body_files import read_body_file
from tests.skinning.bodies import model_arrays

sparse = pytest.importorskip("scipy.sparse")
pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")


def boxed(value, shape=()):
    box = np.empty(shape, object)
    box.fill(value)
    return box


def with_permuted_axes(array):
    """From NumPy 2.4, protocol 5 gives such an array a form of five arguments."""
    return np.ascontiguousarray(array.transpose(1, 2, 0)).transpose(2, 0, 1)


FORMS = {
    "csc_array": ("J_regressor", sparse.csc_array),
    "csr_array": ("J_regressor", sparse.csr_array),
    "coo_array": ("J_regressor", sparse.coo_array),
    "matrix": ("J_regressor", np.matrix),
    "boxed": ("J_regressor", lambda array: boxed(sparse.csc_matrix(array))),
    "boxed in a row": ("J_regressor", lambda array: boxed(sparse.csc_array(array), 1)),
    "objects": ("weights", lambda array: array.astype(object)),
    "permuted": ("shapedirs", with_permuted_axes),
}


@pytest.mark.parametrize("container", ["npz", 0, 2, 4, 5])
@pytest.mark.parametrize("form", FORMS)
def test_files_saved_again_give_the_same_arrays(tmp_path, form, container):
    arrays, (key, convert) = model_arrays(), FORMS[form]
    contents = collections.OrderedDict(arrays | {key: convert(arrays[key])})
    path = tmp_path / ("model.npz" if container == "npz" else "model.pkl")
    if container == "npz":
        np.savez_compressed(path, **contents)
    else:
        path.write_bytes(pickle.dumps(contents, container))
    for name, array in read_body_file(path).items():
        assert np.array_equal(array, arrays[name]), name


@pytest.mark.parametrize("name", ["model.npz", "model.pkl"])
def test_an_array_of_objects_cannot_run_code(tmp_path, name):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    contents = model_arrays() | {"J_regressor": boxed(Payload())}
    np.savez(tmp_path / "model.npz", **contents)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(collections.OrderedDict(contents)))
    with pytest.raises(ValueError, match="mkdir"):
        read_body_file(tmp_path / name)
    assert not (tmp_path / "ran").exists()
