"""Stand-ins for torch.cuda's graphs and streams. device.cpp captures torch's ops, and this file the kernels."""

import array
import contextlib
import traceback

from .backend import call


class Stream:
    """All work is done in order, at once."""

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


class CUDAGraph:
    capturing = None

    def capture_begin(self):
        self.kernels = []  # (how many of torch's ops come before it, what runs it)
        self.arrays = []
        CUDAGraph.capturing = self
        call("begin_capture", id(self))

    def capture_end(self):
        add_to_graph(lambda: None)  # For the ops after the last kernel.
        CUDAGraph.capturing = None
        call("end_capture")

    def replay(self):
        done = 0
        for ops, run in self.kernels:
            call("replay", id(self), done, ops)
            run()
            done = ops


def add_to_graph(run):
    """`run` must hold only host views, made during the capture."""
    if CUDAGraph.capturing:
        CUDAGraph.capturing.kernels.append((call("captured_steps"), run))
        # A launcher may be given the address of a host array. A card reads it once, but a replay here does again.
        for frame, _ in traceback.walk_stack(None):
            if frame.f_globals.get("__name__", "").startswith("geomops."):
                CUDAGraph.capturing.arrays += [
                    x for x in frame.f_locals.values() if isinstance(x, array.array)
                ]


@contextlib.contextmanager
def graph(cuda_graph, stream=None):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
