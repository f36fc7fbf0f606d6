"""What the ops on clouds share: the checks of their arguments, scratch memory, and the sums of gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from geomops._runtime.broadcasting import broadcast_batches
from geomops._runtime.checks import check_exact
from geomops._runtime.layout import new_tensor
from geomops._runtime.op import Tensors
from geomops.prepared.point_tree import check_cloud, tree_words


def check_searched(names: Sequence[str], cloud: Tensor, lengths: Tensor | None, tree: Tensor | None) -> None:
    """Checks a cloud, its lengths and its tree, as an op takes them."""
    check_cloud(names[0], cloud)
    check_precision(names[0], cloud)
    check_exact(names[1], lengths, torch.int64, *cloud.shape[:-2])
    if tree is not None:
        check_exact(names[2], tree, torch.int32, *cloud.shape[:-2], tree_words(cloud))


def check_precision(name: str, cloud: Tensor) -> None:
    if cloud.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name} must be float32 or float64, got {cloud.dtype}")


def paired_batch(name: str, cloud: Tensor, other_name: str, other: Tensor) -> tuple[int, ...]:
    """The batch shape of two clouds that can be compared."""
    if cloud.dtype != other.dtype:
        raise TypeError(f"{name} is {cloud.dtype}, but {other_name} is {other.dtype}; convert one of them")
    if cloud.shape[-1] != other.shape[-1]:
        raise ValueError(f"{name} has {cloud.shape[-1]} coordinates, but {other_name} has {other.shape[-1]}")
    return broadcast_batches(**{name: cloud.shape[:-2], other_name: other.shape[:-2]})


def summed_gradients(
    clouds: Sequence[Tensor], needs: Sequence[bool], entries: int, run: Callable[..., object]
) -> Tensors:
    """The gradients of two clouds. `run` takes each one's values and rows, and makes `entries` additions."""
    first, second = clouds
    if not (first.is_cuda and torch.are_deterministic_algorithms_enabled()):
        by_first = new_tensor(first, first.shape, first.dtype) if needs[0] else None
        by_second = new_tensor(second, second.shape, second.dtype) if needs[1] else None
        run(by_first, None, by_second, None)
        return by_first, by_second
    # Atomic additions have no fixed order, so the kernel lists them for torch to make.
    ndim = first.shape[-1]
    values = [first.new_empty((entries, ndim)) if need else None for need in needs]
    # Unused entries add zero. They are spread over the rows, since torch adds to each row one by one.
    spread = torch.arange(entries, device=first.device)
    rows = [
        spread % max(x.numel() // ndim, 1) if need else None for x, need in zip(clouds, needs, strict=True)
    ]
    run(values[0], rows[0], values[1], rows[1])
    gradients: list[Tensor | None] = []
    for cloud, added, where in zip(clouds, values, rows, strict=True):
        gradient = None
        if added is not None and where is not None:
            gradient = cloud.new_zeros(cloud.shape)
            gradient.view(-1, ndim).index_add_(0, where, added)
        gradients.append(gradient)
    return gradients
