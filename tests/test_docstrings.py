"""Every public name has a docstring whose example runs. Examples may assume `torch` and `geomops`."""

import doctest
import inspect
import re

import pytest
import torch

import geomops

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (geomops, geomops.nn)
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
RESULT_TYPES = [name for name, value in PUBLIC.items() if hasattr(value, "_fields")]
CALLABLES = [name for name in PUBLIC if name not in RESULT_TYPES]


def undescribed(names, docstring):
    return [name for name in names if not re.search(rf"\b{name}\b", docstring)]


@pytest.mark.parametrize("name", CALLABLES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
    names = {"torch": torch, "geomops": geomops}
    for examples in doctest.DocTestFinder().find(PUBLIC[name], name, module=False, globs=names):
        runner.run(examples)
    assert ">>>" in PUBLIC[name].__doc__
    assert runner.failures == 0


@pytest.mark.parametrize("name", CALLABLES)
def test_every_argument_is_described(name):
    prose = PUBLIC[name].__doc__.partition(">>>")[0]
    parameters = inspect.signature(PUBLIC[name]).parameters
    assert undescribed(parameters.keys() - {"args", "kwargs"}, prose) == []


@pytest.mark.parametrize("name", RESULT_TYPES)
def test_every_field_is_described(name):
    docstring = PUBLIC[name].__doc__
    assert not docstring.startswith(f"{PUBLIC[name].__name__}("), "this is the docstring that Python makes up"
    assert undescribed(PUBLIC[name]._fields, docstring) == []
