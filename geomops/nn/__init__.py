"""Modules over the ops."""

from .base import PreparedModule
from .body_keypoints import BodyKeypoints
from .body_model import Body, BodyModel
from .mesh_autoencoder import MeshAutoencoder
from .mesh_pool import MeshPool
from .soft_argmax import SoftArgmax
from .spiral_conv import SeparableSpiralConv, SpiralConv

__all__ = [
    "Body",
    "BodyKeypoints",
    "BodyModel",
    "MeshAutoencoder",
    "MeshPool",
    "PreparedModule",
    "SeparableSpiralConv",
    "SoftArgmax",
    "SpiralConv",
]
