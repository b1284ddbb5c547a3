"""Compiles a binding's hand-written declarations against the framework's own headers."""

import re
import subprocess

from serveops.builder import tools
from tests.support.snippets import ROOT


def assert_declarations_match(header, framework_headers, functions, cmake_variables, directory):
    """Fails if `header` declares one of `functions` with another return type than the framework.

    The same compilation includes a copy of `header` with wrong return types. The compiler must
    reject each of those, which shows that `framework_headers` do declare every function.
    """
    text = (ROOT / header).read_text()
    for function in functions:
        text, match_count = re.subn(rf"^\S+ (?={function}\()", "short ", text, flags=re.MULTILINE)
        assert match_count == 1, f"{header} must declare {function} once"
    mutated_header, source = directory / "mutated.h", directory / "declarations.cpp"
    mutated_header.write_text(text)
    includes = [*framework_headers, mutated_header, header]
    source.write_text("".join(f'#include "{name}"\n' for name in includes))

    command = [*tools.find_compiler().split(";"), "-std=c++20", "-fsyntax-only", f"-I{ROOT}"]
    command += [f"-isystem{path}" for path in cmake_variables["SERVEOPS_INCLUDE_DIRS"].split(";")]
    command += [f"-D{macro}" for macro in cmake_variables["SERVEOPS_DEFINITIONS"].split(";")]
    output = subprocess.run([*command, source], capture_output=True, text=True).stderr
    failed_files = re.findall(r"^(.+?):\d+:\d+: (?:fatal )?error:", output, flags=re.MULTILINE)
    assert failed_files == [str(mutated_header)] * len(functions), output
