import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serveops.testing.cases import SUITES, get_all_cases
from serveops.testing.fuzz import verify_random_case
from serveops.testing.layouts import get_layouts
from serveops.testing.verify import verify_case
from tests.support import modes

pytestmark = pytest.mark.filterwarnings("ignore:serveops found an invalid input")
for_valid_arguments = pytest.mark.parametrize(
    "case", [case for case in get_all_cases() if not case.argument_error], ids=str
)


@pytest.mark.parametrize("case", get_all_cases(), ids=str)
@pytest.mark.compute_sanitizer
def test_eager_call_matches_reference(case, device):
    for layout in get_layouts(case):
        verify_case(case, device, layout)


@for_valid_arguments
def test_op_writes_every_result_element_and_nothing_else(case, device):
    verify_case(case, device, mode=modes.make_guarded_mode(device))


@for_valid_arguments
def test_op_matches_reference_with_denormals_flushed(case, device):
    verify_case(case, device, mode=modes.call_flushing_denormals)


@for_valid_arguments
def test_compiled_call_matches_reference(case, device):
    verify_case(case, device, mode=modes.call_compiled)


@pytest.mark.parametrize("op", SUITES)
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(random=st.randoms(use_true_random=False))
def test_op_matches_reference_on_random_cases(op, device, random):
    verify_random_case(op, device, random)
