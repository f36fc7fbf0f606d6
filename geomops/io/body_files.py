"""Reads the arrays of SMPL-style model files, without running any code that a file names."""

import codecs
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from .writing import PathLike

REQUIRED = ("v_template", "shapedirs", "posedirs", "J_regressor", "kintree_table", "weights", "f")
HANDS = tuple(f"hands_{name}{side}" for name in ("components", "mean") for side in ("", "l", "r"))
# SMPL-X and FLAME files do not say where expressions start, so their number of directions has to.
_EXPRESSION_STARTS = {(400,): 300, (20,): 10}
_JOINTS_WITHOUT_A_FACE = 16, 24, 52  # These are MANO's, SMPL's and SMPL-H's.


class _Record:
    """Stands in for a pickled object, and only keeps what the file says about it."""

    kind = "object"
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Items(dict[Any, Any]):
    """Stands in for an OrderedDict. Unlike a plain dict, it takes the attributes that a file may give it."""


_KINDS = {
    "numpy": ("ndarray", "matrix", "dtype", "_reconstruct", "scalar", "_frombuffer"),
    "chumpy": ("Ch", "Select"),
    "scipy": tuple(f"{layout}_{form}" for layout in ("csc", "csr", "coo") for form in ("matrix", "array")),
    "builtins": ("object", "set", "frozenset"),
    "__builtin__": ("object", "set", "frozenset"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("copy_reg", "_reconstructor"), ("copyreg", "_reconstructor")):
            return lambda kind, base, state: kind()
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: codecs.latin_1_encode(text)[0]
        if (module, name) == ("__builtin__", "bytes"):
            return lambda: b""
        if (module, name) == ("collections", "OrderedDict"):
            return _Items
        if name not in _KINDS.get(module.split(".")[0], ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which a model file has no use for")
        return type(name, (_Record,), {"kind": name})


def _from_bytes(data: Any, dtype: _Record, shape: Any, order: Any, axes: Any = None) -> Any:
    element = np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1])
    values = np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, element)
    if order == "K":  # NumPy stores an array with permuted axes as it lies in memory.
        return values.reshape(shape).transpose(axes)
    return values.reshape(shape, order=order)


def _dense(matrix: _Record) -> Any:
    state = matrix.state
    dense = np.zeros(state["_shape"] if "_shape" in state else state["shape"])
    if matrix.kind.startswith("coo"):
        places = tuple(map(_array, state["coords"] if "coords" in state else (state["row"], state["col"])))
    else:
        counts = np.diff(_array(state["indptr"]))
        major, minor = np.repeat(np.arange(len(counts)), counts), _array(state["indices"])
        places = (major, minor) if matrix.kind.startswith("csr") else (minor, major)
    np.add.at(dense, places, _array(state["data"]))
    return dense


def _array(value: Any) -> Any:
    if not isinstance(value, _Record):
        return np.asarray(value)
    if value.kind == "_reconstruct":
        shape, dtype, is_fortran, data = value.state[-4:]
        if isinstance(data, list):  # np.asarray turns a sparse matrix into an array of objects.
            arrays = [_array(item) for item in data]
            return arrays[0] if len(arrays) == 1 else np.reshape(arrays, (*shape, *arrays[0].shape))
        return _from_bytes(data, dtype, shape, "F" if is_fortran else "C")
    if value.kind == "_frombuffer":
        return _from_bytes(*value.arguments)
    if value.kind == "Ch":
        return _array(value.state["x"])
    if value.kind == "Select":  # MANO's shapedirs are a selection from a larger array.
        return (
            _array(value.state["a"])
            .ravel()[_array(value.state["idxs"])]
            .reshape(value.state["preferred_shape"])
        )
    return _dense(value)


def _model_arrays(contents: Mapping[str, Any]) -> dict[str, Any]:
    missing = [key for key in REQUIRED if key not in contents]
    if missing:
        raise ValueError(f"it has no {', '.join(missing)}")
    arrays = {key: _array(contents[key]) for key in REQUIRED + HANDS if key in contents}
    return {
        key: array.astype(np.int64 if key in ("kintree_table", "f") else np.float64)
        for key, array in arrays.items()
    }


def _unpickle(file: IO[bytes]) -> Any:
    return _Unpickler(file, encoding="latin-1").load()


def _read_npy(archive: zipfile.ZipFile, name: str) -> Any:
    """One array of an archive. NumPy would run code to load an array of objects, so `_Unpickler` reads those."""
    with archive.open(name) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)[2]
        if dtype.hasobject:
            return _unpickle(file)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def _read_npz(file: IO[bytes]) -> dict[str, Any]:
    with zipfile.ZipFile(file) as archive:
        names = {name.removesuffix(".npy"): name for name in archive.namelist()}
        return {key: _read_npy(archive, names[key]) for key in REQUIRED + HANDS if key in names}


def read_body_file(path: PathLike) -> dict[str, Any]:
    """NumPy arrays under the file's own keys: those of REQUIRED, and those of HANDS that it has."""
    with Path(path).open("rb") as file:
        try:
            return _model_arrays(_read_npz(file) if Path(path).suffix.lower() == ".npz" else _unpickle(file))
        except Exception as error:  # A damaged pickle can raise anything.
            raise ValueError(f"cannot read {path} as a body model: {error}") from error


def _hands(file: Mapping[str, Any]) -> dict[str, Any]:
    """The hand pose basis and mean, with the left hand's stacked on the right's where there are two."""
    hands = {}
    for name in "hands_components", "hands_mean":
        if f"{name}l" in file and f"{name}r" in file:
            hands[name] = np.stack([file[f"{name}l"], file[f"{name}r"]])
        elif name in file:
            hands[name] = file[name]
    return hands


def body_arguments(path: PathLike, flat_hand_mean: bool | None) -> dict[str, Any]:
    """The arguments of `nn.BodyModel` for a model file."""
    file = read_body_file(path)
    parents, hands = file["kintree_table"].reshape(len(file["kintree_table"]), -1)[0], _hands(file)
    if "hands_mean" in hands and flat_hand_mean is None:
        raise ValueError(
            f"{path} has a mean hand pose: give flat_hand_mean=True to ignore it, or False to add it"
        )
    if "hands_mean" in hands and not flat_hand_mean:
        fingers = hands["hands_mean"].ravel()  # They are the last joints, left before right.
        hands["pose_mean"] = np.pad(fingers, (3 * len(parents) - len(fingers), 0))
    has_face = len(parents) not in _JOINTS_WITHOUT_A_FACE
    return {
        **{name: file[name] for name in ("v_template", "shapedirs", "posedirs", "J_regressor", "weights")},
        **hands,
        "parents": parents,
        "faces": file["f"],
        "expression_start": _EXPRESSION_STARTS.get(file["shapedirs"].shape[2:]) if has_face else None,
    }
