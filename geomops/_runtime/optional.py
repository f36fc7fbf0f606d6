"""Imports an extra on first use."""

import importlib
from types import ModuleType


def optional_module(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        package = name.split(".")[0].replace("_", "-")
        raise ImportError(f"{purpose} needs {package}. Run `pip install {package}`.") from error
