"""Parses the command line, and turns errors into one line."""

import argparse
import sys
from collections.abc import Sequence

from . import compare, demo, info, sdf


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m geomops", description="Fast, differentiable geometry ops."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {"compare": compare, "demo": demo, "info": info, "sdf": sdf}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        print(f"geomops: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("geomops: interrupted", file=sys.stderr)
        return 130
    return 0
