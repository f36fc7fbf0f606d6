"""Each run is a test, so that pytest selects them, reports a failed check, and goes on."""

from dataclasses import replace

import pytest

from . import measure, results
from .harness import Trial
from .machine import machine, results_name
from .runs import all_cases


def test_speed(options, run):
    if options.tiny:
        run = replace(run, size=run.case.tiny)
    path = options.results or results.FOLDER / results_name(options.device)
    if options.resume and run.key in results.read(path):
        pytest.skip("the results file has it")
    with measure.on_threads(run.variant.threads):
        try:
            without = "others" if options.warm else options.without
            trial = Trial(run, options.device, options.meshes, options.all, without)
            if options.warm and not trial.compiles():
                pytest.skip("nothing in it compiles")
            trial.check()
        except ImportError as missing:
            pytest.skip(str(missing))
        if options.check or options.warm:
            return
        # Tiny calls are many and steady, so they get less time.
        seconds = 0 if options.tiny else options.seconds / (5 if run.role == "tiny" else 1)
        rows = [row | machine(options.device) for row in trial.rows(seconds)]
    if options.results or not options.tiny:
        sizes = [
            (case.name, case.size_name(size))
            for case in all_cases()
            for size in (*case.sizes, case.odd, case.tiny, *case.more, *case.gpu)
            if size is not None
        ]
        results.update(path, run.key, rows, list(dict.fromkeys(sizes)))
