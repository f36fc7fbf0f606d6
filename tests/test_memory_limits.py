import pytest
import torch

import geomops
from geomops._runtime import memory

LIMIT = 5 * 10**8
SYSTEMS = {
    "container": ("0::/", {"memory.max": LIMIT}),
    "job": ("0::/jobs/7/step", {"jobs/7/step/memory.max": "max", "jobs/7/memory.max": LIMIT}),
    "version 1": ("5:cpu,cpuacct:/a\n4:memory:/docker/a:b", {"memory/memory.limit_in_bytes": LIMIT}),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_limit_on_the_process_counts(tmp_path, system):
    memberships, limits = SYSTEMS[system]
    files = {"proc/self/cgroup": memberships} | {f"sys/fs/cgroup/{name}": n for name, n in limits.items()}
    assert memory.host_memory(tmp_path) > LIMIT
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.host_memory(tmp_path) == LIMIT


def test_a_grid_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: LIMIT)
    with pytest.raises(MemoryError, match=r"0\.5 GB in all"):
        geomops.sample_grid(lambda p: torch.ones(len(p)), geomops.Grid(0, 1, (600,) * 3))
