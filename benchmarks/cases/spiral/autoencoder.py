import copy

import torch
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import geomops
from benchmarks.case import FORWARD, Peer, Problem, case, plain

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


def autoencoders(setting, count, levels):
    """Our model, the same in PyTorch as a function of x and the parameters, and the template's vertices."""
    # A mesh cut to size falls into pieces, which cannot be decimated, so a larger one is reduced.
    mesh = setting.mesh_near(count if count < 3000 else 2 * count)
    template = geomops.mesh_hierarchy(*mesh, [max(len(mesh.vertices) / count, 1.1)])
    hierarchy = geomops.mesh_hierarchy(template.vertices[1], template.faces[1], [4] * levels)
    spirals, down, up = (
        [x.to(setting.device) for x in part]
        for part in (hierarchy.spirals(order="spiralnet++"), hierarchy.down, hierarchy.up)
    )
    model = geomops.nn.MeshAutoencoder(3, [32, 32, 32, 64][:levels], 8, spirals, down, up)
    formula = plain_autoencoder(spirals, *([setting.put(matrix) for matrix in side] for side in (down, up)))
    return model.to(setting.device, setting.dtype), formula, hierarchy.vertices[0]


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
    model, formula, template = autoencoders(setting, count, levels)
    parameters = list(model.parameters())
    x = setting.put(torch.randn(batch, len(template), 3))
    peers = plain(lambda: functional.mse_loss(formula(x, *parameters), x), costly=True)
    return Problem([], lambda: functional.mse_loss(model(x), x), peers, parameters=parameters)


def train(loss_of, parameters, shapes, batch):
    """One epoch, as both sides run it. Returns the loss of each step."""
    order = torch.Generator().manual_seed(0)
    loader = DataLoader(TensorDataset(shapes), batch, shuffle=True, generator=order)
    optimizer, losses = torch.optim.Adam(parameters, 1e-3, fused=True), []
    for (x,) in loader:
        loss = loss_of(x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@case(
    "job: an epoch of the spiral autoencoder",
    "{} meshes of {} vertices, batch {}, {} levels",
    tiny=(4, 100, 2, 1),
    sizes=[(96, 5000, 32, 4)],
    more=[(1024, 5000, 32, 4), (256, 778, 16, 3)],
    passes=(FORWARD,),
)
def epoch(setting, meshes, count, batch, levels):
    """SpiralNet++'s model, with a shuffling DataLoader and Adam. Every epoch starts from the same weights."""
    model, formula, template = autoencoders(setting, count, levels)
    start, weights = copy.deepcopy(model.state_dict()), [x.detach().clone() for x in model.parameters()]
    shapes = (template @ torch.randn(meshes, 3, 3).to(template) / template.std()).sin()

    def ours(shapes):
        model.load_state_dict(start)
        return train(lambda x: functional.mse_loss(model(x), x), model.parameters(), shapes, batch)

    def loss_of(x, *parameters):
        return functional.mse_loss(formula(x, *parameters), x)

    def peer(loss_of):
        def run(shapes):
            parameters = [x.clone().requires_grad_() for x in weights]
            return train(lambda x: loss_of(x, *parameters), parameters, shapes, batch)

        return run

    compiled = Peer(lambda: peer(torch.compile(loss_of, dynamic=False)), compiled=True, costly=True)
    return Problem([shapes], ours, {"eager": peer(loss_of), "compiled": compiled}, tolerance=1e-3)
