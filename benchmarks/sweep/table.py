"""The sweep's variants, and its results as a table."""

import csv
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.work import BOTH, FORWARD

from .pair import LARGE, ODD, PAIRS, TINY

RESULTS = Path(__file__).parent / "results.csv"


class Variant(NamedTuple):
    size: int = ODD
    dtype: torch.dtype = torch.float32
    strided: bool = False
    one_thread: bool = False
    compiled: bool = False


VARIANTS = {
    "tiny": Variant(TINY),
    "odd": Variant(),
    "large": Variant(LARGE),
    "float64": Variant(dtype=torch.float64),
    "bfloat16": Variant(dtype=torch.bfloat16),
    "strided": Variant(strided=True),
    "1-thread": Variant(one_thread=True),
    "compiled": Variant(compiled=True),
}


def read(path):
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", newline="") as file:
        return {(row["row"], row["variant"], row["pass"]): row for row in csv.DictReader(file)}


def speed_up(row):
    ratio = float(row["peer_ms"]) / float(row["ms"])
    text = f"{ratio:.0f}" if ratio >= 9.95 else f"{ratio:.1f}"
    return f"**{text}**" if float(text) < 1 else text


def line(results, name):
    groups = [[results.get((name, label, passes)) for passes in (FORWARD, BOTH)] for label in VARIANTS]
    peers = {row["peer"] for group in groups for row in group if row} - {"plain PyTorch"}
    cells = [" / ".join(speed_up(row) for row in group if row) for group in groups]
    return "| " + " | ".join([name + "".join(f" ({peer})" for peer in sorted(peers)), *cells]) + " |"


def table():
    results = read(RESULTS)
    first = next(iter(results.values()))
    head = ["| Row | " + " | ".join(VARIANTS) + " |", "| --- |" + " ---: |" * len(VARIANTS)]
    return "\n".join(
        [f"{first['hardware']}, torch {first['torch']}.", "", *head, *(line(results, name) for name in PAIRS)]
    )
