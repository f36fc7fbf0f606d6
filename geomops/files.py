"""Mesh files, through trimesh."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ._runtime.checks import as_tensor, check_shape, optional_module
from .prepared.topology import as_faces


def load_mesh(path: str | os.PathLike[str], *, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    trimesh = optional_module("trimesh", "load_mesh")
    mesh = trimesh.load_mesh(path, process=False, maintain_order=True)
    return torch.tensor(mesh.vertices, dtype=dtype), torch.tensor(mesh.faces)
