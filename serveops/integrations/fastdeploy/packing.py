"""Replaces FastDeploy's packing ops."""

import sys
from types import ModuleType
from typing import Any

from serveops import fastdeploy as packing_ops
from serveops.integrations.fastdeploy.patch_targets import PACKING_OPS
from serveops.integrations.fastdeploy.readiness import (
    guard_replacement,
    log_fallback,
    log_replacement,
)


def patch_packing_ops(ops_module: ModuleType) -> None:
    # A compiled op has no signature, but releases with older signatures lack speculate_pre_process.
    if missing_ops := [name for name in PACKING_OPS if getattr(ops_module, name, None) is None]:
        log_fallback("packing", f"{ops_module.__name__} has no {missing_ops[0]}")
        return
    for name in PACKING_OPS:
        _patch_op(ops_module, name)


def _patch_op(ops_module: ModuleType, name: str) -> None:
    upstream_op, function = getattr(ops_module, name), getattr(packing_ops, name)

    def run_op(*arguments: Any, **keywords: Any) -> Any:
        log_replacement(f"packing ops: {', '.join(PACKING_OPS)}")
        return function(*arguments, **keywords)

    replacement = guard_replacement(run_op, upstream_op)
    # Some of the engine's modules may already have imported the op by name.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("fastdeploy.") and vars(module).get(name) is upstream_op:
            setattr(module, name, replacement)
