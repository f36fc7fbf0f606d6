"""Comparison of results, shared by all tests."""

import contextlib
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Errors relative to the norm of the float64 result. Half types round only inputs and outputs.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
EXACT = TOLERANCE[torch.float64]

REAL_MESHES = [
    "spot.obj",
    "stanford-bunny.obj",
    "koala.obj",
    "fixed_top.ply",
    "canonical_face_model.obj",
    "makehuman_body.obj",
    "makehuman_with_helpers.obj",
    "cycloidal.ply",
    "plate_holes.STL",
    "CesiumMan.glb",
]


class Calls(TorchDispatchMode):
    """Records the calls that reach torch.ops.geomops."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "geomops":
            self.seen[op] = [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in args]
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def forbid_synchronisation():
    """Inside, a call that waits for the GPU raises."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def matmul_precision(precision):
    """Sets CUDA's to "ieee" or "tf32". pytest's monkeypatch cannot put this setting back."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before


@contextlib.contextmanager
def deterministic_algorithms():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def floating(result):
    parts = (result,) if isinstance(result, torch.Tensor) else result
    return tuple(part for part in parts if part.is_floating_point())


def assert_close(actual, expected, tolerance=TOLERANCE[torch.float32]):
    """Compare tensors, or nested sequences of them, by error relative to the expected norm."""
    if not isinstance(actual, torch.Tensor):
        assert len(actual) == len(expected)
        for mine, theirs in zip(actual, expected, strict=True):
            assert_close(mine, theirs, tolerance)
        return
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    assert actual.shape == expected.shape
    error = (actual.detach().cpu().double() - expected).norm()
    assert error <= tolerance * expected.norm(), f"error {error:.3g} against a norm of {expected.norm():.3g}"


def upstream(outputs):
    """Random gradients that every dtype holds exactly, the same on each call."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]


def with_gradients(function, inputs):
    """The floating outputs of function(*inputs), and the gradient of each input."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = floating(function(*inputs))
    return outputs, torch.autograd.grad(outputs, inputs, upstream(outputs), materialize_grads=True)


def assert_matches_reference(function, reference, inputs, tolerance=None):
    exact = [x.cpu().double() for x in inputs]
    tolerance = tolerance or TOLERANCE[inputs[0].dtype]
    assert_close(with_gradients(function, inputs), with_gradients(reference, exact), tolerance)
