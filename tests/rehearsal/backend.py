"""Calls the functions that device.cpp registers."""

import torch


def call(function, *arguments):
    """Unseen by any mode or tracer, as the runtime of a card would be."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return getattr(torch.ops.rehearsal, function).default(*arguments)


def on_host(value):
    """A CPU view of a tensor on the device. Any other value stays as it is."""
    return call("view_on_host", value) if isinstance(value, torch.Tensor) else value
