"""The principal components of a stream of samples, each to its own relative accuracy."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from geomops._runtime.checks import all_finite
from geomops._runtime.layout import difference
from geomops.ops.skinning.basis_product import combine, project

from .eigenspace import are_resolved, by_block_krylov, from_gram, leading, orthonormal
from .sample_stream import SampleStream

_DIRECT_SIZE = 512  # Up to this many samples or features, one exact eigendecomposition is the fastest.
_PART_SIZE = 2**22  # The most numbers of a stream that are widened to float64 at once.


class CenteredSamples:
    """Samples less their mean. With `in_memory`, the stream is one batch, of which a copy may be kept."""

    def __init__(self, stream: SampleStream, count: int, in_memory: bool) -> None:
        self.stream, self.count, self.in_memory, like = stream, count, in_memory, stream.like
        self.rough_mean = (stream.summed(stream.total) / count).to(like)
        if not all_finite(self.rough_mean):
            element = int((~self.rough_mean.isfinite()).nonzero()[0])
            raise ValueError(f"samples must be finite, but element {element} of one is NaN or infinite")
        self._kept = [difference(batch, self.rough_mean) for batch in stream] if in_memory else None
        moments = like.new_zeros((2, len(like)), dtype=torch.float64)
        for batch in self._roughly():
            for part in batch.split(64):
                moments += torch.stack([part.sum(0), part.square().sum(0)])
        # The offset is what rounding took from the mean. Beside a large mean it would pass for a component.
        self.offset, squares = stream.summed(moments) / count
        self.mean = self.rough_mean + self.offset
        self.spread = ((squares - self.offset.square()).clamp_min(0) * (count / (count - 1))).sqrt()

    def _roughly(self) -> Iterator[Tensor]:
        return iter(self._kept) if self._kept else (batch - self.rough_mean for batch in self.stream)

    def _exactly(self, unit: Tensor, without: Tensor) -> Iterator[Tensor]:
        """In float64, times `unit`, and less their parts along some orthonormal rows."""
        for batch in self.stream:
            for part in batch.split(max(_PART_SIZE // len(unit), 64)):
                part = part.to(torch.float64, copy=True).sub_(self.rough_mean).sub_(self.offset).mul_(unit)
                yield part.sub_(combine(project(part, without), without)) if len(without) else part

    def components(self, wanted: int, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The leading eigenvalues and eigenvectors of the scatter of the samples times `unit`."""
        like = self.stream.like
        rounds_products = like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        if not (self._by_gram(wanted) or self._by_covariance(wanted) or rounds_products):
            values, vectors = self._iterate_roughly(wanted, unit.to(like))
            bias = self.count * (self.offset * unit).square().sum()
            if are_resolved(values).all() and values[-1] >= 1000 * bias:
                return values, vectors
        self._kept = None
        values, vectors = self._resolve(wanted, unit, without=unit.new_empty((0, len(unit))))
        if len(values) < wanted:  # The offset came from rounded samples, and has to be as exact as the rest.
            sums = (part.sum(0) for part in self._exactly(torch.ones_like(unit), without=vectors[:0]))
            self.offset = self.offset + self.stream.summed(sum(sums, torch.zeros_like(unit))) / self.count
        # Components too small to see beside the largest ones are found after those have been taken out.
        while len(values) < wanted:
            more_values, more_vectors = self._resolve(wanted - len(values), unit, without=vectors)
            values, vectors = (
                torch.cat([values, more_values]),
                orthonormal(torch.cat([vectors, more_vectors])),
            )
        return values, vectors

    def _resolve(self, wanted: int, unit: Tensor, without: Tensor) -> tuple[Tensor, Tensor]:
        """As many of the wanted components as one solution in float64 can tell, and at least one."""
        values, vectors = self._solve_exactly(wanted, unit, without)
        count = max(int(are_resolved(values).sum()), 1)
        return values[:count], vectors[:count]

    def _by_gram(self, wanted: int) -> bool:
        return self.in_memory and self.count <= min(max(_DIRECT_SIZE, 4 * wanted), len(self.mean))

    def _by_covariance(self, wanted: int) -> bool:
        return len(self.mean) <= max(_DIRECT_SIZE, 4 * wanted)

    def _iterate_roughly(self, wanted: int, unit: Tensor) -> tuple[Tensor, Tensor]:
        def multiply(rows: Tensor) -> Tensor:
            return self._scatter_times(rows * unit, self._roughly()) * unit

        return by_block_krylov(multiply, unit, wanted)

    def _solve_exactly(self, wanted: int, unit: Tensor, without: Tensor) -> tuple[Tensor, Tensor]:
        if self._by_gram(wanted):
            return from_gram(torch.cat(list(self._exactly(unit, without))), wanted)
        if self._by_covariance(wanted):
            products = (combine(x.T, x) for x in self._exactly(unit, without))
            return leading(self.stream.summed(sum(products, torch.zeros_like(unit).diag())), wanted)
        kept = list(self._exactly(unit, without)) if self.in_memory else None
        return by_block_krylov(
            lambda rows: self._scatter_times(rows, kept or self._exactly(unit, without)), unit, wanted
        )

    def _scatter_times(self, rows: Tensor, batches: Iterable[Tensor]) -> Tensor:
        return self.stream.summed(
            sum((combine(project(rows, x), x) for x in batches), torch.zeros_like(rows))
        )

    def rounding_variance(self, components: Tensor, scale: Tensor) -> Tensor:
        """The most variance that a few roundings of each sample could put along each of the components."""
        squares = (self.mean.square() + self.spread.square()) * scale.double().square()
        along = project(components.double().square(), squares.unsqueeze(0)).squeeze(1)
        # The largest eigenvalue of white noise, by Marchenko and Pastur.
        largest = along * (1 + (len(squares) / (self.count - 1)) ** 0.5) ** 2
        # Taking out the large components leaves traces of them in every direction.
        traces = (10 * torch.finfo(torch.float64).eps) ** 2 * (self.spread * scale).square().sum()
        return torch.finfo(self.stream.like.dtype).eps ** 2 * largest + traces
