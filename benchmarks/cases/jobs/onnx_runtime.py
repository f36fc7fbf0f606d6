"""Ours in ONNX Runtime, beside the usual formula exported in the same way."""

import functools

import pytest
import torch
from torch.nn import functional

import geomops
from benchmarks.case import FORWARD, Problem, case, library

LEFT_OUT = {"runs the same formulas as an ONNX model": "standalone"}
onnx_case = functools.partial(case, passes=(FORWARD,), variants=())


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def in_onnx_runtime(function, inputs):
    """Exported with a dynamic batch, which torch traces only from a size of two on."""
    import onnxruntime

    examples = tuple(torch.cat([x[:1], x[:1]]) for x in inputs)
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
    model = torch.onnx.export(Function(function).eval(), examples, dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spun on after one model's run would slow the other's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.model_proto.SerializeToString(), options)
    names = [given.name for given in session.get_inputs()]
    return lambda *x: torch.from_numpy(
        session.run(None, {n: v.numpy() for n, v in zip(names, x, strict=True)})[0]
    )


def exported(inputs, ours, **usual):
    pytest.importorskip("onnxruntime")
    peers = {name: library(in_onnx_runtime, formula, inputs) for name, formula in usual.items()}
    return Problem(inputs, in_onnx_runtime(ours, inputs), peers)


@onnx_case("job: ONNX soft_argmax", tiny=(1, 2, 4, 3), sizes=[(8, 17, 64, 48)], more=[(1, 17, 64, 48)])
def soft_argmax(setting, *shape):
    def marginals(logits):
        p = logits.flatten(2).softmax(-1).view(logits.shape)
        x, y = p.sum(2) @ torch.arange(shape[3]).float(), p.sum(3) @ torch.arange(shape[2]).float()
        return torch.stack([x, y], dim=-1)

    def weighted(logits):
        p = logits.flatten(2).softmax(-1)
        y, x = torch.meshgrid(torch.arange(shape[2]).float(), torch.arange(shape[3]).float(), indexing="ij")
        return torch.stack([(p * x.flatten()).sum(-1), (p * y.flatten()).sum(-1)], dim=-1)

    ours = functools.partial(geomops.soft_argmax, ndim=2)
    return exported([3 * torch.randn(shape)], ours, marginals=marginals, weighted=weighted)


@onnx_case("job: ONNX laplacian", "{} × {} vertices", tiny=(1, 12), sizes=[(8, 13_000)], more=[(1, 13_000)])
def laplacian(setting, batch, count):
    topology, vertices = setting.batch_of(batch, count)
    pairs = torch.cat([topology.edges, topology.edges.flip(1)]).long()
    rows, columns = pairs[pairs[:, 0].argsort()].T.contiguous()
    degrees = rows.bincount(minlength=vertices.shape[1]).float()[:, None]

    # index_add is faster than this, but its sums are wrong now and then on more than one thread.
    def scatter(x):
        neighbors = x.index_select(1, columns)
        sums = torch.zeros_like(x).scatter_add(1, rows[:, None].expand_as(neighbors), neighbors)
        return (x * degrees - sums) / degrees.clamp_min(1)

    return exported(
        [torch.randn_like(vertices)], lambda x: geomops.laplacian(x, topology), scatter_add=scatter
    )


@onnx_case(
    "job: ONNX spiral_conv",
    "{} × {}, {} channels",
    tiny=(1, 12, 4),
    sizes=[(8, 5000, 32)],
    more=[(1, 5000, 32)],
)
def spiral_conv(setting, batch, count, channels):
    indices = geomops.spiral_indices(*setting.mesh_of(count), 9, order="spiralnet++")
    spirals, weight, bias = (
        geomops.Spirals(indices),
        torch.randn(channels, 9 * channels),
        torch.randn(channels),
    )

    def gather(x):
        return functional.linear(
            x.index_select(1, indices.view(-1)).view(x.shape[0], len(indices), -1), weight, bias
        )

    x = torch.randn(batch, len(indices), channels)
    return exported([x], lambda x: geomops.spiral_conv(x, spirals, weight, bias), gather=gather)


@onnx_case("job: ONNX grid_sdf", "{} points in {}³", tiny=(5, 4), sizes=[(100_000, 64)])
def grid_sdf(setting, count, side):
    grid, values = geomops.Grid(-1, 1, (side,) * 3), torch.randn(side, side, side)
    volume = values.permute(2, 1, 0).contiguous()[None, None]

    def sampled(points):
        found = functional.grid_sample(volume, points[None, None], padding_mode="border", align_corners=True)
        return found[0, 0, 0] + (points - points.clamp(-1, 1)).norm(dim=-1)

    points = 2 * torch.rand(1, count, 3) - 1
    return exported([points], lambda p: geomops.grid_sdf(p, values, grid), grid_sample=sampled)


@onnx_case(
    "job: ONNX sample_features",
    "{} points in {} × {}²",
    tiny=(5, 2, 4),
    sizes=[(20_000, 32, 128)],
    more=[(20_000, 3, 256), (500, 256, 64)],
)
def sample_features(setting, count, channels, side):
    def sampled(features, points):
        found = functional.grid_sample(features, points[:, None], padding_mode="border", align_corners=False)
        return found[:, :, 0].mT

    inputs = [torch.randn(1, channels, side, side), 2 * torch.rand(1, count, 2) - 1]
    return exported(inputs, functools.partial(geomops.sample_features, coords="centers"), grid_sample=sampled)


@onnx_case("job: ONNX gaussian_field", "{} points, {} Gaussians", tiny=(5, 2), sizes=[(10_000, 256)])
def gaussian_field(setting, count, gaussians):
    means, roots = torch.randn(gaussians, 3), torch.randn(gaussians, 3, 3)
    covariances = roots @ roots.mT + torch.eye(3)
    precisions = covariances.inverse()

    def summed(points):
        offsets = points[:, None] - means[:, None]
        return torch.exp(((offsets @ precisions) * offsets).sum(-1) / -2).sum(1)

    points = torch.randn(1, count, 3)
    return exported(
        [points], lambda p: geomops.gaussian_field(p, means, covariances=covariances), matmul=summed
    )


@onnx_case(
    "job: ONNX skin",
    "{} × {} vertices, {} joints",
    tiny=(1, 12, 4),
    sizes=[(8, 6890, 24)],
    more=[(1, 6890, 24)],
)
def skin(setting, batch, count, joints):
    weights = torch.zeros(count, joints).scatter(1, torch.rand(count, joints).topk(4).indices, 0.25)
    sparse = geomops.SparseMatrix(weights)

    def blended(vertices, transforms):
        matrices = (weights @ transforms[:, :, :3].flatten(2)).unflatten(2, (3, 4))
        return (matrices[..., :3] @ vertices[..., None])[..., 0] + matrices[..., 3]

    inputs = [torch.randn(batch, count, 3), torch.randn(batch, joints, 4, 4)]
    return exported(inputs, lambda v, t: geomops.skin(v, t, sparse), matmul=blended)
