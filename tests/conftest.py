# ruff: noqa: E402
import contextlib
import gc
import importlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from .rehearsal import library

IS_REHEARSAL = library.load() is not None  # Torch must find the device when it is imported.

import torch

# Compile caches outlive an edit to a backward.
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Tests of threading ask for more.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = (
        "1"  # Else each worker starts a pool of one process per core.
    )

import geomops
from geomops._runtime import native

from .emulated import client as emulated
from .rehearsal import device as rehearsal

MESHES = Path(os.environ.get("GEOMOPS_MESHES", Path(__file__).parents[2] / "shared" / "data"))

INSTRUCTION_SETS = ["emulated"] if emulated.COMMAND else native.instruction_sets()


@dataclass
class Backend:
    """A CPU instruction set, or "gpu": a card if there is one, else the rehearsal device."""

    name: str
    device: str = "cpu"
    ran: set = field(default_factory=set)

    @property
    def is_gpu(self):
        return self.name == "gpu"

    @property
    def is_rehearsal(self):
        return self.is_gpu and IS_REHEARSAL

    def tensor(self, values, dtype=torch.float32, grad=False):
        return torch.as_tensor(values, dtype=dtype).to(self.device, copy=True).requires_grad_(grad)


class _Spy:
    def __init__(self, module, ran):
        self.module, self.ran = module, ran

    def __getattr__(self, kernel):
        self.ran.add(kernel)
        return getattr(self.module, kernel)


@contextlib.contextmanager
def _activate(name, monkeypatch):
    if name != "gpu":
        backend = Backend(name)
        module = (
            emulated.EmulatedModule()
            if emulated.COMMAND
            else importlib.import_module(f"geomops._runtime._{name}")
        )
        monkeypatch.setattr(native, "cpu_module", lambda: _Spy(module, backend.ran))
        yield backend
        return
    if not (IS_REHEARSAL or torch.cuda.is_available()):
        pytest.skip(f"there is no GPU, and no rehearsal device: {library.obstacle()}")
    with rehearsal.attached() if IS_REHEARSAL else contextlib.nullcontext():
        yield from _spy_on_gpu(Backend(name, "cuda"))


def _spy_on_gpu(backend):
    triton_kernels, cuda_module = native._triton_kernels, native.cuda_module

    def spy_on_triton(module):
        pytest.importorskip("triton")
        return _Spy(triton_kernels(module), backend.ran)

    def spy_on_cuda():
        if backend.is_rehearsal and not native.is_built("cuda"):
            pytest.skip("the CUDA module is not built: nvcc was not found")
        return _Spy(cuda_module(), backend.ran)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "_triton_kernels", spy_on_triton)
        patch.setattr(native, "cuda_module", spy_on_cuda)
        yield backend


@pytest.fixture(params=[*INSTRUCTION_SETS, "gpu"])
def backend(request, monkeypatch):
    """Every back end."""
    with _activate(request.param, monkeypatch) as active:
        yield active


@pytest.fixture(params=[INSTRUCTION_SETS[-1], "gpu"])
def device_backend(request, monkeypatch):
    """One back end per device, for behaviour that the instruction set cannot change."""
    with _activate(request.param, monkeypatch) as active:
        yield active


@pytest.fixture(params=[*INSTRUCTION_SETS, *(["gpu"] if torch.cuda.is_available() else [])])
def fast_backend(request, monkeypatch):
    """Back ends for inputs too large for Triton's interpreter."""
    with _activate(request.param, monkeypatch) as active:
        yield active


@pytest.fixture(params=["gpu"])
def gpu(request, monkeypatch):
    """The GPU back end alone."""
    with _activate(request.param, monkeypatch) as active:
        yield active


@pytest.fixture
def card(gpu):
    """The GPU back end, for what only hardware can tell."""
    if gpu.is_rehearsal:
        pytest.skip("needs a GPU")
    return gpu


@pytest.fixture
def rehearsed(gpu):
    """The GPU back end, for what only the rehearsal device can tell."""
    if not gpu.is_rehearsal:
        pytest.skip("needs the rehearsal device")
    return gpu


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The rehearsal device is slow. By default it checks the values of every case, and most else for main ones."""
    slowest = "test_gradcheck", "test_opcheck", "test_compile_with_a_dynamic_batch"
    for item in items if IS_REHEARSAL else ():
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if "case" in given and "gpu" in map(given.get, ("backend", "device_backend", "gpu")):
            is_main = getattr(given["case"], "main", True) and item.originalname not in slowest
            if not is_main and item.originalname != "test_values_and_gradients":
                item.add_marker(pytest.mark.exhaustive)


def pytest_collection_finish():
    gc.freeze()  # Else each full collection would walk all that was imported and collected.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """More threads than a small machine has cores, and an odd number."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def data_file():
    def find(name):
        if not (MESHES / name).exists():
            pytest.skip(f"{name} is not in {MESHES}; set GEOMOPS_MESHES")
        return MESHES / name

    return find


@pytest.fixture
def real_mesh(data_file):
    """As stored, since soups and open seams are among the inputs that ops must take."""
    pytest.importorskip("trimesh")
    return lambda name, **options: geomops.load_mesh(data_file(name), **{"weld": False} | options)
