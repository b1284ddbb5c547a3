"""Imports and includes follow the order of the layers."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support.snippets import ROOT

# A module may import from its own layer and from those before it.
LAYERS = (
    ("serveops.core", "serveops.reference"),
    ("serveops.builder",),
    ("serveops.backends",),
    ("serveops",),
    ("serveops.testing", "serveops.integrations"),
    ("serveops.bench",),
    ("serveops.cli", "serveops.__main__", "paddle_ops", "ascend_ops"),
    ("tests",),
)
FRAMEWORK_HEADER = re.compile(r"(ATen|c10|torch|torch_npu|paddle)/")
VENDOR_HEADER = re.compile(r"cuda|cub/|acl|kernel_operator")


def get_layer(module):
    matching_layers = [
        (len(name), layer)
        for layer, names in enumerate(LAYERS)
        for name in names
        if f"{module}.".startswith(f"{name}.")
    ]
    return max(matching_layers, default=(0, -1))[1]


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, whose layer is not checked"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", ["serveops", "paddle_ops", "ascend_ops"])
def test_modules_import_only_lower_layers(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    for path in paths:
        layer = get_layer(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert not [name for name in list_imports(path) if get_layer(name) > layer], path


@pytest.mark.parametrize("directory", ["csrc_common", "csrc_cpu", "csrc_cuda", "csrc_ascendc"])
def test_kernels_include_no_framework_and_no_other_kernels(directory):
    text = "".join(path.read_text() for path in (ROOT / directory).rglob("*.*"))
    headers = set(re.findall(r'#include [<"](.*)[>"]', text))
    assert {name.split("/")[0] for name in headers if name.startswith("csrc_")} == {
        directory,
        "csrc_common",
    }
    assert not list(filter(FRAMEWORK_HEADER.match, headers))
    if directory in ("csrc_common", "csrc_cpu"):
        assert not list(filter(VENDOR_HEADER.match, headers))


def test_test_modules_do_not_import_each_other():
    for path in (ROOT / "tests").rglob("test_*.py"):
        modules = [name for name in list_imports(path) if re.match(r"tests\.(.*\.)?test_", name)]
        assert not modules, path


def test_import_and_numpy_calls_load_no_framework():
    program = """
import sys
class ImportGuard:
    def find_spec(self, name, path, target=None):
        assert name not in ("torch", "paddle", "torch_npu", "filelock"), name
sys.meta_path.insert(0, ImportGuard())
import numpy, serveops, ascend_ops
serveops.batch_gather(numpy.arange(3), [1])
serveops.check()
serveops.testing.check_sampler
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
