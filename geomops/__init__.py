"""Fast, differentiable geometry ops for PyTorch."""

from . import nn, reference
from .fields.mesh_sdf import MeshSDF
from .fields.sampling import sample_grid
from .fields.surface import extract_surface
from .fields.surface_metrics import SurfaceMetrics, surface_metrics
from .fields.voxelize import voxelize
from .files import load_mesh, load_sdf, save_mesh, save_sdf
from .io.points import Points, load_points
from .models.hierarchy import MeshHierarchy, mesh_hierarchy
from .models.pca import PCA
from .models.trajectories import BilinearModel, dct_basis, trajectory_basis
from .ops.chamfer_distance import chamfer_distance
from .ops.face_geometry import face_areas, face_normals, vertex_areas, vertex_normals
from .ops.farthest_points import farthest_points
from .ops.gaussian_field import gaussian_field
from .ops.grid_sdf import grid_sdf
from .ops.heatmap_divergence import heatmap_divergence
from .ops.heatmap_moments import heatmap_moments
from .ops.interpolate_on_surface import interpolate_on_surface
from .ops.kinematics import axis_angle_to_matrix, kinematic_chain
from .ops.laplacian import laplacian
from .ops.laplacian_editor import LaplacianEditor
from .ops.laplacian_loss import laplacian_loss
from .ops.laplacian_matrix import LaplacianMatrix
from .ops.laplacian_solver import LaplacianSolver
from .ops.marching_cubes import marching_cubes
from .ops.mesh_losses import edge_length_loss, normal_consistency_loss
from .ops.mesh_sdf import closest_points, mesh_sdf
from .ops.nearest_points import nearest_points
from .ops.sample_features import sample_features
from .ops.sample_surface import SurfaceSamples, sample_surface
from .ops.skin import skin
from .ops.smoothing import laplacian_smooth, taubin_smooth
from .ops.soft_argmax import soft_argmax
from .ops.sparse_product import sparse_product
from .ops.spiral_conv import spiral_conv, spiral_depthwise_conv
from .ops.weld import Welded, weld
from .ops.winding_number import winding_number
from .plot import plot_field, plot_mesh
from .prepared.grid import Grid
from .prepared.point_tree import PointTree
from .prepared.skeleton import Skeleton
from .prepared.sparse_matrix import SparseMatrix
from .prepared.spirals import Spirals, spiral_indices
from .prepared.topology import Topology
from .reference.cast_rays import RayHits
from .reference.clouds import Neighbors
from .reference.heatmap_moments import HeatmapMoments
from .reference.mesh_sdf import Closest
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
    "surface_metrics",
    "taubin_smooth",
    "trajectory_basis",
    "vertex_areas",
    "vertex_normals",
    "voxelize",
    "weld",
    "winding_number",
]
