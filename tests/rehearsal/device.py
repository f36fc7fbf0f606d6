"""Makes `torch.cuda` answer for the device, and runs the CUDA module's kernels on it."""

import contextlib
import functools
import importlib.util
import types

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from geomops._runtime import native

from . import DeviceFault, graphs
from .backend import call, on_host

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


def launch(kernel, run, arguments):
    """Gives run(the arguments, with host views for their tensors)."""
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    if not all(x.is_cuda for x in tensors):
        raise DeviceFault(f"{kernel} was given a host pointer")
    run = functools.partial(run, tree_map(on_host, arguments))
    call("log_launch", kernel)
    graphs.add_to_graph(run)
    result = run()
    if any(call("is_overrun", x) for x in tensors):
        raise DeviceFault(f"{kernel}: a store is out of bounds")
    return result


class CudaModule:
    """The CUDA module, which runs the bodies of its kernels in a host loop when it is given host memory."""

    def __init__(self, module):
        self.module = module

    def __getattr__(self, kernel):
        return functools.partial(self._run, getattr(self.module, kernel))

    @staticmethod
    def _run(kernel, threads, device, stream, *arguments):
        def run(views):
            return kernel(threads, native.HOST, 0, *views)

        if not any(isinstance(x, torch.Tensor) for x in arguments):
            return run(arguments)  # It answers a question, such as how much scratch memory a kernel needs.
        if (device, stream) != (0, STREAM):
            raise DeviceFault(f"{kernel.__name__} was not launched on the current stream")
        return launch(kernel.__name__, run, arguments)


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
        "_cuda_set_sync_debug_mode": lambda mode: call("forbid_waits", mode == 2),
    }
    for name, function in bindings.items():
        patch.setattr(torch._C, name, function, raising=False)
    state = {
        "_initialized": True,
        "_cached_device_count": 1,
        "_exchange_device": lambda device: 0,
        "_maybe_exchange_device": lambda device: 0,
        "_get_device_properties": lambda device: PROPERTIES,
        "memory_allocated": lambda device=None: call("allocated_bytes"),
        "default_generators": (torch.default_generator,),
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "Stream": graphs.Stream,
        "current_stream": lambda device=None: graphs.Stream(),
        "stream": contextlib.nullcontext,
    }
    for name, value in state.items():
        patch.setattr(torch.cuda, name, value, raising=False)
    patch.setattr(torch.UntypedStorage, "__new__", staticmethod(_new_storage))
    patch.setattr(
        torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: bool(graphs.CUDAGraph.capturing)
    )


@contextlib.contextmanager
def attached():
    """Inside, `torch.cuda.is_available()`, and "cuda" is this device."""
    # Autograd's thread for a device aborts the process if Python exits while it still releases a tensor.
    with pytest.MonkeyPatch.context() as patch, torch.autograd.set_multithreading_enabled(False):
        _patch_torch(patch)
        cuda_module = native.cuda_module
        patch.setattr(native, "cuda_module", lambda: CudaModule(cuda_module()))
        if importlib.util.find_spec("triton"):
            importlib.import_module(f"{__package__}.interpreter").patch_interpreter(patch)
        call("attach", True)
        try:
            yield
        finally:
            call("attach", False)
            call("forget_graphs")


@contextlib.contextmanager
def launches():
    """Gives a list, and fills it on exit with the name of each kernel and torch op that ran on the device."""
    names = []
    call("start_log")
    try:
        yield names
    finally:
        names += call("finish_log").split()
