"""Small inputs of every kind on one device, for calling the public names as a user would."""

import zlib

import pytest
import torch
from torch import Tensor

import geomops
from geomops.shapes import blob

VERTICES, FACES = blob(1)
NUM_VERTICES, PARENTS = len(VERTICES), [-1, 0, 1, 1]
GRID = geomops.Grid(-1.5, 1.5, (9, 8, 7))


def body_model():
    return geomops.nn.BodyModel(
        v_template=VERTICES,
        shapedirs=0.1 * torch.randn(NUM_VERTICES, 3, 5),
        posedirs=0.1 * torch.randn(NUM_VERTICES, 3, 27),
        J_regressor=torch.randn(4, NUM_VERTICES).softmax(1),
        parents=PARENTS,
        weights=torch.randn(NUM_VERTICES, 4).softmax(1),
        faces=FACES,
    )


def spiral_lists():
    return geomops.spiral_indices(VERTICES, FACES, 4, order="nearest")


def autoencoder():
    levels = geomops.mesh_hierarchy(VERTICES, FACES, factors=(2,))
    return geomops.nn.MeshAutoencoder(3, [4], 2, levels.spirals(4, order="nearest"), levels.down, levels.up)


def solver(topology, **options):
    pytest.importorskip("qdldl")
    return geomops.LaplacianSolver(topology, 2.0, fixed=[0, 5], **options)


def editor():
    pytest.importorskip("qdldl")
    return geomops.LaplacianEditor(VERTICES, FACES, [0, 3, 5])


def rotations():
    return geomops.axis_angle_to_matrix(torch.randn(2, 4, 3))


def samples():
    return torch.randn(20, 6, 3).cumsum(1)


# The inputs that gradients are taken by.
VARIABLES = {
    "vertices": VERTICES.clone,
    "poses": lambda: VERTICES + 0.03 * torch.randn(2, NUM_VERTICES, 3),
    "points": lambda: 0.7 * torch.randn(2, 11, 3),
    "centre": lambda: 0.1 * torch.randn(1, 3),
    "logits": lambda: torch.randn(2, 5, 7),
    "centers": lambda: torch.rand(2, 2),
    "betas": lambda: 1 + torch.rand(2),
    "volume": lambda: GRID.points().norm(dim=-1) - 0.9,
    "means": lambda: torch.randn(5, 3),
    "scales": lambda: 0.5 + torch.rand(5, 3),
    "many_points": lambda: torch.rand(70_000, 3),
    "many_means": lambda: torch.rand(600, 3),
    "many_scales": lambda: 0.005 + 0.01 * torch.rand(600, 3),
    "quaternions": lambda: torch.randn(5, 4),
    "amplitudes": lambda: torch.randn(5),
    "kernel": lambda: torch.randn(5, 4 * 3),
    "depthwise_kernel": lambda: torch.randn(3, 4),
    "bias": lambda: torch.randn(5),
    "pose": lambda: torch.randn(2, 4, 3),
    "rotations": rotations,
    "joints": lambda: torch.randn(4, 3),
    "transforms": lambda: geomops.kinematic_chain(rotations(), torch.randn(4, 3), PARENTS)[1],
    "skin_weights": lambda: torch.randn(NUM_VERTICES, 4).softmax(1),
    "shape": lambda: torch.randn(2, 5),
    "translation": lambda: torch.randn(2, 3),
    "sequence": lambda: samples()[:8],
}
CONSTANTS = {
    "rest": VERTICES.clone,
    "faces": FACES.clone,
    "topology": lambda: geomops.Topology(FACES),
    "sdf": lambda: geomops.MeshSDF(VERTICES, FACES),
    "pack": lambda: geomops.MeshSDF.pack([(VERTICES, FACES), geomops.icosphere(0)]),
    "mesh_index": lambda: torch.tensor([1, 0]),
    "laplacian": lambda: geomops.LaplacianMatrix(geomops.Topology(FACES)),
    "solver": lambda: solver(geomops.Topology(FACES)),
    "editor": editor,
    "tree": lambda: geomops.PointTree(VERTICES),
    "lengths": lambda: torch.tensor([30, NUM_VERTICES]),
    "matrix": lambda: geomops.SparseMatrix(torch.randn(9, NUM_VERTICES).relu()),
    "dense_matrix": lambda: torch.randn(9, NUM_VERTICES).relu(),
    "lists": spiral_lists,
    "spirals": lambda: geomops.Spirals(spiral_lists()),
    "skeleton": lambda: geomops.Skeleton(PARENTS),
    "samples": samples,
    "mask": lambda: torch.arange(6).view(6, 1) > 1,
    "pca": lambda: geomops.PCA.fit(samples(), 3),
    "bilinear": lambda: geomops.BilinearModel.fit([samples()], 8, 3, 2),
    "body": body_model,
    "keypoints": lambda: body_model().keypoints(torch.randn(3, NUM_VERTICES).relu()),
    "autoencoder": autoencoder,
    "pool": lambda: geomops.nn.MeshPool(torch.randn(9, NUM_VERTICES).relu().to_sparse()),
    "conv": lambda: geomops.nn.SpiralConv(3, 5, spiral_lists(), activation="elu"),
    "separable_conv": lambda: geomops.nn.SeparableSpiralConv(3, 5, spiral_lists()),
    "soft_argmax": lambda: geomops.nn.SoftArgmax(2, beta=2.0, learn_beta=True),
}


class Scene:
    """Each input is an attribute. It is built on the CPU on first use, and moved unless it is `left_behind`."""

    def __init__(self, device, folder, left_behind=None):
        self.device, self.folder, self.left_behind = device, folder, left_behind
        self.used = {}

    def __getattr__(self, name):
        if name not in self.used:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(zlib.crc32(name.encode()))
                value = (VARIABLES | CONSTANTS)[name]().to("cpu" if name == self.left_behind else self.device)
            self.used[name] = value.requires_grad_() if name in VARIABLES else value
        return self.used[name]

    def leaves(self):
        """The variables and parameters in use."""
        modules = [x for x in self.used.values() if isinstance(x, torch.nn.Module)]
        tensors = [x for x in self.used.values() if isinstance(x, Tensor)]
        return [
            x for x in (*tensors, *(x for module in modules for x in module.parameters())) if x.requires_grad
        ]
