"""Compares an engine's signatures with those that a plugin was written for.

Signatures are parsed from the source files. So `serveops doctor` reaches the plugin's own result
without importing the engine, and a plugin does not change the engine's import order.
"""

import ast
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class PatchTarget(NamedTuple):
    """A class that a plugin subclasses or patches; with `class_name=None`, a module's functions."""

    module: str
    class_name: str | None
    signatures: Mapping[str, tuple[str, ...]]  # Parameter names, by function name.

    def get_source_path(self) -> Path | None:
        """Returns the module's source file, or None if the engine or the module is missing."""
        package, *submodules = self.module.split(".")
        if (directory := get_package_directory(package)) is None:
            return None
        path = directory.joinpath(*submodules)
        return next(filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py")), None)

    def parse_statements(self) -> list[ast.stmt]:
        """Returns the body of the class or module, which is empty if it does not exist."""
        path = self.get_source_path()
        statements = ast.parse(path.read_bytes()).body if path else []
        if self.class_name is None:
            return statements
        return [
            member
            for statement in statements
            if isinstance(statement, ast.ClassDef) and statement.name == self.class_name
            for member in statement.body
        ]

    def get_incompatibility_reason(self) -> str | None:
        """Names the first expected function that is missing or has other parameters."""
        if self.get_source_path() is None:
            return f"the module {self.module} does not exist"
        actual_signatures = {
            function.name: tuple(
                node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)
            )
            for function in self.parse_statements()
            if isinstance(function, ast.FunctionDef)
        }
        for name, expected_parameters in self.signatures.items():
            if actual_signatures.get(name) != expected_parameters:
                actual_signature = (
                    f"({', '.join(actual_signatures[name])})"
                    if name in actual_signatures
                    else "no such function"
                )
                owner = self.class_name or self.module
                expected_signature = f"{owner}.{name}({', '.join(expected_parameters)})"
                return f"expected {expected_signature}, found {actual_signature}"
        return None


def get_package_directory(package: str) -> Path | None:
    """Finds a top-level package without importing it."""
    spec = importlib.util.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def find_incompatibility(*targets: PatchTarget) -> str | None:
    """Returns the reason of the first incompatible target, or None if all are compatible."""
    return next(filter(None, (target.get_incompatibility_reason() for target in targets)), None)
