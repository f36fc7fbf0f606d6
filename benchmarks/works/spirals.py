import functools

import torch
from torch.nn import functional

import geomops
from benchmarks.work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes

# Batch, vertices, channels in and out, and the target of both passes.
SHAPES = [
    (32, 5000, 32, 32, 4.5),
    (32, 5000, 64, 64, 3),
    (32, 5000, 32, 3, 15),
    (32, 5000, 3, 32, 2.5),
    (1, 7000, 64, 128, 1.5),
    (32, 778, 256, 256, 1.3),
]
PEERS = "eager", "compiled"


def gather_then_linear(indices, x, weight, bias):
    return functional.linear(x.index_select(1, indices.view(-1)).view(len(x), len(indices), -1), weight, bias)


def convolution(setting, batch, count, channels, out_channels, dtype):
    mesh = setting.mesh_of(count)
    indices = geomops.spiral_indices(mesh.vertices, mesh.faces, 9, order="spiralnet++").to(setting.device)
    spirals, plain = geomops.Spirals(indices), functools.partial(gather_then_linear, indices)
    shapes = (setting.size(batch, 2), len(indices), channels), (out_channels, 9 * channels), (out_channels,)
    x, weight, bias = (setting.normal(*shape, dtype=dtype) for shape in shapes)
    prepare = {
        OURS: lambda: lambda x, weight, bias: geomops.spiral_conv(x, spirals, weight, bias),
        "eager": lambda: plain,
        "compiled": lambda: compiled(lambda *inputs: plain(*inputs)),
    }
    moved, flops = nbytes(x) * (1 + out_channels / channels), 2 * x[..., 0].numel() * weight.numel()
    return Problem(
        [x, weight, bias],
        prepare,
        ((moved, flops), (moved + nbytes(x), 2 * flops)),
        tolerance=1e-4 if dtype == torch.float32 else 3e-2,
    )


def plain_autoencoder(spirals, down, up):
    """SpiralNet++'s way: gather and Linear, and pooling by gather and scatter."""

    down, up = (
        [(*matrix.indices().clone(), matrix.values().clone(), matrix.shape[0]) for matrix in side]
        for side in (down, up)
    )

    def pool(x, matrix):
        rows, columns, values, count = matrix
        terms = x.index_select(1, columns) * values[:, None]
        return x.new_zeros(len(x), count, x.shape[2]).index_add(1, rows, terms)

    def run(x, *parameters):
        layers = iter(zip(parameters[::2], parameters[1::2], strict=True))
        for indices, matrix in zip(spirals, down, strict=True):
            x = pool(functional.elu(gather_then_linear(indices, x, *next(layers))), matrix)
        x = functional.linear(functional.linear(x.flatten(1), *next(layers)), *next(layers)).view(x.shape)
        for indices, matrix in zip(spirals[::-1], up[::-1], strict=True):
            x = functional.elu(gather_then_linear(indices, pool(x, matrix), *next(layers)))
        return gather_then_linear(spirals[0], x, *next(layers))

    return run


def autoencoder(setting):
    mesh, levels = setting.mesh_near(13_000), setting.size(4, 1)
    # A mesh cut to size falls into pieces, which cannot be decimated.
    factor = max(len(mesh.vertices) / setting.size(5000, 100), 1.1)
    template = geomops.mesh_hierarchy(mesh.vertices, mesh.faces, [factor])
    hierarchy = geomops.mesh_hierarchy(template.vertices[1], template.faces[1], [4] * levels)
    parts = [
        [x.to(setting.device) for x in part]
        for part in (hierarchy.spirals(order="spiralnet++"), hierarchy.down, hierarchy.up)
    ]
    model = geomops.nn.MeshAutoencoder(3, [32, 32, 32, 64][:levels], 8, *parts).to(setting.device)
    names, parameters = zip(*model.named_parameters(), strict=True)
    x = setting.normal(setting.size(32, 2), len(hierarchy.vertices[0]), 3)
    plain = plain_autoencoder(*parts)

    def ours(*values):
        return torch.func.functional_call(model, dict(zip(names, values, strict=True)), x)

    def with_loss(function):
        return lambda *values: functional.mse_loss(function(*values), x)

    prepare = {
        OURS: lambda: with_loss(ours),
        "eager": lambda: with_loss(functools.partial(plain, x)),
        "compiled": lambda: compiled(with_loss(functools.partial(plain, x))),
    }
    return Problem(list(parameters), prepare, tolerance=1e-3)


def works(setting):
    dtypes = (torch.float32, torch.bfloat16) if setting.device == "cuda" else (torch.float32,)
    for batch, count, channels, out_channels, target in SHAPES[: setting.size(None, 1)]:
        for dtype in dtypes:
            name = f"{batch} × {count:,}, {channels} → {out_channels}" + (
                "" if dtype == torch.float32 else ", bfloat16"
            )
            setup = functools.partial(convolution, setting, batch, count, channels, out_channels, dtype)
            yield Work(
                "spiral_conv",
                name,
                PEERS,
                {FORWARD: 1, BOTH: target},
                setup,
                setting.mesh_near(count).name,
                small=True,
            )
    peers, name = PEERS[: setting.size(2, 1)], setting.mesh_near(13_000).name
    yield Work(
        "MeshAutoencoder", "a step on 32 × 5,000", peers, {BOTH: 4}, lambda: autoencoder(setting), name
    )
