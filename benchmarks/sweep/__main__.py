"""`python -m benchmarks.sweep`: checks and times each row in each variant, and updates the results file."""

import argparse
import csv
import re
import statistics
import sys
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.machine import machine
from benchmarks.setting import Setting
from benchmarks.work import BOTH, FORWARD

from . import PAIRS
from .pair import Scale
from .table import RESULTS, VARIANTS, line, read

SECONDS_PER_SIDE = 0.12
ROUNDED_TOLERANCE = 5e-2  # For bfloat16, which also rounds parameters and results.


def transposed(x):
    """The same values, with the first axis the fastest in memory."""
    axes = tuple(range(x.dim()))[::-1]
    return x.permute(axes).contiguous().permute(axes)


def steps(pair, inputs, passes, *functions):
    values = [x.detach().requires_grad_(passes == BOTH) for x in inputs]
    for parameter in pair.parameters:
        parameter.requires_grad_(passes == BOTH)
    for function in functions:
        step = measure.step_of(function, values, passes, pair.parameters)
        yield lambda step=step: step(values)


def error_of(pair, theirs, ours):
    if pair.error:
        return pair.error(theirs[0], ours[0])
    return max(measure.relative_error(a, b) for a, b in zip(theirs, ours, strict=True))


def medians(calls):
    """The sides take turns, so that a slow spell of the machine hits all of them."""
    once = [min(measure.seconds(call, "cpu") for _ in range(2)) for call in calls]
    rounds = min(max(int(SECONDS_PER_SIDE / max(once)), 3 if max(once) < 1 else 1), 15)
    times = [[] for _ in calls]
    for _ in range(rounds):
        for call, first, found in zip(calls, once, times, strict=True):
            repeats = range(max(int(SECONDS_PER_SIDE / rounds / first), 1))
            found.append(measure.seconds(lambda: [call() and 0 for _ in repeats], "cpu") / len(repeats))  # noqa: B023
    return [statistics.median(found) for found in times]


def build(name, setting, size, dtype):
    torch.manual_seed(0)
    return PAIRS[name](Scale(setting, size, dtype))


def measure_variant(name, label, setting, timed):
    variant = VARIANTS[label]
    pair = build(name, setting, variant.size, variant.dtype)
    varies_input = variant.strided or variant.dtype != torch.float32
    if (variant.compiled and not pair.compiles) or (varies_input and pair.sizes_only):
        return
    inputs = [x.to(variant.dtype) for x in pair.inputs]
    inputs = list(map(transposed, inputs)) if variant.strided else inputs
    # Plain formulas lose their digits in bfloat16, so the check runs them in float32 on the same numbers.
    rounded = variant.dtype == torch.bfloat16
    judge = build(name, setting, variant.size, torch.float32) if rounded else pair
    for passes in (FORWARD, BOTH)[: 1 + pair.differentiable]:
        sides = [pair.ours, pair.plain]
        if variant.compiled:
            torch.compiler.reset()
            sides[0] = torch.compile(lambda *x: pair.ours(*x), fullgraph=True)
            if pair.compiles != "ours":
                sides.append(torch.compile(lambda *x: pair.plain(*x)))
        calls = list(steps(pair, inputs, passes, *sides))
        (expected,) = steps(judge, [x.float() if rounded else x for x in inputs], passes, judge.plain)
        error = error_of(judge, expected(), calls[0]())
        if not error <= max(pair.tolerance, ROUNDED_TOLERANCE if rounded else 0):
            raise AssertionError(f"{name}, {label}, {passes}: the results differ by {error:.3g}")
        ours, *peers = medians(calls) if timed else (1, 1)
        figures = {"ms": ours * 1e3, "peer_ms": min(peers) * 1e3, "error": error}
        names = {"row": name, "variant": label, "pass": passes, "peer": pair.peer}
        yield names | {key: f"{value:.4g}" for key, value in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--meshes", type=Path, help="a folder of meshes (default: generated shapes)")
    parser.add_argument("--rows", default="", help="a regular expression (default: all)")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--results", type=Path, default=RESULTS, help="the CSV file to update")
    parser.add_argument("--check", action="store_true", help="only compare the results")
    options = parser.parse_args()
    setting, threads = Setting("cpu", options.meshes, tiny=False), torch.get_num_threads()
    facts = machine("cpu")
    results = {key: row for key, row in read(options.results).items() if row["hardware"] == facts["hardware"]}
    for name in filter(re.compile(options.rows).search, PAIRS):
        for label in options.variants:
            torch.set_num_threads(1 if VARIANTS[label].one_thread else threads)
            try:
                results |= {
                    (name, label, row["pass"]): row | facts
                    for row in measure_variant(name, label, setting, not options.check)
                }
            except ImportError as missing:
                print(f"{name}, {label} is skipped: {missing}", file=sys.stderr)
        if not options.check:
            print(line(results, name), flush=True)
            with options.results.open("w", encoding="utf-8", newline="") as file:
                writer = csv.DictWriter(file, next(iter(results.values())), lineterminator="\n")
                writer.writeheader()
                writer.writerows(row for row in results.values() if row["row"] in PAIRS)


if __name__ == "__main__":
    main()
