"""Bases over time, and the bilinear model of moving shapes."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.checks import all_finite, check_floating, check_option, check_shape
from geomops._runtime.dtypes import as_dtype
from geomops._runtime.indices import as_count

from .eigenspace import leading
from .pca import PCA, VersionedModule
from .sample_stream import as_samples


def _check_count(num_frames: int, num_components: int) -> tuple[int, int]:
    frames, count = as_count("num_frames", num_frames, 1), as_count("num_components", num_components, 1)
    if count > frames:
        raise ValueError(f"num_components is {count}, but {frames} frames allow at most {frames}")
    return frames, count


def dct_basis(
    num_frames: int,
    num_components: int,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """The first orthonormal DCT-II vectors, as (num_frames, num_components) of this dtype and device.

    For T frames, entry (t, k) is √(2/T) cos(π k (t + ½) / T), and the constant first column is √(1/T).

    Example:
        >>> geomops.dct_basis(4, 2).T
        tensor([[ 0.5000,  0.5000,  0.5000,  0.5000],
                [ 0.6533,  0.2706, -0.2706, -0.6533]])
    """
    frames, count = _check_count(num_frames, num_components)
    times, frequencies = (torch.arange(n, dtype=torch.float64, device="cpu") for n in (frames, count))
    basis = torch.cos(math.pi / frames * torch.outer(times + 0.5, frequencies)) * math.sqrt(2 / frames)
    basis[:, 0] /= math.sqrt(2)
    return basis.to(device, dtype or torch.get_default_dtype())


def trajectory_basis(clips: Iterable[Any], num_frames: int, num_components: int) -> Tensor:
    """An orthonormal (num_frames, num_components) basis, learned from all windows of each coordinate of the clips.

    Each clip is (T, ...), with T at least `num_frames`. The first vector is constant, and the others are the
    principal components of what remains, each signed to agree with its DCT vector.

    Example:
        >>> geomops.trajectory_basis([torch.randn(100, 20, 3).cumsum(0)], 16, 4).shape
        torch.Size([16, 4])
    """
    dct, scatter, like = dct_basis(num_frames, num_frames, dtype=torch.float64), None, None
    _check_count(num_frames, num_components)
    for given in clips:
        like = as_samples(given)
        if len(like) < num_frames or not all_finite(like):
            raise ValueError(
                f"each clip must be finite and have at least {num_frames} frames, got {len(like)}"
            )
        # The steps between frames hold everything but the constant, so a far offset costs no digits.
        found = _window_scatter(like.flatten(1).double().diff(dim=0), num_frames - 1)
        scatter = found if scatter is None else scatter + found
    if scatter is None or like is None:
        raise ValueError("clips is empty")
    constant, varying = dct.to(scatter.device).split([1, num_frames - 1], dim=1)
    of_steps = varying[:-1].cumsum(0)  # Row i is what a step after frame i subtracts from each coefficient.
    mixtures = leading(of_steps.T @ scatter @ of_steps, num_components - 1)[1]
    mixtures = mixtures * torch.where(mixtures.diagonal() < 0, -1, 1).unsqueeze(1)
    return torch.cat([constant, varying @ mixtures.T], dim=1).to(like)


def _window_scatter(rows: Tensor, length: int) -> Tensor:
    """Σ w wᵀ over every window w of `length` rows of every column.

    Windows that start close together overlap, so they are all diagonal blocks of one larger product.
    """
    scatter, step = rows.new_zeros(length, length), max(length, 16)
    whole, rest = divmod(len(rows) - length + 1, step)
    for first, blocks, starts in (0, whole, step), (whole * step, 1, rest):
        if blocks * starts * length:
            spans = rows[first:].unfold(0, starts + length - 1, step)[:blocks]
            product: Any = sum((part.mT @ part).sum(0) for part in spans.split(max(2**18 // step**2, 1)))
            scatter += product.unfold(0, length, 1).unfold(1, length, 1).diagonal().sum(-1)
    return scatter


class BilinearModel(VersionedModule):
    """A sequence of shapes as S ≈ Θ C Bᵀ (Akhter et al. 2012), about the mean shape.

    Θ is `trajectories`, an orthonormal (frames, K_t) basis, and B the K_s components of the PCA `shapes`.

    Example:
        >>> clip = torch.randn(100, 20, 3).cumsum(0)
        >>> model = geomops.BilinearModel(geomops.dct_basis(16, 4), geomops.PCA.fit(clip, 5))
        >>> model.encode(clip[:16]).shape, model(clip[:16]).shape
        (torch.Size([4, 5]), torch.Size([16, 20, 3]))
    """

    trajectories: Tensor

    def __init__(self, trajectories: Tensor, shapes: PCA) -> None:
        super().__init__(shapes.mean.device)
        check_floating("trajectories", trajectories)
        check_shape("trajectories", trajectories, "frames", "components")
        self.shapes = shapes
        self.register_buffer("trajectories", trajectories.to(shapes.mean))

    @classmethod
    def fit(
        cls,
        clips: Iterable[Any],
        num_frames: int,
        num_trajectories: int,
        num_shapes: int,
        *,
        basis: str = "dct",
    ) -> "BilinearModel":
        """A model of `num_frames` frames, with K_t = `num_trajectories` and K_s = `num_shapes`.

        `clips` are (T, *shape). `basis` is "dct", or "pca" for a `trajectory_basis` that is learned from them.
        """
        check_option("basis", basis, ("dct", "pca"))
        clips = [as_samples(clip) for clip in clips]
        shapes = PCA.fit_batches(clips, num_shapes)
        if basis == "pca":
            return cls(trajectory_basis(clips, num_frames, num_trajectories), shapes)
        return cls(dct_basis(num_frames, num_trajectories, dtype=shapes.mean.dtype), shapes)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "BilinearModel":
        """The model whose `state_dict()` this is, from this release or an earlier one."""
        cls.check_state(state)
        shapes = {name.removeprefix("shapes."): x for name, x in state.items() if name.startswith("shapes.")}
        return cls(state["trajectories"], PCA.from_state_dict(shapes))

    def encode(self, sequences: Tensor) -> Tensor:
        """The (..., K_t, K_s) coefficients C of (..., frames, *shape) sequences."""
        check_floating("sequences", sequences)
        trajectories, shapes = self.trajectories, self.shapes
        check_shape("sequences", sequences, ..., trajectories.shape[0], *shapes.mean.shape)
        codes = shapes.encode(sequences)
        return as_dtype(trajectories, codes.dtype).T @ codes

    def decode(self, coefficients: Tensor) -> Tensor:
        """The (..., frames, *shape) sequences of (..., K_t, K_s) coefficients."""
        check_floating("coefficients", coefficients)
        trajectories, shapes = self.trajectories, self.shapes
        check_shape("coefficients", coefficients, ..., trajectories.shape[1], shapes.variance.shape[0])
        return shapes.decode(as_dtype(trajectories, coefficients.dtype) @ coefficients)

    def forward(self, sequences: Tensor) -> Tensor:
        """The projection of sequences on the model: `decode(encode(sequences))`."""
        return self.decode(self.encode(sequences))
