"""Principal component analysis of samples of any shape."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import (
    all_finite,
    as_count,
    as_dtype,
    as_tensor,
    check_floating,
    check_shape,
    check_tensor,
    expand_to,
)
from .._runtime.layout import difference
from ..ops.basis_product import combine, project
from ..prepared.base import builder, check_version
from ..reference.face_geometry import safe_inverse
from .devices import check_device
from .eigenspace import by_block_krylov, from_gram, leading
from .sample_stream import SampleStream, as_samples

STATE_VERSION = 1
_DIRECT_SIZE = 512  # Up to this many samples or features, one exact eigendecomposition is the fastest.


def _signs(components: Tensor) -> Tensor:
    """By the product with one fixed, irregular vector. The largest entry would tie on a symmetric shape."""
    index = torch.arange(1, components.shape[1] + 1, device=components.device)
    probe = (index * 2654435761 % 65521 * index % 65521).to(components) / 65521 - 0.5
    return torch.where(components @ probe < 0, -1, 1).unsqueeze(1)


class VersionedModule(torch.nn.Module):
    """Its state dict carries a format version, which loading checks."""

    version: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("version", torch.tensor(STATE_VERSION, device=device))

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        if f"{prefix}version" in state:
            check_version(f"{type(self).__name__} state", int(state[f"{prefix}version"]), STATE_VERSION)
        super()._load_from_state_dict(state, prefix, *arguments)


class PCA(VersionedModule):
    """sample ≈ mean + (codes @ components) / scale. Build one with `fit`, `fit_batches` or `from_state_dict`."""

    mean: Tensor  # The shape of one sample.
    scale: Tensor  # The same shape: what each element is multiplied by before the analysis.
    components: Tensor  # (K, *shape), orthonormal.
    variance: Tensor  # (K,), descending, with N - 1 as the divisor.
    total_variance: Tensor

    def __init__(
        self, mean: Tensor, scale: Tensor, components: Tensor, variance: Tensor, total_variance: Tensor
    ) -> None:
        super().__init__(mean.device)
        check_shape("scale", scale, *mean.shape)
        check_shape("components", components, len(variance), *mean.shape)
        parts = {
            "mean": mean,
            "scale": scale,
            "components": components,
            "variance": variance,
            "total_variance": total_variance,
        }
        for name, tensor in parts.items():
            self.register_buffer(name, tensor.to(mean).contiguous())

    @classmethod
    def fit(
        cls, samples: Any, num_components: int, *, weights: Any = None, standardize: bool = False
    ) -> "PCA":
        """From (N, ...) samples, or a list of them.

        Args:
            weights: positive factors that broadcast to one sample. Larger ones make an element count for more.
            standardize: also divide each element by its standard deviation.
        """
        return cls.fit_batches(
            [as_samples(samples)], num_components, weights=weights, standardize=standardize
        )

    @classmethod
    @builder
    def fit_batches(
        cls,
        batches: Iterable[Any],
        num_components: int,
        *,
        weights: Any = None,
        standardize: bool = False,
        distributed: bool = False,
    ) -> "PCA":
        """`fit` on (n, ...) batches that need not fit in memory together. They are read several times.

        With `distributed`, each rank of torch.distributed gives its own batches, and all get the same model.
        """
        wanted = as_count("num_components", num_components, 1)
        with (
            contextlib.closing(SampleStream(batches, distributed)) as stream,
            torch.autocast(stream.like.device.type, enabled=False),
        ):
            assert stream.shape is not None
            like, count = stream.like, int(stream.summed(stream.total.new_tensor([stream.count])))
            most = max(min(count - 1, len(like)), 0)
            if wanted > most:
                raise ValueError(
                    f"num_components is {wanted}, but {count} samples of {len(like)} numbers allow at most {most}"
                )
            mean = (stream.summed(stream.total) / count).to(like)
            if not all_finite(mean):
                element = int((~mean.isfinite()).nonzero()[0])
                raise ValueError(f"samples must be finite, but element {element} of one is NaN or infinite")
            in_memory = isinstance(batches, list) and len(batches) == 1 and not distributed
            kept = [difference(batch, mean) for batch in stream] if in_memory else None

            def centered() -> Iterator[Tensor]:
                return iter(kept) if kept else (batch - mean for batch in stream)

            squares = sum(
                (part.square().sum(0).double() for batch in centered() for part in batch.split(64)),
                like.double(),
            )
            spread = (stream.summed(squares) / (count - 1)).sqrt().to(like)
            scale = _scale(spread.view(stream.shape), weights, standardize).flatten()
            total = (spread * scale).double().square().sum()
            unit = scale * safe_inverse(total.sqrt()).to(like)  # Keeps the products in range at any scale.
            if kept and count <= min(max(_DIRECT_SIZE, 4 * wanted), len(like)):
                values, components = from_gram(kept[0].mul_(unit), wanted)
            elif len(like) <= max(_DIRECT_SIZE, 4 * wanted):
                parts = ((part * unit).double() for batch in centered() for part in batch.split(4096))
                values, components = leading(
                    stream.summed(sum((combine(x.T, x) for x in parts), like.double().diag())), wanted
                )
            else:

                def multiply(rows: Tensor) -> Tensor:
                    images = sum(
                        (combine(project(rows, x, scale=unit), x) for x in centered()), torch.zeros_like(rows)
                    )
                    return stream.summed(images * unit)

                values, components = by_block_krylov(multiply, like, wanted)
            components = (components * _signs(components)).reshape(wanted, *stream.shape)
            return cls(
                mean.view(stream.shape),
                scale.view(stream.shape),
                components,
                values * total / (count - 1),
                total,
            )

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "PCA":
        check_version("PCA state", int(state["version"]) if "version" in state else None, STATE_VERSION)
        return cls(*(state[name] for name in ("mean", "scale", "components", "variance", "total_variance")))

    @property
    def explained_variance_ratio(self) -> Tensor:
        return self.variance * safe_inverse(self.total_variance)

    def _deviations(self) -> Tensor:
        """Zero for a component that holds only rounding noise, which whitening would blow up."""
        return self.variance.sqrt().masked_fill(
            self.variance <= torch.finfo(torch.float32).eps ** 2 * self.total_variance, 0
        )

    def _arrays_for(self, name: str, x: Tensor) -> tuple[Any, ...]:
        """The components, the mean and the scale, in the dtype that they share with x."""
        arrays = self.components, self.mean, self.scale
        check_device(name, x, "the model", arrays[0].device)
        if x.dtype == arrays[0].dtype:
            return arrays
        return tuple(as_dtype(array, torch.promote_types(x.dtype, arrays[0].dtype)) for array in arrays)

    def encode(self, samples: Tensor, *, whiten: bool = False, mask: Tensor | None = None) -> Tensor:
        """(..., *shape) to (..., K) codes; with `whiten`, of unit variance.

        A boolean `mask` marks the known elements. The codes then fit those by least squares, and are the
        likeliest such codes if several fit equally.
        """
        check_floating("samples", samples)
        basis, mean, scale = self._arrays_for("samples", samples)
        if mask is None:
            samples = samples if basis.dtype != torch.float64 else as_dtype(samples, basis.dtype)
            codes = project(samples, basis, mean, scale)
            return codes * safe_inverse(self._deviations()) if whiten else codes
        check_shape("samples", samples, ..., *mean.shape)
        check_tensor("mask", mask)
        if mask.dtype != torch.bool:
            raise TypeError(f"mask must be torch.bool, got {mask.dtype}")
        check_device("mask", mask, "the model", mean.device)
        dims, deviations, basis = mean.dim(), self._deviations(), basis.flatten(1)
        offsets = (samples - mean) * scale
        expand_to("mask", mask, samples.shape)
        known = mask.expand(*mask.shape[:-dims], *self.mean.shape).flatten(-dims).unsqueeze(-1)
        system = (basis * deviations.unsqueeze(1)).T * known
        # The default cut-off grows with the number of elements, and would drop the small components.
        inverse = torch.linalg.pinv(system, rtol=10 * torch.finfo(system.dtype).eps)
        whitened = torch.einsum("...kd,...d->...k", inverse, offsets.masked_fill(~mask, 0).flatten(-dims))
        return whitened if whiten else whitened * deviations

    def decode(self, codes: Tensor, *, whiten: bool = False) -> Tensor:
        """(..., K or fewer) codes to (..., *shape)."""
        check_floating("codes", codes)
        basis, mean, scale = self._arrays_for("codes", codes)
        codes, count = as_dtype(codes, basis.dtype), basis.shape[0]
        if codes.dim() == 0 or (used := codes.shape[-1]) > count:
            raise ValueError(f"codes must have shape (..., {count} or fewer), got {tuple(codes.shape)}")
        codes = codes * self._deviations()[:used] if whiten else codes
        return combine(codes, basis if used == count else basis[:used], mean, scale)

    def forward(self, samples: Tensor) -> Tensor:
        """The projection on the model."""
        return self.decode(self.encode(samples))


def _scale(spread: Tensor, weights: Any, standardize: bool) -> Tensor:
    scale = torch.ones_like(spread)
    if weights is not None:
        scale = scale * expand_to("weights", as_tensor(weights).detach().to(spread), spread.shape)
        if not ((scale > 0) & scale.isfinite()).all():
            raise ValueError("weights must be positive and finite")
    if standardize and spread.max() > 0:
        # An element that barely moves would otherwise be magnified into noise.
        scale = scale / spread.clamp_min(1e-4 * spread.max())
    return scale
