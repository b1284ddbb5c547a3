"""Code blocks of the docs, for the tests that run them."""

import re
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def read_snippet(page, heading, language):
    """Returns the only `language` code block under the second-level `heading` of docs/`page`."""
    text = (ROOT / "docs" / page).read_text()
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    [block] = re.findall(rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    return block


def read_python_blocks(path):
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / path).read_text(), re.DOTALL | re.MULTILINE
    )
    assert blocks
    return blocks


def read_documented_command(page, heading):
    """Returns the arguments of the command under `heading` in docs/`page`.

    The program is resolved in this Python's bin directory, which need not be on PATH.
    """
    program, *arguments = shlex.split(read_snippet(page, heading, "sh"))
    return [str(Path(sys.executable).with_name(program)), *arguments]
