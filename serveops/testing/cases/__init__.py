"""One list of cases for every backend and mode. Each module here has the SUITES of a family."""

import importlib
import pkgutil
from functools import cache

from serveops.core.op_table import OPS
from serveops.testing.case import Case, Suite

_suites_by_op = {
    suite.op: suite
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for suite in importlib.import_module(module.name).SUITES
}
SUITES: dict[str, Suite] = {op: _suites_by_op[op] for op in OPS}


@cache
def get_all_cases() -> tuple[Case, ...]:
    return tuple(case for suite in SUITES.values() for case in suite.cases())


def get_valid_cases() -> list[Case]:
    return [case for case in get_all_cases() if case.fault is None and case.argument_error is None]


def get_example_cases() -> list[Case]:
    """The first case of each op: small, valid, and with no size read from a tensor."""
    return list({case.op: case for case in reversed(get_valid_cases())}.values())[::-1]
