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
            command, capture_output=True, text=True, cwd=Path(__file__).parent
        ).stdout.strip()
    except FileNotFoundError:
        return ""


def results_name(device, by_threads=False):
    if device == "cuda":
        return re.sub(r"\W+", "-", torch.cuda.get_device_name().lower()) + ".csv"
    return "cpu-threads.csv" if by_threads else "cpu.csv"


@functools.cache
def machine(device):
    if device == "cuda":
        driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader").split("\n")[0]
        software = f"driver {driver}, CUDA {torch.version.cuda}, {backends()['Triton kernels']}"
        hardware = f"{torch.cuda.get_device_name()}, {software}"
    else:
        fields = dict(
            re.findall(r"^(Model name|CPU family):\s*(.*)$", output_of("lscpu"), flags=re.MULTILINE)
        )
        name = (
            f"{fields.get('Model name', platform.machine())} (family {fields.get('CPU family', 'unknown')})"
        )
        hardware = f"{name}, {cpu_backend()}, {torch.get_num_threads()} threads"
    # A copy of the sources without .git can name its commit in the environment.
    commit = os.environ.get("GEOMOPS_COMMIT") or output_of(
        "git", "describe", "--always", "--dirty", "--exclude=*"
    )
    return {"hardware": hardware, "torch": torch.__version__, "commit": commit}
