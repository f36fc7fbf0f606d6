"""Principal component analysis of samples of any shape."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from geomops._runtime.broadcasting import expand_to
from geomops._runtime.checks import as_tensor, check_exact, check_floating, check_shape, check_tensor
from geomops._runtime.dtypes import accumulation_dtype, as_dtype
from geomops._runtime.indices import as_count
from geomops.common.numerics import safe_inverse
from geomops.ops.skinning.basis_product import combine, project
from geomops.prepared.base import builder, check_version

from .analysis import CenteredSamples
from .completion import expected_codes
from .devices import check_device
from .sample_stream import SampleStream, as_samples


def _signs(components: Tensor) -> Tensor:
    """The signs of the products with one fixed, irregular vector. The largest entry would tie on a symmetric shape."""
    index = torch.arange(1, components.shape[1] + 1, device=components.device)
    probe = (index * 2654435761 % 65521 * index % 65521).to(components) / 65521 - 0.5
    return torch.where(components @ probe < 0, -1, 1).unsqueeze(1)


class VersionedModule(torch.nn.Module):
    """A module whose state dict carries a format version, which loading checks."""

    version: Tensor
    newest_version = 1

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("version", torch.tensor(self.newest_version, device=device))

    @classmethod
    def check_state(cls, state: Mapping[str, Tensor], prefix: str = "") -> None:
        version = state.get(f"{prefix}version")
        check_version(f"{cls.__name__} state", None if version is None else int(version), cls.newest_version)

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        if f"{prefix}version" in state:
            self.check_state(state, prefix)
        super()._load_from_state_dict(state, prefix, *arguments)


def _lost_in_float32(variance: Tensor, total_variance: Tensor) -> Tensor:
    """The empty components of a model whose samples are not at hand."""
    return variance <= torch.finfo(torch.float32).eps ** 2 * total_variance


class PCA(VersionedModule):
    """sample ≈ mean + (codes @ components) / scale. Build one with `fit`, `fit_batches` or `from_state_dict`.

    The arguments become buffers of the same names.

    Args:
        mean: in the shape of one sample.
        scale: in the same shape. Each element is multiplied by it before the analysis.
        components: (K, *shape), orthonormal.
        variance: (K,) variances of the codes, descending, with N - 1 as the divisor.
        total_variance: the sum of the variances of all scaled elements.
        empty: (K,) booleans that mark the components which hold only the samples' rounding noise.

    Example:
        >>> pca = geomops.PCA.fit(torch.tensor([[0.0, 1.0], [2.0, 1.0], [4.0, 1.0]]), 1)
        >>> pca.mean, pca.variance
        (tensor([2., 1.]), tensor([4.]))
        >>> pca(torch.tensor([3.0, 7.0]))
        tensor([3., 1.])
    """

    mean: Tensor
    scale: Tensor
    components: Tensor
    variance: Tensor
    total_variance: Tensor
    empty: Tensor
    newest_version = 2

    def __init__(
        self,
        mean: Tensor,
        scale: Tensor,
        components: Tensor,
        variance: Tensor,
        total_variance: Tensor,
        empty: Tensor | None = None,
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
        empty = _lost_in_float32(variance, total_variance) if empty is None else empty
        check_exact("empty", empty, torch.bool, len(variance))
        self.register_buffer("empty", empty.to(mean.device))

    def _load_from_state_dict(self, state: Any, prefix: str, *arguments: Any) -> None:
        variances = [state.get(prefix + name) for name in ("variance", "total_variance")]
        if state.get(f"{prefix}version") == 1 and all(x is not None for x in variances):
            state[f"{prefix}empty"] = _lost_in_float32(*variances)
            state[f"{prefix}version"] = torch.full_like(state[f"{prefix}version"], self.newest_version)
        super()._load_from_state_dict(state, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "empty" not in self._buffers:  # A pickle of version 1.
            self.register_buffer("empty", _lost_in_float32(self.variance, self.total_variance))
            self.version = torch.full_like(self.version, self.newest_version)

    @classmethod
    def fit(
        cls, samples: Any, num_components: int, *, weights: Any = None, standardize: bool = False
    ) -> "PCA":
        """The leading components of some samples. Each variance is within 1% of an SVD's.

        Args:
            samples: (N, *shape), or a list of N samples.
            num_components: at most N - 1, and at most the size of a sample.
            weights: positive factors that broadcast to one sample. Larger ones make an element count for more.
            standardize: also divide each element by its standard deviation.

        Example:
            >>> geomops.PCA.fit(torch.randn(50, 20, 3), 4).components.shape
            torch.Size([4, 20, 3])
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

        Example:
            >>> geomops.PCA.fit_batches(torch.randn(50, 20, 3).split(16), 4).variance.shape
            torch.Size([4])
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
            in_memory = isinstance(batches, list) and len(batches) == 1 and not distributed
            samples = CenteredSamples(stream, count, in_memory)
            scale = _scale(samples.deviation.to(like).view(stream.shape), weights, standardize).flatten()
            total = (samples.deviation * scale).square().sum()
            # A total of 1 keeps the products in range at any scale.
            values, components = samples.components(wanted, scale.double() * safe_inverse(total.sqrt()))
            variance = values * total / (count - 1)
            return cls(
                mean=samples.mean.to(like).view(stream.shape),
                scale=scale.view(stream.shape),
                components=(components * _signs(components)).reshape(wanted, *stream.shape),
                variance=variance,
                total_variance=total,
                empty=variance <= samples.rounding_variance(components, scale),
            )

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "PCA":
        """The model whose `state_dict()` this is, from this release or an earlier one."""
        cls.check_state(state)
        names = "mean", "scale", "components", "variance", "total_variance"
        return cls(**{name: state[name] for name in names}, empty=state.get("empty"))

    @property
    def explained_variance_ratio(self) -> Tensor:
        """(K,): each component's fraction of the total variance."""
        return self.variance * safe_inverse(self.total_variance)

    def _deviations(self) -> Tensor:
        """The codes' standard deviations. An empty component gets zero, since whitening would magnify its noise."""
        return self.variance.sqrt().masked_fill(self.empty, 0)

    def _arrays_for(self, name: str, x: Tensor) -> tuple[Any, ...]:
        """The components, the mean and the scale, in the dtype that they share with x."""
        arrays = self.components, self.mean, self.scale
        check_device(name, x, "the model", arrays[0].device)
        if x.dtype == arrays[0].dtype:
            return arrays
        return tuple(as_dtype(array, torch.promote_types(x.dtype, arrays[0].dtype)) for array in arrays)

    def encode(self, samples: Tensor, *, whiten: bool = False, mask: Tensor | None = None) -> Tensor:
        """The (..., K) codes ((samples - mean) · scale) @ componentsᵀ. With `whiten`, they have unit variance.

        A boolean `mask` marks the known elements. The codes are then the expected ones, given the variances as
        a prior and noise on those elements, whose level each sample shows by how well the model can fit it.

        Example:
            >>> pca = geomops.PCA.fit(torch.tensor([[0.0, 0.0], [1.0, 2.0], [2.0, 4.0]]), 1)
            >>> pca.encode(torch.tensor([3.0, 6.0]), whiten=True).abs()
            tensor([2.])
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
        expand_to("mask", mask, samples.shape)
        dims, deviations, dtype = mean.dim(), self._deviations(), accumulation_dtype(basis.dtype)
        with torch.autocast(mean.device.type, enabled=False):
            whitened = expected_codes(
                directions=as_dtype(basis.flatten(1), dtype) * deviations.unsqueeze(1),
                offsets=((as_dtype(samples, dtype) - mean) * scale).flatten(-dims),
                known=mask.expand(*mask.shape[:-dims], *mean.shape).flatten(-dims),
            )
        return as_dtype(whitened.masked_fill(self.empty, 0) if whiten else whitened * deviations, basis.dtype)

    def decode(self, codes: Tensor, *, whiten: bool = False) -> Tensor:
        """The (..., *shape) samples of (..., K or fewer) codes. `whiten` says that those have unit variance."""
        check_floating("codes", codes)
        basis, mean, scale = self._arrays_for("codes", codes)
        codes, count = as_dtype(codes, basis.dtype), basis.shape[0]
        if codes.dim() == 0 or (used := codes.shape[-1]) > count:
            raise ValueError(f"codes must have shape (..., {count} or fewer), got {tuple(codes.shape)}")
        codes = codes * self._deviations()[:used] if whiten else codes
        return combine(codes, basis if used == count else basis[:used], mean, scale)

    def forward(self, samples: Tensor) -> Tensor:
        """The projection of (..., *shape) samples on the model: `decode(encode(samples))`."""
        return self.decode(self.encode(samples))


def _scale(deviation: Tensor, weights: Any, standardize: bool) -> Tensor:
    scale = torch.ones_like(deviation)
    if weights is not None:
        scale = scale * expand_to("weights", as_tensor(weights).detach().to(deviation), deviation.shape)
        if not ((scale > 0) & scale.isfinite()).all():
            raise ValueError("weights must be positive and finite")
    if standardize and deviation.max() > 0:
        # An element that barely moves would otherwise be magnified into noise.
        scale = scale / deviation.clamp_min(1e-4 * deviation.max())
    return scale
