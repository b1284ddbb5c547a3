"""The table of ops in csrc_common/ops.def, which documents its syntax."""

import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the native sources inside the package; a checkout has them beside it.
SOURCE_DIR = _PACKAGE / "_source" if (_PACKAGE / "_source").is_dir() else _PACKAGE.parent


class Parameter(NamedTuple):
    type: str
    name: str
    written: bool


class Signature(NamedTuple):
    op: str
    overload: str  # Empty for the default overload.
    devices: tuple[str, ...]  # A subset of "cpu", "cuda" and "npu".
    parameters: tuple[Parameter, ...]
    results: tuple[str, ...]
    revision: int
    private: bool

    @property
    def name(self) -> str:
        return f"{self.op}_{self.overload}" if self.overload else self.op

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]

    @property
    def written(self) -> list[str]:
        return [parameter.name for parameter in self.parameters if parameter.written]


def _parse_table(table: str) -> dict[str, Signature]:
    signatures: dict[str, Signature] = {}
    entry_pattern = re.compile(
        r'^(OP_?|PRIVATE|OVERLOAD)\((\w+), ([\w |]+),((?:\s*".*")+)\)', re.MULTILINE
    )
    for macro, name, devices_or_overload, literals in entry_pattern.findall(table):
        arguments, results = "".join(re.findall(r'"(.*)"', literals)).split(" -> ")
        parameters = tuple(
            Parameter(type_name, argument, "!" in modifiers)
            for type_name, modifiers, argument in re.findall(r"(\w+)([^\s,;]*) (\w+)", arguments)
        )
        overload = devices_or_overload if macro == "OVERLOAD" else ""
        signature = Signature(
            f"{name}_" if macro == "OP_" else name,
            overload,
            signatures[name].devices
            if overload
            else tuple(devices_or_overload.lower().split(" | ")),
            parameters,
            tuple(re.findall(r"\w+", results)),
            revision=arguments.count(";") + 1,
            private=macro == "PRIVATE",
        )
        signatures[signature.name] = signature
    return signatures


# All entries, and the public ops alone.
SIGNATURES = _parse_table((SOURCE_DIR / "csrc_common" / "ops.def").read_text(encoding="utf-8"))
OPS = {name: entry for name, entry in SIGNATURES.items() if not (entry.overload or entry.private)}
