"""The derivatives that grid_sdf and sample_features share. Each is a weighted sum of nodes around a point."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from geomops._runtime import native
from geomops._runtime.layout import contiguous
from geomops._runtime.op import A, Op, Tensors

MOST_NODES_PER_AXIS = 2**24  # Beyond this, float32 cannot hold every node's index.


class Pass(NamedTuple):
    """What a backward kernel reads and writes, beside the op's arguments. It skips a result that is None."""

    upstream: Tensor
    directions: Tensor | None  # If given, each result is its derivative as the points move along these.
    out: Tensor | None
    grad_points: Tensor | None


class InterpolationOp(Op[A]):
    """Its `differentiable` arguments are the points, and the nodes' values. It also takes `cubic`."""

    batched = ("points", "index")

    def pull_back(self, a: A, arrays: Pass, *, by_nodes: bool, linear_part: bool) -> Tensor | None:
        """Runs the backward kernel, and returns the gradient by the nodes if `by_nodes` asks for it.

        `linear_part` leaves out any term of the op that does not depend on the nodes.
        """
        raise NotImplementedError

    def run_backward_kernel(
        self, a: Any, inputs: Tensors, arrays: Pass, grad_nodes: Tensor | None, channel_stride: int = 0
    ) -> None:
        kernel = f"{self.name}_backward"
        avoids_atomics = a.points.is_cuda and torch.are_deterministic_algorithms_enabled()
        if grad_nodes is None or not avoids_atomics or arrays.upstream.numel() == 0:
            native.run_native(kernel, *inputs, *arrays, grad_nodes, None, None)
            return
        count, ndim = a.points.shape[:-1].numel(), a.points.shape[-1]
        weights = a.points.new_empty((count, (4 if a.cubic else 2) ** ndim))
        nodes = torch.empty_like(weights, dtype=torch.int64)
        native.run_native(kernel, *inputs, *arrays, grad_nodes, nodes, weights)
        nodes, order = nodes.view(-1).sort(stable=True)
        upstream = arrays.upstream.view(count, -1)
        native.run_cuda("sum_sorted_terms", weights, nodes, order, upstream, channel_stride, grad_nodes)

    def backward(self, a: Any, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        (upstream,), (needs_points, needs_nodes) = gradients, needs
        arrays = _new_pass(a.points, upstream, None, needs_points=needs_points, needs_out=False)
        return arrays.grad_points, self.pull_back(a, arrays, by_nodes=needs_nodes, linear_part=False)

    def second_backward(
        self, a: Any, results: Tensors, gradients: Tensors, directions: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        (upstream,), (along_points, along_nodes), (_, nodes) = gradients, directions, self.differentiable
        needs_points, needs_nodes, needs_upstream = needs
        by_points = by_nodes = by_upstream = None
        if along_points is not None:
            arrays = _new_pass(
                a.points, upstream, along_points, needs_points=needs_points, needs_out=needs_upstream
            )
            by_nodes = self.pull_back(a, arrays, by_nodes=needs_nodes, linear_part=False)
            by_points, by_upstream = arrays.grad_points, arrays.out
        elif needs_nodes:
            by_nodes = self.new_gradient(nodes, getattr(a, nodes)).zero_()
        if along_nodes is not None and (needs_points or needs_upstream):
            # The op is linear in the nodes, so a direction of theirs is looked up as they are.
            arrays = _new_pass(a.points, upstream, None, needs_points=needs_points, needs_out=needs_upstream)
            self.pull_back(a._replace(**{nodes: along_nodes}), arrays, by_nodes=False, linear_part=True)
            by_points, by_upstream = _add(by_points, arrays.grad_points), _add(by_upstream, arrays.out)
        return by_points, by_nodes, by_upstream


def _new_pass(
    points: Tensor, upstream: Tensor, directions: Tensor | None, *, needs_points: bool, needs_out: bool
) -> Pass:
    dense_upstream, dense_directions = contiguous(upstream, directions)
    out = torch.empty_like(dense_upstream) if needs_out else None
    grad_points = torch.empty_like(points, memory_format=torch.contiguous_format) if needs_points else None
    return Pass(dense_upstream, dense_directions, out, grad_points)


def _add(total: Tensor | None, term: Any) -> Tensor | None:
    return term if total is None else total.add_(term)
