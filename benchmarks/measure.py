"""Time, peak memory, and the limits of the machine."""

import contextlib
import ctypes
import functools
import itertools
import re
import sys
import time
from pathlib import Path

import threadpoolctl
import torch

from .case import OURS, nbytes

MOST_ROUNDS = 15


def seconds(function, device, calls=1):
    """Per call; by device events on CUDA."""
    if device == "cpu":
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    for _ in range(calls):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def take_turns(functions, device, budget):
    """A name -> the seconds per call in each round, for functions that have been called before.

    Each gets about `budget` seconds and at least three rounds, or one if it is a peer that takes longer than that.
    They take turns, so that a slow spell of the machine hits all of them.
    """
    times, plans = {}, {}
    for name, function in functions.items():
        once = seconds(function, device)
        is_slow = once > budget and name != OURS
        times[name] = [once] if is_slow else []
        # One slow call, as on pages that the system has just taken back, must not decide the number of rounds.
        for _ in range(0 if is_slow else min(max(int(budget / 16 / once), 3), 50)):
            once = min(once, seconds(function, device))
        rounds = 0 if is_slow else min(max(int(budget / once), 3), MOST_ROUNDS)
        plans[name] = rounds, max(int(budget / MOST_ROUNDS / once), 1)
    for turn in range(MOST_ROUNDS):
        for name, (rounds, calls) in plans.items():
            if turn < rounds:
                times[name].append(seconds(functions[name], device, calls))
    return times


@contextlib.contextmanager
def on_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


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
        stream.synchronize()
        graph.capture_begin()  # torch.cuda.graph would also collect garbage, which takes longer than the timing.
        try:
            function()
        finally:
            graph.capture_end()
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
def copy_bandwidth(device, threads):
    """Bytes read plus bytes written per second, between buffers that are in use and larger than any cache."""
    source = torch.ones(2**27, device=device)
    target = source.clone()
    calls = 8 if device == "cuda" else 1  # One launch would count its own delay.
    return 2 * nbytes(source) / min(seconds(lambda: target.copy_(source), device, calls) for _ in range(7))


@functools.cache
def matmul_rate(device, dtype, threads):
    """FLOP/s of a large product, by torch or, if it is faster, by NumPy's BLAS."""
    size = 8192 if device == "cuda" else 2048
    matrices = [torch.randn(size, size, device=device).to(dtype)]
    if device == "cpu" and dtype == torch.float32:
        matrices.append(matrices[0].numpy())
    with threadpoolctl.threadpool_limits(threads):
        return 2 * size**3 / min(seconds(lambda x=x: x @ x, device) for x in matrices for _ in range(5))
