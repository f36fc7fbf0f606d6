"""Refuses work that could never fit in memory."""

import contextlib
import os
from pathlib import Path

import torch


def host_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or the least limit of this process's control groups, as in a container or a job."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text(encoding="utf-8").splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 names no controllers. A container may see its own group as the top one.
        name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
        for folder in own, *own.parents:
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
                limits.append(int((root / "sys/fs/cgroup" / controllers / folder / name).read_bytes()))
    return min(limits)


def check_memory(what: str, size: float, device: torch.device) -> None:
    """Refuse at once what could never fit, rather than be killed on the way."""
    if size < 2**28:
        return
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_memory()
    if size > 0.9 * total:
        raise MemoryError(f"{what} needs {size / 1e9:,.1f} GB, but {device} has {total / 1e9:,.1f} GB in all")
