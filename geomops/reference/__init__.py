"""The functions that have kernels, again in plain PyTorch. These are the specification."""

from .cloud.chamfer_distance import chamfer_distance
from .cloud.farthest_points import farthest_points
from .cloud.nearest_points import nearest_points
from .field.gaussian_field import gaussian_field
from .field.grid_sdf import grid_sdf
from .field.marching_cubes import marching_cubes
from .field.sample_features import sample_features
from .heatmap.heatmap_confidence import heatmap_confidence
from .heatmap.heatmap_divergence import heatmap_divergence
from .heatmap.heatmap_moments import heatmap_moments
from .heatmap.soft_argmax import soft_argmax
from .mesh_query.cast_rays import cast_rays
from .mesh_query.mesh_sdf import closest_points, mesh_sdf
from .mesh_query.winding_number import winding_number
from .skinning.convert_joints import axis_angle_to_matrix
from .skinning.kinematic_chain import kinematic_chain
from .skinning.skin import skin
from .sparse.laplacian import laplacian, laplacian_loss
from .sparse.laplacian_solver import laplacian_solve
from .sparse.sparse_product import sparse_product
from .spiral.spiral_conv import spiral_conv, spiral_depthwise_conv
from .surface.face_geometry import face_areas, face_normals, vertex_areas, vertex_normals
from .surface.interpolate_on_surface import interpolate_on_surface
from .surface.mesh_losses import edge_length_loss, normal_consistency_loss

__all__ = [
    "axis_angle_to_matrix",
    "cast_rays",
    "chamfer_distance",
    "closest_points",
    "edge_length_loss",
    "face_areas",
    "face_normals",
    "farthest_points",
    "gaussian_field",
    "grid_sdf",
    "heatmap_confidence",
    "heatmap_divergence",
    "heatmap_moments",
    "interpolate_on_surface",
    "kinematic_chain",
    "laplacian",
    "laplacian_loss",
    "laplacian_solve",
    "marching_cubes",
    "mesh_sdf",
    "nearest_points",
    "normal_consistency_loss",
    "sample_features",
    "skin",
    "soft_argmax",
    "sparse_product",
    "spiral_conv",
    "spiral_depthwise_conv",
    "vertex_areas",
    "vertex_normals",
    "winding_number",
]
