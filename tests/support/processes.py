"""Runs Python code in a subprocess."""

import os
import subprocess
import sys
import textwrap

from tests.support.snippets import ROOT


def run_python(code, *arguments, **options):
    """Returns the stdout and stderr of `code`."""
    return run_interpreter(
        "-c", textwrap.dedent(code), *arguments, stderr=subprocess.STDOUT, **options
    )


def run_interpreter(*arguments, cwd=ROOT, timeout=600, stderr=subprocess.PIPE, **environment):
    """Returns the stdout of a process that must exit with 0. Unsets variables that are None."""
    variables = {**os.environ, **environment}
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        timeout=timeout,
    )
    assert process.returncode == 0, f"{process.stdout[-6000:]}{(process.stderr or '')[-6000:]}"
    return process.stdout


def run_script(code, *arguments, **options):
    """Returns the stdout of `code`."""
    return run_interpreter("-c", textwrap.dedent(code), *arguments, **options)


def run_command(*command, cwd, **variables):
    """Returns the stdout of any program, which must exit with 0 and does not see PYTHONPATH."""
    inherited_variables = {
        name: value for name, value in os.environ.items() if name != "PYTHONPATH"
    }
    process = subprocess.run(
        command, cwd=cwd, env={**inherited_variables, **variables}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
