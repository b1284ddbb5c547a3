"""The `serveops` command. Each subcommand is a module with `add_arguments` and `run_command`."""

import argparse
import sys
from collections.abc import Sequence

import serveops
from serveops.cli import bench, build, demo, doctor, selfcheck
from serveops.core.broken_pipe import exit_on_broken_pipe

_COMMANDS = {"demo": demo, "doctor": doctor, "selfcheck": selfcheck, "build": build, "bench": bench}


@exit_on_broken_pipe()
def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="serveops")
    parser.add_argument("--version", action="version", version=serveops.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(arguments)
    try:
        return _COMMANDS[options.command].run_command(options)
    except serveops.BackendError as error:
        print(f"serveops: {error}", file=sys.stderr)
    except OSError as error:
        if error.filename is None:
            raise
        hint = "Check the path and its permissions."
        print(f"serveops: cannot use {error.filename}: {error.strerror}. {hint}", file=sys.stderr)
    return 1
