"""A CUDA device in host memory, on which the GPU code runs where there is no card.

Its tensors are really `is_cuda`. Torch's ops run their CPU kernels on them, Triton kernels run in a checked
interpreter, and the CUDA module runs its kernel bodies in a host loop. It captures and replays
`torch.cuda.graph`, but has one stream, cannot run Inductor's code, and says nothing about speed.

Call `library.load()` before importing torch, and use the device inside `device.attached()`.
"""


class DeviceFault(AssertionError):
    """What would crash a card, or make its results unreliable."""
