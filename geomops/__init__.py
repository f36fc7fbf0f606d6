"""Fast, differentiable geometry ops for PyTorch."""

import sys

from . import _pickles, nn, reference
from .common.cloud import Neighbors
from .common.heatmap import HeatmapMoments
from .common.mesh_query import Closest, RayHits
from .common.surface import SurfaceSamples, Welded
from .deploy import standalone
from .fields.mesh_sdf import MeshSDF
from .fields.sampling import sample_grid
from .fields.surface import extract_surface
from .fields.surface_metrics import SurfaceMetrics, surface_metrics
from .fields.voxelize import voxelize
from .fields.watertight import make_watertight
from .io.meshes import load_mesh, save_mesh
from .io.points import Points, load_points
from .io.sdf_files import load_sdf, save_sdf
from .models.hierarchy import MeshHierarchy, mesh_hierarchy
from .models.pca import PCA
from .models.trajectories import BilinearModel, dct_basis, trajectory_basis
from .ops.cloud.chamfer_distance import chamfer_distance
from .ops.cloud.farthest_points import farthest_points
from .ops.cloud.nearest_points import nearest_points
from .ops.field.gaussian_field import gaussian_field
from .ops.field.grid_sdf import grid_sdf
from .ops.field.marching_cubes import marching_cubes
from .ops.field.sample_features import sample_features
from .ops.heatmap.heatmap_confidence import heatmap_confidence
from .ops.heatmap.heatmap_divergence import heatmap_divergence
from .ops.heatmap.heatmap_moments import heatmap_moments
from .ops.heatmap.soft_argmax import soft_argmax
from .ops.mesh_query.mesh_sdf import closest_points, mesh_sdf
from .ops.mesh_query.winding_number import winding_number
from .ops.skinning.convert_joints import axis_angle_to_matrix
from .ops.skinning.kinematic_chain import kinematic_chain
from .ops.skinning.skin import skin
from .ops.sparse.laplacian import laplacian
from .ops.sparse.laplacian_editor import LaplacianEditor
from .ops.sparse.laplacian_loss import laplacian_loss
from .ops.sparse.laplacian_matrix import LaplacianMatrix
from .ops.sparse.laplacian_solver import LaplacianSolver
from .ops.sparse.smoothing import laplacian_smooth, taubin_smooth
from .ops.sparse.sparse_product import sparse_product
from .ops.spiral.spiral_conv import spiral_conv, spiral_depthwise_conv
from .ops.surface.face_geometry import face_areas, face_normals, vertex_areas
from .ops.surface.interpolate_on_surface import interpolate_on_surface
from .ops.surface.mesh_losses import edge_length_loss, normal_consistency_loss
from .ops.surface.sample_surface import sample_surface
from .ops.surface.vertex_normals import vertex_normals
from .ops.surface.weld import weld
from .plot import plot_field, plot_mesh
from .prepared.grid import Grid
from .prepared.point_tree import PointTree
from .prepared.skeleton import Skeleton
from .prepared.sparse_matrix import SparseMatrix
from .prepared.spirals import Spirals, spiral_indices
from .prepared.topology import Topology
from .shapes import icosphere

__version__ = "0.1.0"
__all__ = [
    "PCA",
    "BilinearModel",
    "Closest",
    "Grid",
    "HeatmapMoments",
    "LaplacianEditor",
    "LaplacianMatrix",
    "LaplacianSolver",
    "MeshHierarchy",
    "MeshSDF",
    "Neighbors",
    "PointTree",
    "Points",
    "RayHits",
    "Skeleton",
    "SparseMatrix",
    "Spirals",
    "SurfaceMetrics",
    "SurfaceSamples",
    "Topology",
    "Welded",
    "axis_angle_to_matrix",
    "chamfer_distance",
    "closest_points",
    "dct_basis",
    "edge_length_loss",
    "extract_surface",
    "face_areas",
    "face_normals",
    "farthest_points",
    "gaussian_field",
    "grid_sdf",
    "heatmap_confidence",
    "heatmap_divergence",
    "heatmap_moments",
    "icosphere",
    "interpolate_on_surface",
    "kinematic_chain",
    "laplacian",
    "laplacian_loss",
    "laplacian_smooth",
    "load_mesh",
    "load_points",
    "load_sdf",
    "make_watertight",
    "marching_cubes",
    "mesh_hierarchy",
    "mesh_sdf",
    "nearest_points",
    "nn",
    "normal_consistency_loss",
    "plot_field",
    "plot_mesh",
    "reference",
    "sample_features",
    "sample_grid",
    "sample_surface",
    "save_mesh",
    "save_sdf",
    "skin",
    "soft_argmax",
    "sparse_product",
    "spiral_conv",
    "spiral_depthwise_conv",
    "spiral_indices",
    "standalone",
    "surface_metrics",
    "taubin_smooth",
    "trajectory_basis",
    "vertex_areas",
    "vertex_normals",
    "voxelize",
    "weld",
    "winding_number",
]

_pickles.keep_names(sys.modules[__name__])
