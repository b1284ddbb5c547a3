"""Generates the parts of the manual that come from the code and the saved benchmark runs.

Run `python -m docs.generate` from the repository's root. The chart needs matplotlib.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from docs import figures
from serveops.bench.report.tables import format_table
from serveops.core.op_table import OPS

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/api.md", *figures.TABLES)
# With no names, a module's `__all__`, or else the public names that it defines.
MODULES: dict[str, tuple[str, ...]] = {
    "serveops": (),
    "serveops.fastdeploy": (),
    "serveops.distributed": (),
    "serveops.testing": (),
    "serveops.integrations.seeded_sampler": (),
    "serveops.integrations.sglang": ("register",),
    "serveops.integrations.transformers": ("patch", "unpatch"),
    "serveops.integrations.vllm": ("register",),
}
API_HEAD = """# API

`python -m docs.generate` writes this page from the docstrings. [Ops](ops.md#rules-for-every-op) has
the rules that every op follows, and [Errors and limits](errors.md) explains invalid input values.

`Tensor` is a NumPy array, a torch tensor or a Paddle tensor. `Ints` and `Reals` are one number for
all rows, or a sequence or tensor with one for each. In the examples, `np` is NumPy."""


def format_definition(node: Any, lines: list[str], name_prefix: str = "") -> str:
    """A function's or a class's declaration as the source has it, and its docstring."""
    is_class = isinstance(node, ast.ClassDef)
    declaration_lines = lines[
        node.lineno - 1 : node.lineno if is_class else node.body[0].lineno - 1
    ]
    for field in node.body if is_class else ():
        if isinstance(field, (ast.AnnAssign, ast.Assign)):
            declaration_lines += lines[field.lineno - 1 : field.end_lineno]
        elif getattr(field, "name", "") == "__init__":
            declaration_lines += lines[field.lineno - 1 : field.body[0].lineno - 1]
    code = "\n".join(line[node.col_offset :] for line in declaration_lines).removesuffix(":")
    text = re.sub(
        r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", ast.get_docstring(node) or "", flags=re.M
    )
    text = re.sub(
        r"^Attributes:\n((?: +.*\n?)+)",
        lambda block: re.sub(r"^    (\w[\w, ]*):", r"- `\1`:", block[1], flags=re.M),
        text,
        flags=re.M,
    )
    sections = [f"### `{name_prefix}{node.name}`", f"```python\n{code}\n```", text]
    for method in node.body if is_class else ():
        if (
            isinstance(method, ast.FunctionDef)
            and method.name[0] != "_"
            and ast.get_docstring(method)
        ):
            sections.append(format_definition(method, lines, f"{node.name}."))
    return "\n\n".join(filter(None, sections))


def format_api_section(module_name: str) -> str:
    module = importlib.import_module(module_name)
    names = (
        MODULES[module_name]
        or getattr(module, "__all__", None)
        or [
            name
            for name, value in vars(module).items()
            if name[0] != "_" and getattr(value, "__module__", "") == module_name
        ]
    )
    entries = {}
    for name in names:
        source = inspect.getsource(
            defining_module := inspect.getmodule(getattr(module, name)) or module
        )
        (node,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == name)
        # A family stays together, with its functions before their result classes.
        sort_key = (defining_module.__name__, isinstance(node, ast.ClassDef), node.lineno)
        entries[sort_key] = format_definition(node, source.splitlines())
    index = ", ".join(f"[`{name}`](#{name.lower()})" for name in sorted(names, key=str.lower))
    indexes = [index] if module_name == "serveops" else []  # The other sections are short.
    return "\n\n".join(
        [f"## `{module_name}`", *indexes, *(entries[key] for key in sorted(entries))]
    )


def format_support_table() -> str:
    return format_table(
        {
            "Backend": backend,
            "Checked": status,
            "Absent ops": ", ".join(f"`{op}`" for op in OPS if device not in OPS[op].devices)
            or "none",
        }
        for backend, device, status in (
            ("NumPy, torch CPU, Paddle CPU", "cpu", "run on hardware"),
            ("torch CUDA", "cuda", "run on hardware"),
            ("Paddle GPU", "cuda", "compiled only"),
            ("Ascend NPU", "npu", "simulated"),
        )
    )


def generate_page(page: str) -> str:
    if page == "docs/api.md":
        return "\n\n".join([API_HEAD, *map(format_api_section, MODULES)]) + "\n"
    text = (ROOT / page).read_text()
    tables = (
        {"## Support": format_support_table()} if page == "README.md" else figures.TABLES[page]()
    )
    for line_above, table in tables.items():
        text_before, text_after = text.split(f"{line_above}\n\n")
        text = f"{text_before}{line_above}\n\n{table}\n\n" + re.sub(
            r"\A(\|.*\n)*\n?", "", text_after
        )
    return text


if __name__ == "__main__":
    for page in PAGES:
        (ROOT / page).write_text(generate_page(page))
    figures.draw_charts()
