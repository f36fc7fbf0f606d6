"""SpiralNet++'s autoencoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops.io.writing import PathLike, write_whole
from geomops.prepared.base import check_version
from geomops.prepared.sparse_matrix import SparseMatrix
from geomops.prepared.spirals import Spirals

from .mesh_pool import MeshPool
from .spiral_conv import SpiralConv, reset_linear

FILE_VERSION = 1


class _Down(torch.nn.Module):
    """Convolution, ELU and pooling. Only the vertices that the pooling reads are convolved."""

    def __init__(self, in_channels: int, out_channels: int, spirals: Spirals, matrix: SparseMatrix) -> None:
        super().__init__()
        entries = matrix.to_sparse_coo().to(spirals.device)
        (rows, columns), values = entries.indices(), entries.values()
        self.pool: torch.nn.Module = torch.nn.Identity()
        if not (len(rows) == len(rows.unique()) == matrix.shape[0] and (values == 1).all()):
            columns, compact = columns.unique(return_inverse=True)
            shape = matrix.shape[0], len(columns)
            self.pool = MeshPool(
                torch.sparse_coo_tensor(torch.stack([rows, compact]), values, shape, check_invariants=True)
            )
        self.conv = SpiralConv(
            in_channels,
            out_channels,
            Spirals(spirals.indices[columns], spirals.num_vertices),
            activation="elu",
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.conv(x))


class _Up(torch.nn.Module):
    def __init__(self, in_channels: int, out_channels: int, spirals: Spirals, matrix: SparseMatrix) -> None:
        super().__init__()
        self.pool = MeshPool(matrix)
        self.conv = SpiralConv(in_channels, out_channels, spirals, activation="elu")

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.pool(x))


class MeshAutoencoder(torch.nn.Module):
    """(..., V, in_channels) to (..., latent_size) and back, with SpiralNet++'s layers and state-dict keys.

    `channels`, `spirals`, `down` and `up` have one entry per level, the finest first. `mesh_hierarchy`
    builds the last three, or they can be the ones that a checkpoint was trained with.
    """

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        latent_size: int,
        spirals: Sequence[Any],
        down: Sequence[Any],
        up: Sequence[Any],
    ) -> None:
        super().__init__()
        counts = [len(channels), len(spirals), len(down), len(up)]
        if len(set(counts)) != 1 or not counts[0]:
            raise ValueError(
                f"channels, spirals, down and up must each have one entry per level, got {counts}"
            )
        self.in_channels, self.channels, self.latent_size = (
            int(in_channels),
            [int(n) for n in channels],
            int(latent_size),
        )
        self.spirals = [x if isinstance(x, Spirals) else Spirals(x) for x in spirals]
        self.down, self.up = (
            [x if isinstance(x, SparseMatrix) else SparseMatrix(x) for x in side] for side in (down, up)
        )
        self._check_levels()
        flat, widths = self.down[-1].shape[0] * channels[-1], [in_channels, *channels, channels[-1]]
        levels = range(len(channels))
        encoders = [_Down(widths[i], widths[i + 1], self.spirals[i], self.down[i]) for i in levels]
        decoders = [_Up(widths[i + 2], widths[i + 1], self.spirals[i], self.up[i]) for i in reversed(levels)]
        self.en_layers = torch.nn.ModuleList([*encoders, torch.nn.Linear(flat, latent_size)])
        last = SpiralConv(channels[0], in_channels, self.spirals[0])
        self.de_layers = torch.nn.ModuleList([torch.nn.Linear(latent_size, flat), *decoders, last])
        self.reset_parameters()

    def _check_levels(self) -> None:
        count = len(self.spirals[0].indices)
        for level, (spirals, down, up) in enumerate(zip(self.spirals, self.down, self.up, strict=True)):
            if (
                not len(spirals.indices) == spirals.num_vertices == down.shape[1] == count
                or up.shape != down.shape[::-1]
            ):
                raise ValueError(
                    f"level {level} has {count} vertices, but has {spirals}, down {down.shape} and up {up.shape}"
                )
            count = down.shape[0]

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, torch.nn.Linear):
                reset_linear(module)

    def encode(self, x: Tensor) -> Tensor:
        *blocks, linear = self.en_layers
        for block in blocks:
            x = block(x)
        return linear(x.flatten(-2))

    def decode(self, latent: Tensor) -> Tensor:
        linear, *blocks = self.de_layers
        x = linear(latent).unflatten(-1, (-1, self.channels[-1]))
        for block in blocks:
            x = block(x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x))

    def save(self, path: PathLike) -> None:
        """Write the weights, spirals and matrices to one file that `torch.load(weights_only=True)` opens."""
        contents = {
            "format": "geomops.MeshAutoencoder",
            "version": FILE_VERSION,
            "in_channels": self.in_channels,
            "channels": self.channels,
            "latent_size": self.latent_size,
            "spirals": [spirals.indices.cpu() for spirals in self.spirals],
            "down": [matrix.to_sparse_coo().cpu() for matrix in self.down],
            "up": [matrix.to_sparse_coo().cpu() for matrix in self.up],
            "state_dict": {name: tensor.cpu() for name, tensor in self.state_dict().items()},
        }
        with write_whole(path) as file:
            torch.save(contents, file)

    @classmethod
    def load(cls, path: PathLike) -> "MeshAutoencoder":
        """The model in a file from `save`, on CPU and in the dtype that it was saved in."""
        contents = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(contents, dict) or contents.get("format") != "geomops.MeshAutoencoder":
            raise ValueError(
                f"{path} is not from MeshAutoencoder.save; for bare weights, use load_state_dict"
            )
        check_version("MeshAutoencoder file", contents["version"], FILE_VERSION)
        model = cls(
            *(contents[name] for name in ("in_channels", "channels", "latent_size", "spirals", "down", "up"))
        )
        model.load_state_dict(contents["state_dict"], assign=True)
        return model
