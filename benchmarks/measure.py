"""Time, peak memory, and the limits of the machine."""

import contextlib
import ctypes
import functools
import itertools
import re
import sys
import time
from pathlib import Path

import torch

from .work import BOTH, nbytes


def step_of(function, inputs, passes, parameters=()):
    """inputs -> the output, then any gradients."""
    if passes != BOTH:
        return lambda values: [function(*values)]
    output = function(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)

    def step(values):
        output = function(*values)
        return [output, *torch.autograd.grad(output, [*values, *parameters], upstream)]

    return step


def relative_error(theirs, ours):
    ours = ours.detach().cpu().double()
    return float(
        (torch.as_tensor(theirs).detach().cpu().double().reshape(ours.shape) - ours).norm() / ours.norm()
    )


def timer(device):
    """Seconds, by device events on CUDA."""
    if device == "cpu":
        return time.perf_counter
    origin = torch.cuda.Event(enable_timing=True)
    origin.record()

    def now():
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        return origin.elapsed_time(event) / 1e3

    return now


def seconds(function, device):
    now = timer(device)
    start = now()
    function()
    return now() - start


def rotated(inputs, device):
    """The inputs without end; on CUDA, as enough copies that none is still in the L2 cache on its next turn."""
    if device == "cpu" or not inputs:
        return itertools.repeat(inputs)
    copies = min(2 * torch.cuda.get_device_properties().L2_cache_size // nbytes(*inputs) + 1, 256)
    return itertools.cycle(
        [[x.detach().clone().requires_grad_(x.requires_grad) for x in inputs] for _ in range(copies)]
    )


def as_cuda_graph(function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def peak_extra_bytes(function, device):
    """On CPU this is resident memory, so it covers peers that torch does not allocate for. Linux only."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - before
    if sys.platform != "linux":
        return float("nan")

    def status(name):
        return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    function()
    return max(status("VmHWM") - before, 0)


@functools.cache
def copy_bandwidth(device, tiny):
    """Bytes read plus bytes written per second, between buffers that are in use and larger than any cache."""
    source = torch.ones(2**16 if tiny else 2**27, device=device)
    target = source.clone()
    return 2 * nbytes(source) / min(seconds(lambda: target.copy_(source), device) for _ in range(7))


@functools.cache
def matmul_rate(device, dtype, tiny):
    """FLOP/s of a large product, by torch or, if it is faster, by NumPy's BLAS."""
    size = 64 if tiny else 8192 if device == "cuda" else 2048
    matrices = [torch.randn(size, size, device=device).to(dtype)]
    if device == "cpu" and dtype == torch.float32:
        matrices.append(matrices[0].numpy())
    return 2 * size**3 / min(seconds(lambda x=x: x @ x, device) for x in matrices for _ in range(5))
