"""Random cases, mostly valid, with extreme values and invalid arguments mixed in."""

from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from serveops.reference import faults
from serveops.testing.case import Case
from serveops.testing.cases import SUITES
from serveops.testing.devices import Device
from serveops.testing.layouts import CANONICAL, LAYOUTS, InputLayout
from serveops.testing.verify import verify_case

_EXTREMES = (-1, -2, 2**31 - 1, 2**31, -(2**31), 2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63))
# No size is just under a limit, since that would make a huge allocation.
_EXTREME_SIZES = (-1, -(2**31), 2**49, 2**63 - 1, -(2**63), 2**64, 0, 1, 1.5, "7")


def _mutate_argument(random: Random, value: Any) -> Any:
    if type(value) is int:
        return random.choice(_EXTREME_SIZES)
    if not isinstance(value, np.ndarray):
        return value
    if random.random() < 0.15:
        return random.choice((value[None], value.ravel()[1:], value.astype(bool), value.T.copy()))
    if value.size and value.dtype == np.int64:
        value, index = value.copy(), random.randrange(value.size)
        perturbed_value = min(
            max(int(value.flat[index]) + random.randint(-3, 3), -(2**63)), 2**63 - 1
        )
        value.flat[index] = random.choice((perturbed_value, random.choice(_EXTREMES)))
    return value


def generate_case(op: str, random: Random) -> tuple[Case, InputLayout]:
    arguments = SUITES[op].generate_arguments(random)
    for _ in range(random.choice((0, 0, 1, 1, 3))):
        name = random.choice(list(arguments))
        arguments[name] = _mutate_argument(random, arguments[name])
    case, layout = Case(op, "random", arguments), random.choice(LAYOUTS)
    converted_arguments = {
        name: layout.convert(SUITES[op], name, value).copy()
        if isinstance(value, np.ndarray)
        else value
        for name, value in arguments.items()
    }
    try:
        with faults.record_faults():
            case.function(**converted_arguments)
    except (TypeError, ValueError):
        # With several invalid arguments, backends may report different ones.
        return replace(
            case, arguments=converted_arguments, argument_error=((TypeError, ValueError), "")
        ), CANONICAL
    return case, layout


def verify_random_case(op: str, device: Device, random: Random) -> None:
    """Checks that a random case gives the reference's results or error."""
    case, layout = generate_case(op, random)
    try:
        verify_case(case, device, layout)
    except Exception as error:
        raise AssertionError(f"{op} in layout {layout} with {case.arguments}") from error
