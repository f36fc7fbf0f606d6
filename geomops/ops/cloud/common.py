"""What the ops on clouds share: the check of a searched cloud, and the sums of gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from geomops._runtime.checks import check_exact
from geomops._runtime.layout import new_tensor
from geomops._runtime.op import Tensors
from geomops.prepared.padded_clouds import check_cloud
from geomops.prepared.point_tree import tree_words


def check_searched(
    name: str, cloud: Tensor, lengths: Tensor | None, tree: Tensor | None, *, prefix: str = ""
) -> None:
    """Checks a cloud, its lengths and its tree, as an op takes them. The last two are named with `prefix`."""
    check_cloud(name, cloud)
    if cloud.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name} must be float32 or float64, got {cloud.dtype}")
    check_exact(f"{prefix}lengths", lengths, torch.int64, *cloud.shape[:-2])
    if tree is not None:
        check_exact(f"{prefix}tree", tree, torch.int32, *cloud.shape[:-2], tree_words(cloud))


def summed_gradients(
    clouds: Sequence[Tensor], needs: Sequence[bool], entries: int, run: Callable[..., object]
) -> Tensors:
    """The gradients of two clouds, from a kernel that makes at most `entries` additions to each.

    `run` takes two tensors for each cloud. They are its gradient and None, or a list of additions and their rows.
    """
    first, second = clouds
    if not (first.is_cuda and torch.are_deterministic_algorithms_enabled()):
        by_first, by_second = (
            new_tensor(cloud, cloud.shape, cloud.dtype) if need else None
            for cloud, need in zip(clouds, needs, strict=True)
        )
        run(by_first, None, by_second, None)
        return by_first, by_second
    # Atomic additions have no fixed order, so the kernel lists them for torch to make.
    first_list, second_list = (
        _new_additions(cloud, entries) if need else (None, None)
        for cloud, need in zip(clouds, needs, strict=True)
    )
    run(*first_list, *second_list)
    return _add_up(first, *first_list), _add_up(second, *second_list)


def _new_additions(cloud: Tensor, entries: int) -> tuple[Tensor, Tensor]:
    ndim = cloud.shape[-1]
    # Unused entries add zero. They are spread over the rows, since torch adds to each row one by one.
    rows = torch.arange(entries, device=cloud.device) % max(cloud.numel() // ndim, 1)
    return cloud.new_empty((entries, ndim)), rows


def _add_up(cloud: Tensor, values: Tensor | None, rows: Tensor | None) -> Tensor | None:
    if values is None or rows is None:
        return None
    gradient = cloud.new_zeros(cloud.shape)
    gradient.view(-1, cloud.shape[-1]).index_add_(0, rows, values)
    return gradient
