"""Each module has `works(setting)`, which yields what to measure."""

import importlib
import pkgutil


def all_works(setting):
    for module in pkgutil.iter_modules(__path__):
        yield from importlib.import_module(f"{__name__}.{module.name}").works(setting)
