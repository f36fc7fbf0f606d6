"""Stand-ins for torch.cuda's graphs and streams. device.cpp captures torch's ops, and this file the kernels."""

import contextlib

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


@contextlib.contextmanager
def graph(cuda_graph, stream=None):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()
