"""What a results file says of the machine and the code that were measured."""

import functools
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

from geomops.cli.info import backends, cpu_backend


def output_of(*command):
    try:
        return subprocess.run(
            command, capture_output=True, text=True, cwd=Path(__file__).parents[1]
        ).stdout.strip()
    except FileNotFoundError:
        return ""


def commit():
    """A copy of the sources without .git can name its commit in the environment."""
    sources = "benchmarks", "csrc", "geomops", "kernels", ":!benchmarks/results"
    changed = output_of("git", "status", "--porcelain", "--", *sources)
    found = output_of("git", "rev-parse", "--short", "HEAD") + "-dirty" * bool(changed)
    return os.environ.get("GEOMOPS_COMMIT") or found


@functools.cache
def machine(device):
    if device == "cuda":
        driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").split("\n")[0]
        name, instructions = (
            torch.cuda.get_device_name(),
            "sm_{}{}".format(*torch.cuda.get_device_capability()),
        )
        software = f", driver {driver}, CUDA {torch.version.cuda}, {backends()['Triton kernels']}"
    else:
        fields = dict(
            re.findall(r"^(Model name|CPU family):\s*(.*)$", output_of("lscpu"), flags=re.MULTILINE)
        )
        name = (
            f"{fields.get('Model name', platform.machine())} (family {fields.get('CPU family', 'unknown')})"
        )
        instructions, software, of_torch = cpu_backend(), "", torch.backends.cpu.get_cpu_capability().lower()
        if of_torch != instructions:
            instructions += f", torch on {of_torch}"
    software = f"torch {torch.__version__}{software}"
    return {"machine": name, "instructions": instructions, "software": software, "commit": commit()}


def results_name(device):
    facts = machine(device)
    return re.sub(r"\W+", "-", f"{facts['machine']} {facts['instructions']}".lower()) + ".csv"
