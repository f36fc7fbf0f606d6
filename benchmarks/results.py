"""A results file: one row for each implementation of each run."""

import csv
import math
from pathlib import Path

FOLDER = Path(__file__).parent / "results"
KEY = "case", "size", "variant", "pass"
COLUMNS = (
    *("family", *KEY, "role", "meshes", "launch", "implementation", "version", "note"),
    *("median_ms", "q1_ms", "q3_ms", "rounds", "error", "peak_mb", "floor_ms"),
    *("copy_gb_per_s", "matmul_gflop_per_s", "machine", "instructions", "threads", "software", "commit"),
)


def read(path):
    """A run's key -> its rows."""
    runs = {}
    if path.exists():
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                runs.setdefault(tuple(row[column] for column in KEY), []).append(row)
    return runs


def text_of(value):
    return value if not isinstance(value, float) else "" if math.isnan(value) else f"{value:.4g}"


def write(path, runs):
    path.parent.mkdir(parents=True, exist_ok=True)
    # A run that is stopped while it writes keeps the earlier file.
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: text_of(x) for name, x in row.items()} for rows in runs for row in rows)
    partial.replace(path)


def update(path, key, rows, sizes):
    """The rows of a run replace its earlier ones whole, so that every ratio comes from one run.

    `sizes` lists the (case, size) that exist. It orders the file, and rows of any other are dropped.
    """
    runs, places = read(path) | {key: rows}, {size: place for place, size in enumerate(sizes)}
    kept = sorted((key for key in runs if key[:2] in places), key=lambda key: (places[key[:2]], key[2:]))
    write(path, [runs[key] for key in kept])
