"""SpiralNet++'s autoencoder."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.broadcasting import expand_to
from geomops._runtime.checks import all_finite, as_tensor, check_floating, check_shape
from geomops._runtime.dtypes import as_dtype
from geomops.common.numerics import safe_inverse
from geomops.io.writing import PathLike, write_whole
from geomops.prepared.base import Constants, Prepared, builder, check_version
from geomops.prepared.sparse_matrix import SparseMatrix
from geomops.prepared.spirals import Spirals
from geomops.prepared.topology import as_faces

from .base import PreparedModule
from .mesh_pool import MeshPool
from .spiral_conv import SpiralConv, reset_linear

FILE_VERSION = 2
_ARGUMENTS = "in_channels", "channels", "latent_size", "spirals", "down", "up"
_DATA_ARGUMENTS = "mean", "deviation", "faces"  # Files have these from version 2.


def _statistic(name: str, value: Any, shape: tuple[int, int]) -> Tensor:
    tensor = as_tensor(value)
    if tensor.requires_grad:
        raise ValueError(f"{name} requires a gradient, but it is a constant of the model; detach it")
    tensor = expand_to(name, tensor.to("cpu", torch.float64), shape)
    if not all_finite(tensor):
        raise ValueError(f"{name} must be finite")
    return tensor.clone(memory_format=torch.contiguous_format)


class DataStatistics(Prepared):
    """The mean and deviation (V, C) of an autoencoder's data."""

    mean: Constants
    deviation: Constants
    inverse_deviation: Constants

    def __init__(self, mean: Any, deviation: Any, shape: tuple[int, int]) -> None:
        mean = _statistic("mean", 0 if mean is None else mean, shape)
        deviation = _statistic("deviation", 1 if deviation is None else deviation, shape)
        if (deviation < 0).any():
            raise ValueError("deviation must not be negative")
        self._rebuild(mean=mean, deviation=deviation)

    def _sources(self) -> dict[str, Any]:
        return {"mean": self.mean.double, "deviation": self.deviation.double}

    @builder
    def _rebuild(self, mean: Tensor, deviation: Tensor) -> None:
        inverse = safe_inverse(deviation)  # A coordinate that never varies is then encoded as zero.
        self._set(mean=Constants(mean), deviation=Constants(deviation), inverse_deviation=Constants(inverse))


class TemplateFaces(Prepared):
    """Faces that move with a module, and stay out of its state dict."""

    faces: Tensor

    def __init__(self, faces: Any, num_vertices: int) -> None:
        self._set(faces=as_faces(faces, num_vertices)[0].long().cpu())


class _Down(torch.nn.Module):
    """Convolution, ELU and pooling. Only the vertices that the pooling reads are convolved."""

    def __init__(self, in_channels: int, out_channels: int, spirals: Spirals, matrix: SparseMatrix) -> None:
        super().__init__()
        entries = matrix.to_sparse_coo().to(spirals.device)
        (rows, columns), values = entries.indices(), entries.values()
        self.pool: torch.nn.Module = torch.nn.Identity()
        selects = len(rows) == len(rows.unique()) == matrix.shape[0] and (values == 1).all()
        if not selects:  # A matrix that only selects vertices is applied by convolving just those.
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
    """Pooling to the finer level, convolution and ELU."""

    def __init__(self, in_channels: int, out_channels: int, spirals: Spirals, matrix: SparseMatrix) -> None:
        super().__init__()
        self.pool = MeshPool(matrix)
        self.conv = SpiralConv(in_channels, out_channels, spirals, activation="elu")

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.pool(x))


