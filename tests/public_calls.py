"""A call of every public name. Each row is a function of a `Scene`, named "public name" or "public name-variant"."""

import copy
import pickle

import pytest
import torch

import geomops
from geomops import nn

from .scene import GRID, PARENTS, solver

# These never wait for the GPU.
STEPS = {
    "soft_argmax": lambda s: geomops.soft_argmax(s.logits, 2, beta=s.betas),
    "soft_argmax-host-beta": lambda s: geomops.soft_argmax(s.logits, 2, beta=torch.tensor(2.0)),
    "soft_argmax-grid": lambda s: geomops.soft_argmax(s.volume, 3, coords=GRID, debias=True, window=3),
    "SoftArgmax": lambda s: s.soft_argmax(s.logits),
    "heatmap_moments": lambda s: geomops.heatmap_moments(s.logits, 2),
    "heatmap_confidence": lambda s: geomops.heatmap_confidence(s.logits, s.centers, 2.0, coords="centers"),
    "heatmap_divergence": lambda s: geomops.heatmap_divergence(s.logits, s.centers, 1.5, coords="centers"),
    "laplacian": lambda s: geomops.laplacian(s.poses, s.topology, weights="cotangent", vertices=s.vertices),
    "laplacian_loss": lambda s: geomops.laplacian_loss(s.poses, s.topology, target=s.vertices),
    "laplacian_smooth": lambda s: geomops.laplacian_smooth(s.poses, s.topology, iterations=2),
    "taubin_smooth": lambda s: geomops.taubin_smooth(s.poses, s.topology, iterations=1, weights="cotangent"),
    "LaplacianMatrix": lambda s: (s.laplacian(s.poses), s.laplacian.loss(s.poses, target=s.vertices)),
    "LaplacianSolver": lambda s: (s.solver(s.poses), s.solver.inverse(s.poses)),
    "LaplacianEditor": lambda s: s.editor(s.points[:, :3], rigid_iterations=1),
    "sparse_product": lambda s: geomops.sparse_product(s.poses, s.matrix),
    "MeshPool": lambda s: s.pool(s.poses),
    "face_areas": lambda s: geomops.face_areas(s.poses, s.topology),
    "face_normals": lambda s: geomops.face_normals(s.poses, s.topology),
    "vertex_areas": lambda s: geomops.vertex_areas(s.poses, s.topology),
    "vertex_normals": lambda s: geomops.vertex_normals(s.poses, s.topology),
    "edge_length_loss": lambda s: geomops.edge_length_loss(s.poses, s.topology, target_length=0.3),
    "edge_length_loss-host-length": lambda s: geomops.edge_length_loss(
        s.poses, s.topology, target_length=torch.tensor(0.3)
    ),
    "normal_consistency_loss": lambda s: geomops.normal_consistency_loss(s.poses, s.topology),
    "sample_surface": lambda s: error_of_samples(s, geomops.sample_surface(s.vertices, s.topology, 9)),
    "sample_surface-generator": lambda s: error_of_samples(
        s, geomops.sample_surface(s.vertices, s.topology, 9, generator=torch.Generator(s.device))
    ),
    "spiral_conv": lambda s: geomops.spiral_conv(s.poses, s.spirals, s.kernel, s.bias, activation="elu"),
    "spiral_depthwise_conv": lambda s: geomops.spiral_depthwise_conv(s.poses, s.spirals, s.depthwise_kernel),
    "SpiralConv": lambda s: s.conv(s.poses),
    "SeparableSpiralConv": lambda s: s.separable_conv(s.poses),
    "MeshAutoencoder": lambda s: s.autoencoder(s.poses),
    "MeshSDF": lambda s: (s.sdf(s.points), s.sdf.closest(s.points).point, s.sdf.winding_number(s.points)),
    "MeshSDF-update": lambda s: s.sdf.update(s.poses)(s.points),
    "MeshSDF-pack": lambda s: s.pack(s.points, mesh_index=s.mesh_index),
    "MeshSDF-pack-list": lambda s: s.pack(s.points, mesh_index=[1, 0]),
    "MeshSDF-cast_rays": lambda s: s.sdf.cast_rays(s.centre, s.points),
    "nearest_points": lambda s: geomops.nearest_points(s.points, s.poses, 3, lengths=s.lengths),
    "chamfer_distance": lambda s: geomops.chamfer_distance(s.points, s.poses, b_lengths=s.lengths),
    "farthest_points": lambda s: geomops.farthest_points(s.poses, 5, lengths=s.lengths),
    "PointTree": lambda s: (
        geomops.nearest_points(s.points, s.tree),
        geomops.chamfer_distance(s.tree, s.points),
    ),
    "interpolate_on_surface": lambda s: geomops.interpolate_on_surface(
        s.poses, s.topology, s.sdf.closest(s.points)
    ),
    "sample_features": lambda s: geomops.sample_features(s.logits, s.centers, coords="unit"),
    "Grid": lambda s: (GRID.to(s.device).points(), GRID.axes(device=s.device)),
    "grid_sdf": lambda s: geomops.grid_sdf(s.points, s.volume, GRID, mode="cubic"),
    "gaussian_field": lambda s: geomops.gaussian_field(
        s.points, s.means, scales=s.scales, rotations=s.quaternions, weights=s.amplitudes
    ),
    "sample_grid": lambda s: geomops.sample_grid(s.sdf, GRID),
    "sample_grid-function": lambda s: geomops.sample_grid(ball(s), GRID, chunk_size=200, device=s.device),
    "axis_angle_to_matrix": lambda s: geomops.axis_angle_to_matrix(s.pose),
    "kinematic_chain": lambda s: geomops.kinematic_chain(s.rotations, s.joints, s.skeleton),
    "kinematic_chain-list": lambda s: geomops.kinematic_chain(s.rotations, s.joints, PARENTS),
    "skin": lambda s: geomops.skin(s.vertices, s.transforms, s.skin_weights),
    "BodyModel": lambda s: s.body(s.shape, s.pose.flatten(1), s.translation),
    "BodyModel-rotations": lambda s: s.body(s.shape, rotations=s.rotations, offsets=s.poses),
    "BodyModel-joints": lambda s: s.body.joints(s.shape, s.pose),
    "BodyKeypoints": lambda s: s.keypoints(s.shape, rotations=s.rotations, offsets=s.poses),
    "PCA": lambda s: s.pca.decode(s.pca.encode(s.sequence, whiten=True), whiten=True),
    "BilinearModel": lambda s: s.bilinear(s.sequence),
}

