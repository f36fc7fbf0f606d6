"""Finds the accesses of one kernel launch that are out of bounds, or whose order a card does not fix.

The programs run one after another. Atomics cut each program into epochs, and every element remembers the epochs
that read and wrote it. An access races with an earlier one unless that one's epoch is `ordered` before it: by
being of the same program, or through a release and an acquire of one address.
"""

import functools
import math

import numpy as np

from . import DeviceFault

NEVER = 0  # The epoch of an element that nothing has touched.


class _Region:
    """A stretch of memory that some arguments cover."""

    def __init__(self, start, end, width):
        self.start, self.end, self.width = start, end, width
        self.is_written = False

    @functools.cached_property
    def epochs(self):
        """Of each element: its last store, its last atomic, and a load."""
        count = math.ceil((self.end - self.start) / self.width)
        return {kind: np.zeros(count, np.int32) for kind in ("store", "atomic", "load")}


def _regions(tensors):
    spans = sorted(
        (
            x.data_ptr(),
            1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True)),
            x.itemsize,
        )
        for x in tensors
        if x.numel()
    )
    regions = []
    for start, count, width in spans:
        if regions and start < regions[-1].end:
            last = regions[-1]
            last.end, last.width = max(last.end, start + count * width), min(last.width, width)
        else:
            regions.append(_Region(start, start + count * width, width))
    return regions


class Accesses:
    def __init__(self, tensors):
        self.regions = _regions(tensors)
        self.epoch, self.ordered = NEVER, np.ones(1, bool)
        self.released = {}  # By address: the epochs that acquiring it orders.
        self.recent_stores = []  # Of this program since its last barrier: (region, elements).

    def start_program(self):
        self.ordered[NEVER + 1 :] = False
        self._start_epoch()
        self.barrier()

    def _start_epoch(self):
        self.epoch += 1
        self.ordered = np.append(self.ordered, True)

    def barrier(self):
        self.recent_stores = []

    def load(self, addresses, width):
        for region, elements in self._locate("load", addresses, width):
            if region.is_written:
                self._check_order("load", region, elements, "store", "atomic")
                self._check_threads(region, elements)
            # An earlier load that is not ordered before this one stays, as a later store would race with it.
            loads = region.epochs["load"]
            loads[elements[self.ordered[loads[elements]]]] = self.epoch

    def store(self, addresses, width, values):
        order = np.argsort(addresses, kind="stable")
        repeated, bits = np.diff(addresses[order]) == 0, values[order].view(f"u{values.itemsize}")
        if (bits[1:] != bits[:-1])[repeated].any():
            raise DeviceFault("race: the lanes of a store write different values to one address")
        for region, elements in self._locate("store", addresses, width):
            self._write("store", region, elements, "store", "atomic", "load")
            self.recent_stores.append((region, elements))

    def atomic(self, addresses, width, order):
        """`order` is RELAXED, ACQUIRE, RELEASE or ACQUIRE_RELEASE. Only a single counter or lock orders others."""
        address = int(addresses[0]) if len(addresses) == 1 else None
        if "ACQUIRE" in order and address in self.released:
            self.ordered[: len(self.released[address])] |= self.released[address]
        for region, elements in self._locate("atomic", addresses, width):
            self._write("atomic", region, elements, "store", "load")
        if "RELEASE" in order and address is not None:
            earlier, self.released[address] = self.released.get(address, ()), self.ordered.copy()
            self.released[address][: len(earlier)] |= np.asarray(earlier, bool)
            self._start_epoch()
        if address is not None:
            self.barrier()  # One thread does it, and the others wait for its result.

    def _write(self, kind, region, elements, *conflicting):
        self._check_order(kind, region, elements, *conflicting)
        region.epochs[kind][elements], region.is_written = self.epoch, True

    def _check_order(self, kind, region, elements, *conflicting):
        for other in conflicting:
            if not self.ordered[region.epochs[other][elements]].all():
                raise DeviceFault(f"race: one program's {kind} meets another's {other}")

    def _check_threads(self, region, elements):
        """A block of the same addresses falls on the same threads. Any other needs a barrier after the store."""
        for stored_region, stored in self.recent_stores:
            if (
                stored_region is region
                and not np.array_equal(stored, elements)
                and np.isin(elements, stored).any()
            ):
                raise DeviceFault("race: a load meets a store of other threads, with no tl.debug_barrier()")

    def _locate(self, kind, addresses, width):
        """Each region that the addresses touch, with their elements in it."""
        while addresses.size:
            lowest, highest = int(addresses.min()), int(addresses.max())
            region = next((x for x in self.regions if x.start <= lowest <= x.end - width), None)
            if region is None:
                raise DeviceFault(f"a {kind} is out of bounds")
            if highest <= region.end - width:
                inside, addresses = addresses, addresses[:0]
            else:
                is_inside = addresses <= region.end - width
                inside, addresses = addresses[is_inside], addresses[~is_inside]
            yield region, (inside - region.start).view(np.int64) // region.width
