"""What a user is told when the CUDA module cannot run on their machine."""

import os
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from geomops._runtime import native
from geomops.cli import info

needs_module = pytest.mark.skipif(not native.is_built("cuda"), reason="the CUDA module is not built")

OLD_DRIVER = 'extern "C" int cuDriverGetVersion(int* version) { *version = 10020; return 0; }'


@needs_module
@pytest.mark.skipif(torch.version.cuda is not None, reason="torch would load the stand-in driver too")
def test_info_names_a_driver_that_is_too_old(tmp_path):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=OLD_DRIVER, text=True, check=True)
    output = subprocess.check_output(
        [sys.executable, "-m", "geomops", "info"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        text=True,
    )
    assert "driver is too old" in output and "supports CUDA 10.2" in output


@needs_module
def test_info_names_the_toolkit_of_a_usable_module():
    assert info.backends()["CUDA module"].startswith("built with CUDA 1")


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (35, "driver is too old.*12.4.*built with CUDA 12.8"),
        (222, "driver is too old"),
        (209, "card is too old"),
    ],
)
def test_the_first_call_says_why_kernels_do_not_load(status, message, monkeypatch):
    module = types.SimpleNamespace(
        toolkit_version=lambda *_: 12080, driver_version=lambda *_: 12040, load_status=lambda *_: status
    )
    monkeypatch.setitem(sys.modules, "geomops._runtime._cuda", module)
    with pytest.raises(RuntimeError, match=message):
        native.cuda_module.__wrapped__()


def test_an_amd_card_is_told_that_cuda_ops_need_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(RuntimeError, match="AMD"):
        native.cuda_module.__wrapped__()