# These build something, or give a result whose size depends on the data.
BUILDS = {
    "icosphere": lambda s: geomops.icosphere(1, device=s.device),
    "Topology": lambda s: geomops.Topology.pack([geomops.Topology(s.faces), s.topology]).edges,
    "Topology-from_edges": lambda s: geomops.laplacian(
        s.poses, geomops.Topology.from_edges(s.topology.edges)
    ),
    "Topology-copies": lambda s: [geomops.laplacian(s.poses, x) for x in copies(s.topology)],
    "LaplacianMatrix-cotangent": lambda s: (
        geomops.LaplacianMatrix(s.topology, weights="cotangent", vertices=s.rest).to_sparse_csr().to_dense()
    ),
    "LaplacianSolver-build": lambda s: solver(s.topology, weights="cotangent", vertices=s.rest)(s.poses),
    "LaplacianSolver-copies": lambda s: [x(s.poses) for x in copies(s.solver)],
    "weld": lambda s: geomops.weld(s.vertices, s.faces, tolerance=0.5),
    "SparseMatrix": lambda s: geomops.SparseMatrix(s.dense_matrix.to_sparse_csr()).to_sparse_coo().to_dense(),
    "spiral_indices": lambda s: geomops.spiral_indices(s.rest, s.faces, 5, order="nearest"),
    "Spirals": lambda s: [
        geomops.spiral_conv(s.poses, x, s.kernel) for x in copies(geomops.Spirals(s.lists))
    ],
    "MeshAutoencoder-load": lambda s: reloaded_autoencoder(s)(s.poses),
    "PreparedModule": lambda s: Holder(s.topology, s.sdf).cpu().to(s.device)(s.poses),
    "MeshSDF-build": lambda s: geomops.MeshSDF(s.vertices, s.faces)(s.points),
    "MeshSDF-copies": lambda s: [x(s.points) for x in copies(s.sdf)],
    "mesh_sdf": lambda s: geomops.mesh_sdf(s.points, s.poses, s.faces),
    "closest_points": lambda s: geomops.closest_points(s.points, s.vertices, s.faces).point,
    "winding_number": lambda s: geomops.winding_number(s.points, s.vertices, s.faces[:-9]),
    "voxelize": lambda s: [geomops.voxelize(s.rest, s.faces, GRID, mode=x) for x in ("solid", "surface")],
    "make_watertight": lambda s: geomops.make_watertight(s.rest, s.faces, 5),
    "PointTree-build": lambda s: geomops.nearest_points(
        s.points, geomops.PointTree(s.poses, lengths=s.lengths)
    ),
    "PointTree-copies": lambda s: [geomops.nearest_points(s.points, x) for x in copies(s.tree)],
    "Grid-around": lambda s: geomops.Grid.around(s.rest, 6).points(),
    "sample_grid-host-grid": lambda s: geomops.sample_grid(s.sdf, geomops.Grid.around(s.rest.cpu(), 6)),
    "marching_cubes": lambda s: geomops.marching_cubes(s.volume, GRID),
    "extract_surface": lambda s: geomops.extract_surface(s.sdf, geomops.Grid.around(s.rest.cpu(), 9)),
    "marching_cubes-mask": lambda s: geomops.marching_cubes(
        (s.volume < 0).to(torch.int16), level=0.5, inside="above", close=True
    ),
    "extract_surface-coarse": lambda s: geomops.extract_surface(
        ball(s), geomops.Grid(-0.5, 1.5, (20, 19, 18), device=s.device), coarse=5, close=True
    ),
    "extract_surface-band": lambda s: geomops.extract_surface(
        ball(s), geomops.Grid(-1.5, 1.5, (20, 19, 18), device=s.device), lipschitz=2
    ),
    "Skeleton": lambda s: geomops.kinematic_chain(
        s.rotations, s.joints, geomops.Skeleton(torch.tensor(PARENTS, device=s.device))
    ),
    "BodyModel-keypoints": lambda s: s.body.keypoints(s.dense_matrix)(s.shape, s.pose),
    "BodyModel-copies": lambda s: [x(s.shape, s.pose.flatten(1)) for x in copies(s.body)],
    "PCA-fit": lambda s: geomops.PCA.fit(s.samples, 3, standardize=True).state_dict(),
    "PCA-fit_batches": lambda s: geomops.PCA.fit_batches(s.samples.split(7), 3)(s.sequence),
    "PCA-from_state_dict": lambda s: geomops.PCA.from_state_dict(s.pca.state_dict())(s.sequence),
    "PCA-mask": lambda s: s.pca.encode(s.sequence, mask=s.mask),
    "BilinearModel-fit": lambda s: geomops.BilinearModel.fit([s.samples], 8, 3, 2)(s.sequence),
    "dct_basis": lambda s: geomops.dct_basis(8, 3, device=s.device),
    "trajectory_basis": lambda s: geomops.trajectory_basis([s.samples], 8, 3).abs(),
}

