"""Runs a command with three simulated NPUs, of 48, 40 and 1 vector cores.

python -m tests.ascend.simulator pytest tests/ascend
"""

import os
import sys

from . import toolkit

os.environ.update(toolkit.make_environment(toolkit.build_toolkit()))
os.execvp(sys.argv[1], sys.argv[1:])
