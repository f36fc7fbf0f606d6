"""Finds the cases, and lists the runs that they ask for."""

import functools
import importlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from .case import BOTH, DECLARED, FORWARD, VARIANTS, Case, Variant

CASES = Path(__file__).parent / "cases"


@functools.cache
def case_files():
    return [
        importlib.import_module(f"{__package__}.cases.{path.parent.name}.{path.stem}")
        for path in sorted(CASES.glob("*/*.py"))
    ]


@functools.cache
def all_cases():
    """In the order of their files, whichever file was imported first."""
    return [
        replace(case, family=file.__name__.split(".")[-2])
        for file in case_files()
        for case in DECLARED
        if case.build.__module__ == file.__name__
    ]


def left_out():
    """Public names without a case -> the reason, from each file's LEFT_OUT."""
    return {
        name: reason
        for file in case_files()
        for reason, names in getattr(file, "LEFT_OUT", {}).items()
        for name in names.split()
    }


@dataclass(frozen=True)
class Run:
    """One pass of one size. Its role is "first" (shown on the page), "tiny" or "other"."""

    case: Case
    size: tuple
    role: str
    passes: str
    variant_name: str = ""

    @property
    def variant(self):
        if count := re.fullmatch(r"(\d+) threads?", self.variant_name):
            return Variant(threads=int(count[1]))
        return VARIANTS[self.variant_name] if self.variant_name else Variant()

    @property
    def key(self):
        return self.case.name, self.case.size_name(self.size), self.variant_name, self.passes

    @property
    def id(self):
        """What `-k` matches."""
        name, size, variant, passes = self.key
        parts = self.case.family, name, self.role, size.replace(",", ""), variant, passes
        return "-".join(re.sub(r"[^\w+.]+", "_", part, flags=re.ASCII).strip("_") for part in parts if part)


def sizes_and_variants(case, device, everything, threads):
    sizes = case.gpu if device == "cuda" else case.sizes or [case.odd]
    for index, size in enumerate(sizes):
        role = "other" if index else "first"
        if threads:
            yield from ((size, role, f"{count} thread{'s' * (count > 1)}") for count in threads)
        else:
            also = case.gpu_also if device == "cuda" else () if index else case.also
            yield from ((size, role, variant) for variant in ("", *also))
    if device == "cpu" and not threads:
        yield case.tiny, "tiny", ""
        if everything and case.odd:
            role = "first" if case.odd == sizes[0] else "other"
            yield from ((case.odd, role, variant) for variant in ("", *case.variants))
        if everything:
            yield from ((size, "other", "") for size in case.more)


def all_runs(device="cpu", everything=False, threads=()):
    runs = {}
    for case in all_cases():
        for size, role, variant in sizes_and_variants(case, device, everything, threads):
            with_forward = BOTH in case.passes and (everything or role == "tiny")
            for passes in (FORWARD, BOTH) if with_forward else case.passes:
                run = Run(case, size, role, passes, variant)
                runs.setdefault(run.key, run)
    return list(runs.values())
