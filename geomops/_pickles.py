"""A pickle names each class and function by its module. These names stay, wherever the files behind them move."""

import inspect
import sys
from types import ModuleType

import torch

from . import nn, prepared, reference
from ._runtime.torch_private import name_result_type
from .prepared.base import Prepared

# Older pickles name these modules of geomops.ops and geomops.reference, which no longer exist.
_FORMER_FILES = """
    face_geometry gaussian_field grid_sdf heatmap_divergence heatmap_moments kinematics laplacian laplacian_loss
    laplacian_matrix marching_cubes mesh_losses mesh_sdf sample_surface skin smoothing soft_argmax sparse_product
    spiral_conv winding_number
"""


def _stand_in(name: str, *packages: ModuleType) -> None:
    sys.modules[name] = ModuleType(name)
    for package in packages:
        vars(sys.modules[name]).update({public: getattr(package, public) for public in package.__all__})


def _adopt_classes(package: ModuleType, base: type) -> None:
    """A public object may hold others, whose classes have no public name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("geomops."):
            for kind in list(vars(module).values()):
                if inspect.isclass(kind) and kind.__module__ == name and issubclass(kind, base):
                    kind.__module__ = package.__name__
                    setattr(package, kind.__name__, kind)


def keep_names(geomops: ModuleType) -> None:
    for package in geomops, nn, reference:
        for name in package.__all__:
            if not inspect.ismodule(public := getattr(package, name)):
                public.__module__ = package.__name__
            if hasattr(public, "_fields"):
                name_result_type(public, f"{package.__name__}.{name}")
    _adopt_classes(prepared, Prepared)
    _adopt_classes(nn, torch.nn.Module)
    _stand_in("geomops.files", geomops)
    for file in _FORMER_FILES.split():
        _stand_in(f"geomops.ops.{file}", geomops)
        _stand_in(f"geomops.reference.{file}", geomops, reference)
