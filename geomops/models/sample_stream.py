"""Samples that are read in several passes, here and on other ranks."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from geomops._runtime.checks import as_tensor, check_floating
from geomops._runtime.dtypes import at_least_float32


def as_samples(samples: Any) -> Tensor:
    """An (N, ...) tensor from one, or from a list of samples."""
    if isinstance(samples, list | tuple):
        rows = [as_tensor(sample) for sample in samples]
        for i, row in enumerate(rows):
            if row.shape != rows[0].shape:
                raise ValueError(
                    f"sample {i} has shape {tuple(row.shape)}, but sample 0 has {tuple(rows[0].shape)}"
                )
        samples = torch.stack(rows) if rows else torch.empty(0, 1)
    samples = as_tensor(samples).detach()
    check_floating("samples", samples)
    if samples.dim() < 2 or samples.shape[1:].numel() == 0:
        raise ValueError(
            f"samples must have a shape (N, ...) with numbers in each, got {tuple(samples.shape)}"
        )
    return at_least_float32(samples)


class SampleStream:
    """Iterates over (n, D) batches. Those of a one-shot iterator are kept in a temporary file."""

    def __init__(self, batches: Iterable[Any], distributed: bool) -> None:
        if hasattr(batches, "shape"):
            raise TypeError("batches is one array; use fit, or split it into batches")
        self.batches, self.distributed = batches, distributed
        self.shape: torch.Size | None = None
        self.count = 0
        self._spool = tempfile.TemporaryFile() if isinstance(batches, Iterator) else None  # noqa: SIM115
        self._sizes: list[int] = []
        for batch in self._read():
            if self._spool is not None:
                batch.cpu().numpy().tofile(self._spool)
                self._sizes.append(len(batch))
            self._survey(batch)
        if self.shape is None:
            raise ValueError(
                "batches is empty" + ("; every rank needs at least one batch" if distributed else "")
            )

    def _read(self) -> Iterator[Tensor]:
        for given in self.batches:
            batch = as_samples(self._unwrapped(given))
            if self.shape is None:
                self.shape, self.like = batch.shape[1:], batch.new_zeros(batch.shape[1:].numel())
                self.total = self.like.double()
            if batch.shape[1:] != self.shape:
                raise ValueError(
                    f"a batch has samples of shape {tuple(batch.shape[1:])}, but the first had {tuple(self.shape)}"
                )
            yield batch.flatten(1).to(self.like)

    def _unwrapped(self, given: Any) -> Any:
        """A list of arrays could be samples, or an input and its labels, and a wrong guess would go unseen."""
        if not isinstance(given, list | tuple) or not any(hasattr(part, "shape") for part in given):
            return given
        collated = isinstance(self.batches, DataLoader) and self.batches.collate_fn is default_collate
        if collated and len(given) == 1:  # A TensorDataset gives each batch inside a list.
            return given[0]
        raise TypeError(
            f"each batch must be one (n, ...) array, got a {type(given).__name__} of {len(given)}. Take the "
            "inputs from pairs, as in (x for x, y in loader), and join samples with torch.stack."
        )

    def _survey(self, batch: Tensor) -> None:
        self.count += len(batch)
        for part in batch.split(256):  # Short float32 sums keep their digits.
            self.total = self.total + part.sum(0)

    def __iter__(self) -> Iterator[Tensor]:
        seen = 0
        for batch in self._read() if self._spool is None else self._replay(self._spool):
            seen += len(batch)
            yield batch
        if seen != self.count:
            raise ValueError(f"batches gave {self.count} samples on one pass and {seen} on another")

    def _replay(self, spool: Any) -> Iterator[Tensor]:
        spool.seek(0)
        for size in self._sizes:
            batch = torch.empty((size, len(self.like)), dtype=self.like.dtype, device="cpu")
            spool.readinto(batch.numpy().reshape(-1))
            yield batch.to(self.like.device)

    def summed(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks."""
        if self.distributed:
            tensor = tensor.contiguous()
            torch.distributed.all_reduce(tensor)
        return tensor

    def close(self) -> None:
        if self._spool is not None:
            self._spool.close()
