"""Each module here defines `generate_workloads(scale)` for one family of ops."""

import importlib
import pkgutil
from collections.abc import Iterator

from serveops.bench.workload import Workload


def generate_all_workloads(scale: float) -> Iterator[Workload]:
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        yield from importlib.import_module(module.name).generate_workloads(scale)
