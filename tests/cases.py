"""Each family's cases*.py lists CASES for the contract suite.

One with Triton kernels also lists FULL_SIZE: (op, function, input shapes, dtypes) at sizes that users run,
whose launch configurations are compiled for real cards.
"""

import importlib
from pathlib import Path

from .case import for_cases

_FILES = sorted(Path(__file__).parent.glob("*/cases*.py"))
_MODULES = [importlib.import_module(f"tests.{file.parent.name}.{file.stem}") for file in _FILES]
CASES = [case for module in _MODULES for case in getattr(module, "CASES", ())]
FULL_SIZE = [entry for module in _MODULES for entry in getattr(module, "FULL_SIZE", ())]
every_case = for_cases()
main_cases = for_cases(lambda case: case.main)
