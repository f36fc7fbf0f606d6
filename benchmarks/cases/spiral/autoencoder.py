import torch
from torch.nn import functional

import geomops
from benchmarks.case import Problem, case, plain

from .convolution import gather_then_linear

LEFT_OUT = {
    "only a container": "MeshHierarchy",
    "built once, and compared with libigl in the tests": "mesh_hierarchy",
}
STEP = [(32, 5000, 4)]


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


@case(
    "MeshAutoencoder",
    "a step on {} × {}, {} levels",
    tiny=(1, 100, 1),
    sizes=STEP,
    odd=(7, 2345, 3),
    more=[(8, 45_000, 4)],
    gpu=STEP,
)
def step(setting, batch, count, levels):
    # A mesh cut to size falls into pieces, which cannot be decimated, so a larger one is reduced.
    mesh = setting.mesh_near(count if count < 3000 else 2 * count)
    template = geomops.mesh_hierarchy(*mesh, [max(len(mesh.vertices) / count, 1.1)])
    hierarchy = geomops.mesh_hierarchy(template.vertices[1], template.faces[1], [4] * levels)
    spirals, down, up = (
        [x.to(setting.device) for x in part]
        for part in (hierarchy.spirals(order="spiralnet++"), hierarchy.down, hierarchy.up)
    )
    model = geomops.nn.MeshAutoencoder(3, [32, 32, 32, 64][:levels], 8, spirals, down, up)
    parameters = list(model.to(setting.device, setting.dtype).parameters())
    formula = plain_autoencoder(spirals, *([setting.put(matrix) for matrix in side] for side in (down, up)))
    x = setting.put(torch.randn(batch, len(hierarchy.vertices[0]), 3))
    peers = plain(lambda: functional.mse_loss(formula(x, *parameters), x), costly=True)
    return Problem([], lambda: functional.mse_loss(model(x), x), peers, parameters=parameters)
