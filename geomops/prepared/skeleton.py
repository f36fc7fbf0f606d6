"""The tree of a kinematic chain."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import as_tensor, check_shape
from geomops._runtime.indices import check_integer
from geomops._runtime.native import signature

from .base import Prepared, builder


def _parent_of_first(parents: list[int]) -> int:
    """Joint 0's parent, or -1 if its entry is no joint or leads back to it."""
    joint = 0
    for _ in parents:
        joint = parents[joint]
        if not 0 < joint < len(parents):
            break
    return parents[0] if joint != 0 and 0 < parents[0] < len(parents) else -1


class Skeleton(Prepared):
    """The tree of joints that `kinematic_chain` follows.

    Args:
        parents: (J,) integers, each joint's parent, in any order. -1 marks a root. Model files mark joint 0 as
            the root in many ways, so it is one too if its entry is no joint, or leads back to it.

    >>> geomops.Skeleton([2**32 - 1, 0, 1, 1]).parents.tolist()
    [-1, 0, 1, 1]
    """

    parents: Tensor  # (J,) int64, with -1 at each root
    links: Tensor  # (J, 2) int32: (joint, parent) in breadth-first order, so siblings are neighbours
    levels: Tensor  # (depth + 1,) int32: where the links of each depth start, and then J

    def __init__(self, parents: Any) -> None:
        self._rebuild(parents=parents)

    def _sources(self) -> dict[str, Any]:
        return {"parents": self.parents}

    @builder
    def _rebuild(self, parents: Any) -> None:
        given = as_tensor(parents)
        check_integer("parents", given)
        check_shape("parents", given, "J")
        above = given.tolist()
        above[:1] = [_parent_of_first(above)]
        children: dict[int, list[int]] = {}
        for joint, parent in enumerate(above):
            if not -1 <= parent < len(given) or not len(given):
                raise ValueError(
                    f"parents gives joint {joint} the parent {parent}, but there are {len(given)} joints"
                )
            children.setdefault(parent, []).append(joint)
        order, levels, level = [], [0], [-1]
        while level := [child for joint in level for child in children.pop(joint, ())]:
            order += level
            levels.append(len(order))
        if children:
            raise ValueError(f"parents has a cycle: joint {min(children)} never leads to a root")
        links = [[joint, above[joint]] for joint in order]
        self._set(
            parents=torch.tensor(above, device=given.device),
            links=torch.tensor(links, dtype=torch.int32, device=given.device),
            levels=torch.tensor(levels, dtype=torch.int32, device=given.device),
        )


# Copying a skeleton to a GPU synchronises, so each is cached. No entry is freed, since a CUDA graph may read it.
_cache: dict[Hashable, Skeleton] = {}
_MOST_CACHED = 1024


def as_skeleton(skeleton: Any, device: torch.device) -> Skeleton:
    """A Skeleton as it is, or one on `device` from the parents."""
    return skeleton if isinstance(skeleton, Skeleton) else _from_parents(skeleton, device)


@builder
def _from_parents(parents: Any, device: torch.device) -> Skeleton:
    given = as_tensor(parents)
    check_integer("parents", given)
    check_shape("parents", given, "J")
    key = device, *given.tolist()
    skeleton = _cache.get(key) or Skeleton(given).to(device)
    # The tensors of a tracer or a transform have no signature, and must not outlive it.
    if len(_cache) < _MOST_CACHED and signature((skeleton.links,)):
        _cache[key] = skeleton
    return skeleton