# These take tensors from the device, and give theirs on the host.
EXPORTS = {
    "mesh_hierarchy": lambda s: hierarchy(s),
    "surface_metrics": lambda s: scores(s),
    "save_mesh": lambda s: reloaded_mesh(s),
    "save_sdf": lambda s: reloaded_sdf(s),
    "plot_field": lambda s: picture(geomops.plot_field, s.volume, GRID),
    "plot_mesh": lambda s: picture(geomops.plot_mesh, s.vertices, s.faces, s.vertices[:, 0]),
}

# These take no tensor and no device.
HOST_ONLY = {"standalone", "load_mesh", "load_points", "load_sdf"}


def copies(value):
    return copy.deepcopy(value), pickle.loads(pickle.dumps(value))


def ball(scene):
    return lambda points: (points.to(scene.joints) - 0.1 * scene.joints[0]).norm(dim=-1) - 0.9


def error_of_samples(scene, found):
    """The devices draw different numbers, so this gives 1 plus each point's error instead."""
    corners = scene.vertices[scene.topology.faces[found.face]]
    return 1 + (found.points - (found.barycentric.unsqueeze(-1) * corners).sum(-2)).square()


def scores(scene):
    metrics = geomops.surface_metrics(scene.means, (scene.rest, scene.faces), threshold=0.5, samples=200)
    return torch.tensor([x for x in metrics if x is not None])


def hierarchy(scene):
    levels = geomops.mesh_hierarchy(scene.rest, scene.faces, factors=(2,))
    return levels.vertices, levels.faces, levels.up[0].to_dense(), levels.spirals(4, order="nearest")


class Holder(nn.PreparedModule):
    def __init__(self, topology, sdf):
        super().__init__()
        self.topology, self.sdf = topology, sdf

    def forward(self, x):
        return self.sdf(geomops.laplacian(x, self.topology))


def reloaded_autoencoder(scene):
    scene.autoencoder.save(scene.folder / "model.pt")
    return nn.MeshAutoencoder.load(scene.folder / "model.pt").to(scene.device)


def reloaded_mesh(scene):
    pytest.importorskip("trimesh")
    geomops.save_mesh(scene.folder / "mesh.ply", scene.vertices, scene.faces)
    return geomops.load_mesh(scene.folder / "mesh.ply")


def reloaded_sdf(scene):
    geomops.save_sdf(scene.folder / "field.npz", scene.volume, GRID.to(scene.device))
    return geomops.load_sdf(scene.folder / "field.npz")[0]


def picture(plot, *arguments):
    pytest.importorskip("matplotlib").use("agg")
    canvas = plot(*arguments).figure.canvas
    canvas.draw()
    return torch.frombuffer(bytearray(canvas.buffer_rgba()), dtype=torch.uint8)
