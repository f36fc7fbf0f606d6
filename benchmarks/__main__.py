"""`python -m benchmarks [--cpu avx2] [OPTIONS]` runs the cases under pytest. See conftest.py for the options."""

import argparse
import os
import sys
from pathlib import Path

import pytest

# The libraries read these when they load, so they are set before torch is imported.
INSTRUCTION_SETS = {
    "avx2": {
        "GEOMOPS_CPU": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
    },
    "avx512": {"GEOMOPS_CPU": "avx512"},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cpu", choices=INSTRUCTION_SETS)
    options, others = parser.parse_known_args()
    # After a call, OpenBLAS's threads would keep spinning on the cores of the side that is timed next.
    os.environ["OPENBLAS_THREAD_TIMEOUT"] = "20"
    os.environ.update(INSTRUCTION_SETS.get(options.cpu, {}))
    # With pytest's log capture on, torch.compile would write out every graph.
    sys.exit(pytest.main([str(Path(__file__).parent), "-q", "--tb=short", "-p", "no:logging", *others]))
