"""Each module lists CASES for the contract suite.

One with Triton kernels also lists FULL_SIZE: (op, function, input shapes, dtypes) at sizes that users run,
whose launch configurations are compiled for real cards.
"""

import importlib
import pkgutil

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
CASES = [case for module in _MODULES for case in getattr(module, "CASES", ())]
FULL_SIZE = [entry for module in _MODULES for entry in getattr(module, "FULL_SIZE", ())]
