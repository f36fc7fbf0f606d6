"""Builds and loads device.cpp. Nothing here imports torch."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
BUILD = Path(__file__).parents[2] / "build" / "rehearsal"


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


@functools.cache
def obstacle():
    """Why the device cannot work in this process, or None."""
    if os.environ.get("GEOMOPS_REHEARSAL") == "0":
        return "GEOMOPS_REHEARSAL is 0"
    if sys.platform != "linux":
        return "it needs Linux"
    if any((_torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        return "it needs the CPU build of torch"
    if "torch" in sys.modules:
        return "torch was imported before it"  # Torch looks for its CUDA back end once, on import.
    return None


def _built():
    import fcntl  # Windows has none.

    torch = _torch_folder()
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-O1", "-shared", "-fPIC"]
    command += [str(SOURCE), "-isystem", f"{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"]
    command += ["-lc10", "-ltorch_cpu"]
    files = SOURCE, SOURCE.with_name("memory.h"), torch / "version.py"
    inputs = shlex.join(command).encode() + b"".join(file.read_bytes() for file in files)
    target = BUILD / f"device-{hashlib.sha256(inputs).hexdigest()[:10]}.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            unfinished = target.with_suffix(".part")
            subprocess.run([*command, "-o", str(unfinished)], check=True)
            unfinished.rename(target)
    return target


@functools.cache
def load():
    """The library, or None where there is an `obstacle`."""
    if obstacle():
        return None
    os.environ.setdefault("TRITON_INTERPRET", "1")
    return ctypes.CDLL(str(_built()))
