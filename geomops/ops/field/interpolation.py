"""The derivatives that grid_sdf and sample_features share. Each weighs the nodes around its points."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous, new_tensor
from geomops._runtime.op import A, Op, Tensors

MOST_NODES_PER_AXIS = 2**24  # float32 counts no further.


class Pass(NamedTuple):
    """What a backward kernel reads and writes, beside the op's arguments. It skips a result that is None."""

    upstream: Tensor
    directions: Tensor | None  # With these, every result is its derivative along them, by the points.
    out: Tensor | None
    grad_points: Tensor | None


class InterpolationOp(Op[A]):
    """Its `differentiable` arguments are the points, and the nodes' values. It also takes `cubic`."""

    batched = ("points", "index")

    def pull_back(self, a: A, arrays: Pass, by_nodes: bool, *, only_nodes: bool = False) -> Tensor | None:
        """Runs the backward kernel, and returns the gradient by the nodes if that is wanted.

        `only_nodes` leaves out any term that does not depend on the nodes.
        """
        raise NotImplementedError

    def run_backward_kernel(
        self, a: Any, inputs: Tensors, arrays: Pass, sums: Tensor | None, channel_stride: int = 0
    ) -> None:
        kernel = f"{self.name}_backward"
        avoids_atomics = a.points.is_cuda and torch.are_deterministic_algorithms_enabled()
        if sums is None or not avoids_atomics or arrays.upstream.numel() == 0:
            native.run_native(kernel, *inputs, *arrays, sums, None, None)
        else:
            count, ndim = a.points.shape[:-1].numel(), a.points.shape[-1]
            weights = a.points.new_empty((count, (4 if a.cubic else 2) ** ndim))
            nodes = torch.empty_like(weights, dtype=torch.int64)
            native.run_native(kernel, *inputs, *arrays, sums, nodes, weights)
            in_order = nodes.view(-1).sort(stable=True)
            upstream = arrays.upstream.view(count, -1)
            native.run_cuda("sum_sorted_terms", weights, *in_order, upstream, channel_stride, sums)

    def _gradients(
        self,
        a: Any,
        upstream: Tensor,
        directions: Tensor | None,
        needs: Sequence[bool],
        only_nodes: bool = False,
    ) -> Tensors:
        """By the points, the nodes and the upstream gradient."""
        upstream, directions = contiguous(upstream, directions)
        arrays = Pass(
            upstream=upstream,
            directions=directions,
            out=new_tensor(upstream, upstream.shape, upstream.dtype) if needs[2] else None,
            grad_points=new_tensor(upstream, a.points.shape, a.points.dtype) if needs[0] else None,
        )
        return arrays.grad_points, self.pull_back(a, arrays, needs[1], only_nodes=only_nodes), arrays.out

    def backward(self, a: A, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        return self._gradients(a, gradients[0], None, (*needs, False))[:2]

    def second_backward(
        self, a: Any, results: Tensors, gradients: Tensors, directions: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        (upstream,), (along_points, along_nodes), nodes = gradients, directions, self.differentiable[1]
        by_points = by_nodes = by_upstream = None
        if along_points is not None:
            by_points, by_nodes, by_upstream = self._gradients(a, upstream, along_points, needs)
        elif needs[1]:
            by_nodes = self.new_gradient(nodes, getattr(a, nodes)).zero_()
        if along_nodes is not None and (needs[0] or needs[2]):
            # The op is linear in the nodes, so a direction of theirs is looked up as they are.
            slopes, _, values = self._gradients(
                a._replace(**{nodes: along_nodes}),
                upstream,
                None,
                (needs[0], False, needs[2]),
                only_nodes=True,
            )
            by_points = slopes if by_points is None else by_points.add_(slopes)
            by_upstream = values if by_upstream is None else by_upstream.add_(values)
        return by_points, by_nodes, by_upstream
