"""Batch shapes that broadcast, with errors that name the arguments."""

from collections.abc import Sequence

from torch import Tensor


def broadcast_batches(**shapes: Sequence[int]) -> tuple[int, ...]:
    """The common batch shape. (torch.broadcast_shapes imports sympy, and takes 20 times as long.)"""
    result: list[int] = []
    for shape in shapes.values():
        result = [1] * (len(shape) - len(result)) + result
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(f"{name} {tuple(sizes)}" for name, sizes in shapes.items())
                raise ValueError(f"the batch shapes of {listed} do not broadcast")
    return tuple(result)


def expand_to(name: str, tensor: Tensor, shape: Sequence[int]) -> Tensor:
    # Tuples compare their items before their lengths, which would fix a dynamic size in a trace.
    if tensor.dim() == len(shape) and tensor.shape == tuple(shape):
        return tensor
    own, extra = tensor.shape, len(shape) - tensor.dim()
    if extra < 0 or (own and any(size != 1 and size != shape[extra + i] for i, size in enumerate(own))):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}, got {tuple(tensor.shape)}")
    return tensor.expand(*shape)
