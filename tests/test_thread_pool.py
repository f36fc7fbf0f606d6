"""The threads of a build without OpenMP. `make test-clang` runs all kernels on them."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[1] / "csrc"
PROGRAM = """
#include <cassert>
#include <set>
#include <sys/wait.h>
#include "common/threads.h"
using namespace geomops;

size_t threads_used(int threads, int workers) {
  context.threads = threads;
  std::vector<std::thread::id> ids(workers);
  run_workers(workers, [&](int worker) {
    int inner = 0;
    run_workers(3, [&](int) { ++inner; });
    if (inner == 3) ids[worker] = std::this_thread::get_id();
  });
  assert(context.threads == threads && !std::count(ids.begin(), ids.end(), std::thread::id()));
  return std::set(ids.begin(), ids.end()).size();
}

void rounds() {
  for (int i = 0; i < 300; ++i) {
    const int threads = 1 + i % 5, workers = 1 + i % 7;
    assert(threads_used(threads, workers) == size_t(std::min(threads, workers)));
  }
}

int main() {
  std::thread other(rounds);
  rounds();
  other.join();
  try {
    run_workers(4, [](int worker) { if (worker == 3) fail("thrown"); });
    return 1;
  } catch (const std::invalid_argument&) {}
  if (fork() == 0) return threads_used(3, 3) != 3;
  int status;
  wait(&status);
  return status != 0;
}
"""


@pytest.mark.skipif(not SOURCES.exists(), reason="needs the checkout")
def test_workers_get_threads_of_their_own_when_nested_concurrent_or_forked(tmp_path):
    (tmp_path / "pool.cpp").write_text(PROGRAM)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run(
        [*compiler, "-std=c++17", "-pthread", f"-I{SOURCES}", "pool.cpp"], cwd=tmp_path, check=True
    )
    assert subprocess.run([tmp_path / "a.out"], timeout=120).returncode == 0
