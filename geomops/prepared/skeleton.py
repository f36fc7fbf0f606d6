"""The tree of a kinematic chain."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import as_tensor, check_integer, check_shape
from .base import Prepared, builder


class Skeleton(Prepared):
    """Each joint's parent, in any order. Joint 0 is the root, whatever its entry; -1 marks further roots."""

    parents: Tensor  # (J,) int64, with -1 at each root
    links: Tensor  # (J, 2) int32: (joint, parent), with parents first

    def __init__(self, parents: Any) -> None:
        self._rebuild(parents=parents)

    def _sources(self) -> dict[str, Any]:
        return {"parents": self.parents}

    @builder
    def _rebuild(self, parents: Any) -> None:
        given = as_tensor(parents)
        check_integer("parents", given)
        check_shape("parents", given, "J")
        above, order = [-1, *given.tolist()[1:]], [-1]
        children: dict[int, list[int]] = {}
        for joint, parent in enumerate(above):
            if not -1 <= parent < len(given) or not len(given):
                raise ValueError(
                    f"parents gives joint {joint} the parent {parent}, but there are {len(given)} joints"
                )
            children.setdefault(parent, []).append(joint)
        for joint in order:
            order.extend(children.pop(joint, ()))
        if children:
            raise ValueError(f"parents has a cycle: joint {min(children)} never leads to a root")
        links = [[joint, above[joint]] for joint in order[1:]]
        self._set(
            parents=torch.tensor(above, device=given.device),
            links=torch.tensor(links, dtype=torch.int32, device=given.device),
        )
