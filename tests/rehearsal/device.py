"""Makes `torch.cuda` answer for the device, and runs the CUDA module's kernels on it."""

import contextlib
import functools
import importlib.util
import types

import pytest
import torch

from geomops._runtime import native

from . import DeviceFault, library

STREAM = 7  # Any handle but the default stream's, which a launcher might pass by mistake.
# An H100's numbers, but for the memory, which is the host's.
PROPERTIES = types.SimpleNamespace(
    name="Rehearsal device",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    L2_cache_size=50 << 20,
    total_memory=8 << 30,
)


def begin_launch(kernel, arguments):
    """Logs a launch, and returns its tensors."""
    tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    if not all(x.is_cuda for x in tensors):
        raise DeviceFault(f"{kernel} was given a host pointer")
    library.load().rehearsal_log_launch(kernel.encode())
    return tensors


class CudaModule:
    """The CUDA module, which runs the bodies of its kernels in a host loop when it is given host memory."""

    def __init__(self, module):
        self.module = module

    def __getattr__(self, kernel):
        return functools.partial(self._run, getattr(self.module, kernel))

    @staticmethod
    def _run(kernel, threads, device, stream, *arguments):
        name, ops = kernel.__name__, torch.ops.rehearsal
        tensors = begin_launch(name, arguments)
        if tensors and (device, stream) != (0, STREAM):
            raise DeviceFault(f"{name} was not launched on the current stream")
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            views = [ops.view_on_host.default(x) if isinstance(x, torch.Tensor) else x for x in arguments]
            result = kernel(threads, native.HOST, 0, *views)
            if any(map(ops.is_overrun.default, tensors)):
                raise DeviceFault(f"{name}: a store is out of bounds")
        return result


def _new_storage(cls, *size, **options):
    """Copying and unpickling make storages directly, which the CPU build's constructor refuses for CUDA."""
    if torch.device(options.get("device") or "cpu").type == "cuda":
        return torch.empty(size or 0, dtype=torch.uint8, device="cuda").untyped_storage()
    return torch._C.StorageBase.__new__(cls, *size, **options)


def _patch_torch(patch):
    """Fills in what the CPU build lacks, beneath the public functions, which torch.compile knows by identity."""
    bindings = {
        "_cuda_getDeviceCount": lambda: 1,
        "_cuda_getDevice": lambda: 0,
        "_cuda_getCurrentRawStream": lambda device: STREAM,
        "_cuda_synchronize": lambda: None,
        "_cuda_emptyCache": lambda: None,
        "_cuda_set_sync_debug_mode": lambda mode: library.load().rehearsal_forbid_waits(mode == 2),
    }
    for name, function in bindings.items():
        patch.setattr(torch._C, name, function, raising=False)
    state = {
        "_initialized": True,
        "_cached_device_count": 1,
        "_exchange_device": lambda device: 0,
        "_maybe_exchange_device": lambda device: 0,
        "_get_device_properties": lambda device: PROPERTIES,
        "memory_allocated": lambda device=None: library.load().rehearsal_allocated_bytes(),
        "default_generators": (torch.default_generator,),
    }
    for name, value in state.items():
        patch.setattr(torch.cuda, name, value, raising=False)
    patch.setattr(torch.UntypedStorage, "__new__", staticmethod(_new_storage))
    patch.setattr(torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: False)


@contextlib.contextmanager
def attached():
    """Inside, `torch.cuda.is_available()`, and "cuda" is this device."""
    with pytest.MonkeyPatch.context() as patch:
        _patch_torch(patch)
        cuda_module = native.cuda_module
        patch.setattr(native, "cuda_module", lambda: CudaModule(cuda_module()))
        if importlib.util.find_spec("triton"):
            importlib.import_module(f"{__package__}.interpreter").patch_interpreter(patch)
        library.load().rehearsal_attach(True)
        try:
            yield
        finally:
            library.load().rehearsal_attach(False)


@contextlib.contextmanager
def launches():
    """Gives a list, and fills it on exit with the name of each kernel and torch op that ran on the device."""
    names = []
    library.load().rehearsal_start_log()
    try:
        yield names
    finally:
        names += library.load().rehearsal_finish_log().decode().split()
