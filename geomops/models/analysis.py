"""The principal components of a stream of samples, each to its own relative accuracy."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from geomops._runtime.checks import all_finite
from geomops._runtime.layout import difference
from geomops.ops.skinning.basis_product import combine, project

from .eigenspace import are_resolved, by_block_krylov, from_gram, leading, orthonormal
from .sample_stream import SampleStream

_DIRECT_SIZE = 200  # Up to this many samples or features, one exact eigendecomposition is the fastest.
_DIRECT_STREAM_SIZE = 512  # For a stream it pays up to this many features, since it saves passes.
_PART_SIZE = 2**18  # About this many numbers are processed at once, so that they stay in the cache.
_PROBE_SIZE = 24  # This many samples show whether a few directions dwarf all others.
_DOMINANCE = 1e5  # Components are dominant if their variance is this many times that of the next.


def _parts(batch: Tensor) -> tuple[Tensor, ...]:
    return batch.split(max(_PART_SIZE // batch.shape[1], 32))


class CenteredSamples:
    """Samples less their mean. With `in_memory`, the stream is one batch, of which a copy may be kept.

    The mean is `rough_mean`, in the samples' dtype, plus the float64 `offset` that rounding took from that.
    """

    def __init__(self, stream: SampleStream, count: int, in_memory: bool) -> None:
        self.stream, self.count, self.in_memory, like = stream, count, in_memory, stream.like
        self.rough_mean = (stream.summed(stream.total) / count).to(like)
        if not all_finite(self.rough_mean):
            element = int((~self.rough_mean.isfinite()).nonzero()[0])
            raise ValueError(f"samples must be finite, but element {element} of one is NaN or infinite")
        self._kept = [difference(batch, self.rough_mean) for batch in stream] if in_memory else None
        moments = like.new_zeros((2, len(like)), dtype=torch.float64)
        for batch in self._rough_batches():
            for part in _parts(batch):
                moments += torch.stack([part.sum(0), part.square().sum(0)])
        # Beside a large mean, the offset would pass for a component if it were left in.
        self.offset, squares = stream.summed(moments) / count
        self.deviation = ((squares - self.offset.square()).clamp_min(0) * (count / (count - 1))).sqrt()

    @property
    def mean(self) -> Tensor:
        return self.rough_mean + self.offset

    def _rough_batches(self) -> Iterator[Tensor]:
        """The samples less the rough mean, in their own dtype."""
        return iter(self._kept) if self._kept else (batch - self.rough_mean for batch in self.stream)

    def _exact_batches(self, scale: Tensor, without: Tensor | None = None) -> Iterator[Tensor]:
        """The centred samples in float64, times `scale`, and less their parts along some orthonormal rows."""
        for batch in self.stream:
            for part in _parts(batch):
                part = part.to(torch.float64, copy=True).sub_(self.rough_mean).sub_(self.offset).mul_(scale)
                yield part if without is None else part.sub_(combine(project(part, without), without))

    def components(self, wanted: int, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The leading eigenvalues and eigenvectors of the scatter of the samples times `scale`."""
        if self.in_memory and (found := self._split_at_gap(wanted, scale)) is not None:
            return found
        like = self.stream.like
        uses_tf32 = like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if not (self._by_gram(wanted) or self._by_covariance(wanted) or uses_tf32):
            values, vectors = self._iterate_roughly(wanted, scale.to(like))
            bias = self.count * (self.offset * scale).square().sum()
            if are_resolved(values).all() and values[-1] >= 1000 * bias:
                return values, vectors
        self._kept = None
        values, vectors = self._resolve(wanted, scale, without=None)
        if len(values) < wanted:  # The offset came from rounded samples, and has to be as exact as the rest.
            sums = (part.sum(0) for part in self._exact_batches(torch.ones_like(scale)))
            self.offset = self.offset + self.stream.summed(sum(sums, torch.zeros_like(scale))) / self.count
        # Components too small to see beside the largest ones are found after those have been taken out.
        while len(values) < wanted:
            more_values, more_vectors = self._resolve(wanted - len(values), scale, without=vectors)
            values = torch.cat([values, more_values])
            vectors = orthonormal(torch.cat([vectors, more_vectors]))
        return values, vectors

    def _dominant_directions(self, wanted: int, scale: Tensor) -> Tensor | None:
        """A guess, from a few samples, at the orthonormal directions above the first wide gap in the spectrum."""
        if min(self.count, len(scale)) <= 2 * _PROBE_SIZE:
            return None
        (samples,) = self.stream
        probe = (samples[:: self.count // _PROBE_SIZE] - self.mean).mul_(scale)
        values, mixtures = leading(project(probe, probe), min(wanted, _PROBE_SIZE - 8))
        gaps = (values[:-1] > _DOMINANCE * values[1:]).nonzero()
        return orthonormal(combine(mixtures[: int(gaps[0]) + 1], probe)) if len(gaps) else None

    def _split_at_gap(self, wanted: int, scale: Tensor) -> tuple[Tensor, Tensor] | None:
        """The components of samples in which a few directions, such as a rigid motion, dwarf the rest, or None.

        Two passes in float64 take those directions out. What remains is solved in the samples' own dtype.
        """
        guess = self._dominant_directions(wanted, scale)
        if guess is None or self._kept is None:
            return None
        # One step of power iteration refines the guess, and a column of ones in the same product sums the samples.
        sums = guess.new_zeros(len(guess) + 1, len(scale))
        for part in self._exact_batches(scale):
            sums.addmm_(torch.nn.functional.pad(project(part, guess), (1, 0), value=1).T, part)
        self.offset, dominant = self.offset + sums[0] / (self.count * scale), orthonormal(sums[1:])

        (rest,), codes, self._kept = self._kept, [], None
        for part, target in zip(self._exact_batches(scale), _parts(rest), strict=True):
            codes.append(project(part, dominant))
            target.copy_(part.addmm_(codes[-1], dominant, alpha=-1))
        left, singular, rotation = torch.linalg.svd(torch.cat(codes), full_matrices=False)
        # The remainder's variances are too large by at most the part of it that follows the dominant codes.
        coupling = combine(left.T.to(rest), rest).double().square().sum()
        values, vectors = _Remainder(rest).components(wanted - len(dominant), torch.ones_like(scale))

        underflow = torch.finfo(rest.dtype).tiny / torch.finfo(rest.dtype).eps
        if values[0] > 1e-3 * singular[-1] ** 2 or coupling + underflow > 1e-3 * values[-1]:
            return None  # The probe was not typical of the samples, or the remainder is all but zero.
        return torch.cat([singular.square(), values]), orthonormal(torch.cat([rotation @ dominant, vectors]))

    def _resolve(self, wanted: int, scale: Tensor, without: Tensor | None) -> tuple[Tensor, Tensor]:
        """As many of the wanted components as one solution in float64 can tell, and at least one."""
        values, vectors = self._solve_exactly(wanted, scale, without)
        count = max(int(are_resolved(values).sum()), 1)
        return values[:count], vectors[:count]

    def _by_gram(self, wanted: int) -> bool:
        size = len(self.offset)
        # On very long samples, the QR factorisations of block Krylov cost more than a larger Gram matrix.
        most = max(_DIRECT_SIZE, 4 * wanted, min(10 * wanted, size // 20))
        return self.in_memory and self.count <= min(most, size)

    def _by_covariance(self, wanted: int) -> bool:
        return len(self.offset) <= max(_DIRECT_SIZE if self.in_memory else _DIRECT_STREAM_SIZE, 4 * wanted)

    def _iterate_roughly(self, wanted: int, scale: Tensor) -> tuple[Tensor, Tensor]:
        def multiply(rows: Tensor) -> Tensor:
            return self._scatter_times(rows * scale, self._rough_batches()) * scale

        return by_block_krylov(multiply, scale, wanted)

    def _solve_exactly(self, wanted: int, scale: Tensor, without: Tensor | None) -> tuple[Tensor, Tensor]:
        if self._by_gram(wanted):
            return from_gram(torch.cat(list(self._exact_batches(scale, without))), wanted)
        if self._by_covariance(wanted):
            products = (combine(x.T, x) for x in self._exact_batches(scale, without))
            return leading(self.stream.summed(sum(products, torch.zeros_like(scale).diag())), wanted)
        kept = [torch.cat(list(self._exact_batches(scale, without)))] if self.in_memory else None
        return by_block_krylov(
            lambda rows: self._scatter_times(rows, kept or self._exact_batches(scale, without)), scale, wanted
        )

    def _scatter_times(self, rows: Tensor, batches: Iterable[Tensor]) -> Tensor:
        return self.stream.summed(
            sum((combine(project(rows, x), x) for x in batches), torch.zeros_like(rows))
        )

    def rounding_variance(self, components: Tensor, scale: Tensor) -> Tensor:
        """The most variance that a few roundings of each sample could put along each of the components."""
        squares = (self.mean.square() + self.deviation.square()) * scale.double().square()
        along = project(components.double().square(), squares.unsqueeze(0)).squeeze(1)
        # This is the largest eigenvalue of white noise, by the law of Marchenko and Pastur.
        largest = along * (1 + (len(squares) / (self.count - 1)) ** 0.5) ** 2
        # Taking out the large components leaves traces of them in every direction.
        traces = (10 * torch.finfo(torch.float64).eps) ** 2 * (self.deviation * scale).square().sum()
        return torch.finfo(self.stream.like.dtype).eps ** 2 * largest + traces


class _Remainder(CenteredSamples):
    """Samples without their dominant directions. They are centred already, so they need no copy and no moments."""

    def __init__(self, rest: Tensor) -> None:
        self.stream, self.count, self.in_memory = SampleStream([rest], distributed=False), len(rest), True
        self.rough_mean, self.offset = self.stream.like, self.stream.like.double()
        self._kept = [rest]

    def _split_at_gap(self, wanted: int, scale: Tensor) -> None:
        """A second split would overwrite the only copy of these samples."""
