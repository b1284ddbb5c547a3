import copy

import pytest

from serveops.cli.selfcheck import has_known_outcome
from serveops.core.op_table import OPS
from serveops.reference.faults import record_faults
from serveops.testing.cases import get_all_cases, get_example_cases, get_valid_cases
from serveops.testing.devices import Device
from serveops.testing.layouts import CANONICAL, get_layouts
from serveops.testing.verify import verify_case


@pytest.mark.parametrize("case", list(filter(has_known_outcome, get_all_cases())), ids=str)
def test_reference_gives_known_outcome(case):
    for layout in get_layouts(case):
        verify_case(case, Device(), layout)


@pytest.mark.parametrize(
    "case", [case for case in get_all_cases() if not has_known_outcome(case)], ids=str
)
def test_reference_matches_canonical_layout_for_views_and_lists(case):
    # With any other layout, `verify_case` would compare two identical NumPy calls.
    for layout in get_layouts(case):
        if layout.to_tensor is not CANONICAL.to_tensor:
            verify_case(case, Device(), layout)


def test_every_case_with_fault_declares_it():
    # Concurrent tests run the valid cases, and all threads share a device's fault record.
    with record_faults() as messages:
        for case in get_valid_cases():
            case.function(**copy.deepcopy(case.arguments))
    assert messages == []


def test_cases_cover_every_op_with_unique_names():
    assert sorted(case.op for case in get_example_cases()) == sorted(OPS)
    assert not any(case.reads_device for case in get_example_cases())
    assert len({str(case) for case in get_all_cases()}) == len(get_all_cases())
