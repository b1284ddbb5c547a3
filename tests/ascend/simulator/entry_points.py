"""Wraps each kernel in an entry point, as CANN's build does.

Usage: entry_points.py OUTPUT_FILE SOURCE...
"""

import re
import sys
from pathlib import Path

KERNEL_PATTERN = re.compile(r'extern "C" __global__ __aicore__ void (\w+)\((\w+) \w+\)')
ARGUMENT_INCLUDE_PATTERN = re.compile(r'#include "csrc_ascendc/arguments/.*')

# CANN adds a pointer after the kernel's arguments.
ENTRY_TEMPLATE = """
extern "C" void {name}({args});
extern "C" __attribute__((visibility("default"))) const model::Entry entry_{name}{{
    "{name}", sizeof({args}) + sizeof(void*),
    [](const void* args) {{ {name}(*static_cast<const {args}*>(args)); }}}};
"""


def write_entry_points(output_path, source_paths):
    output_lines = ['#include "machine.h"']
    for source_path in source_paths:
        source_text = source_path.read_text()
        # CANN allows one kernel per file.
        [(kernel_name, argument_type)] = KERNEL_PATTERN.findall(source_text)
        output_lines += [
            *ARGUMENT_INCLUDE_PATTERN.findall(source_text),
            ENTRY_TEMPLATE.format(name=kernel_name, args=argument_type),
        ]
        # CANN 8.5 and 9.0 add a dump pointer to the wrapper of a kernel that calls printf.
        if "AscendC::printf" in source_text:
            output_lines.append("extern void* dumpAddr;")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text("\n".join(output_lines))


if __name__ == "__main__":
    write_entry_points(Path(sys.argv[1]), [Path(source) for source in sys.argv[2:]])