class MeshAutoencoder(PreparedModule):
    """(..., V, in_channels) to (..., latent_size) and back, with SpiralNet++'s layers and state-dict keys.

    The layers see (x - mean) / deviation, and `decode` undoes that, so both ends are in the data's own units.
    Like the spirals and matrices, the mean, deviation and faces are in the file of `save`, but not in the state dict.

    Args:
        in_channels: the numbers per vertex, 3 for positions.
        channels: the width of each level, the finest first.
        latent_size: the length of a code.
        spirals: each level's Spirals, or their indices. `mesh_hierarchy` builds these and the next two, or they
            can be the ones that a checkpoint was trained with.
        down: each level's (V_coarse, V_fine) matrix.
        up: each level's (V_fine, V_coarse) matrix.
        mean: the data's mean, which broadcasts to (V, in_channels). The default is 0.
        deviation: the data's standard deviation, which broadcasts likewise. The default is 1. Where it is zero, the
            input is ignored, and the output is the mean.
        faces: the template's (F, 3) faces, so that a saved model decodes to a mesh on its own.

    >>> vertices, faces = geomops.icosphere(2)
    >>> levels = geomops.mesh_hierarchy(vertices, faces, factors=(4,))
    >>> parts = levels.spirals(9, order="nearest"), levels.down, levels.up
    >>> geomops.nn.MeshAutoencoder(3, [16], 8, *parts, mean=vertices, deviation=0.1, faces=faces).save("model.pt")
    >>> model = geomops.nn.MeshAutoencoder.load("model.pt")
    >>> model.decode(torch.zeros(8)).shape, model.faces.shape
    (torch.Size([162, 3]), torch.Size([320, 3]))
    """

    # These defaults also serve pickles from before a model could hold either.
    statistics: DataStatistics | None = None
    template: TemplateFaces | None = None

    def __init__(
        self,
        in_channels: int,
        channels: Sequence[int],
        latent_size: int,
        spirals: Sequence[Any],
        down: Sequence[Any],
        up: Sequence[Any],
        *,
        mean: Any = None,
        deviation: Any = None,
        faces: Any = None,
    ) -> None:
        super().__init__()
        counts = [len(channels), len(spirals), len(down), len(up)]
        if len(set(counts)) != 1 or not counts[0]:
            raise ValueError(
                f"channels, spirals, down and up must each have one entry per level, got {counts}"
            )
        self.in_channels, self.latent_size = int(in_channels), int(latent_size)
        self.channels = [int(n) for n in channels]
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
        self._hold_data(mean, deviation, faces)

    @builder
    def _hold_data(self, mean: Any, deviation: Any, faces: Any) -> None:
        count, device = self.spirals[0].num_vertices, self.spirals[0].device
        if mean is not None or deviation is not None:
            self.statistics = DataStatistics(mean, deviation, (count, self.in_channels)).to(device)
        if faces is not None:
            self.template = TemplateFaces(faces, count).to(device)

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

    @property
    def mean(self) -> Tensor | None:
        """(V, in_channels) in float32, or None if the model was given neither it nor a deviation."""
        return None if self.statistics is None else self.statistics.mean.single

    @property
    def deviation(self) -> Tensor | None:
        """(V, in_channels) in float32, or None if the model was given neither it nor a mean."""
        return None if self.statistics is None else self.statistics.deviation.single

    @property
    def faces(self) -> Tensor | None:
        """(F, 3) int64, if the model was given them."""
        return None if self.template is None else self.template.faces

    def reset_parameters(self) -> None:
        """Draw new weights, as SpiralNet++ does."""
        for module in self.modules():
            if isinstance(module, torch.nn.Linear):
                reset_linear(module)

    def encode(self, x: Tensor) -> Tensor:
        """The codes (..., latent_size) of x, which is (..., V, in_channels)."""
        *blocks, linear = self.en_layers
        if (statistics := self.statistics) is not None:
            check_floating("x", x)
            check_shape("x", x, ..., *statistics.mean.single.shape)
            # A model in 16 bits gets the small differences from the mean, before any rounding.
            x = as_dtype(
                (x - statistics.mean.like(x)) * statistics.inverse_deviation.like(x),
                next(linear.parameters()).dtype,
            )
        for block in blocks:
            x = block(x)
        return linear(x.flatten(-2))

    def decode(self, latent: Tensor) -> Tensor:
        """The (..., V, in_channels) of codes (..., latent_size). With a mean or deviation, it is at least float32."""
        linear, *blocks = self.de_layers
        x = linear(latent).unflatten(-1, (-1, self.channels[-1]))
        for block in blocks:
            x = block(x)
        if (statistics := self.statistics) is None:
            return x
        return torch.addcmul(statistics.mean.like(x), x, statistics.deviation.like(x))

    def forward(self, x: Tensor) -> Tensor:
        """`decode(encode(x))`."""
        return self.decode(self.encode(x))

    def save(self, path: PathLike) -> None:
        """Write the whole model to one file that `torch.load(weights_only=True)` opens."""
        statistics = self.statistics
        contents = {
            "format": "geomops.MeshAutoencoder",
            "version": FILE_VERSION,
            "in_channels": self.in_channels,
            "channels": self.channels,
            "latent_size": self.latent_size,
            "spirals": [spirals.indices.cpu() for spirals in self.spirals],
            "down": [matrix.to_sparse_coo().cpu() for matrix in self.down],
            "up": [matrix.to_sparse_coo().cpu() for matrix in self.up],
            "mean": None if statistics is None else statistics.mean.double.cpu(),
            "deviation": None if statistics is None else statistics.deviation.double.cpu(),
            "faces": None if self.faces is None else self.faces.cpu(),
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
        names = _ARGUMENTS if contents["version"] == 1 else _ARGUMENTS + _DATA_ARGUMENTS
        model = cls(**{name: contents[name] for name in names})
        model.load_state_dict(contents["state_dict"], assign=True)
        return model
