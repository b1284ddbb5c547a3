import pytest
import torch

import serveops
from serveops.testing.cases import get_all_cases, get_example_cases
from serveops.testing.layouts import LAYOUTS, get_layouts
from serveops.testing.verify import verify_case
from tests.ascend.edge_cases import is_slow, list_edge_cases, list_kernel_cases, select_npu_cases
from tests.support.processes import run_python
from tests.support.step_scenarios import SCENARIOS


@pytest.mark.parametrize("case", select_npu_cases(get_all_cases()), ids=str)
def test_op_matches_reference_in_every_layout(case, npu):
    for layout in get_layouts(case)[: 1 if is_slow(case) else None]:
        verify_case(case, npu, layout)


@pytest.mark.parametrize(
    "case", [case for case in list_edge_cases() if "like" not in case.arguments], ids=str
)
def test_op_matches_reference_for_views_at_tile_boundaries(case, npu):
    for layout in LAYOUTS:
        if layout.name in ("strided", "transposed", "unaligned", "wider_rows"):
            verify_case(case, npu, layout)


def test_lm_head_ops_raise_not_implemented_error(npu):
    weight = torch.ones(2, 2).to(npu.device)
    with pytest.raises(NotImplementedError, match="quantize_lm_head: there is no kernel"):
        serveops.quantize_lm_head(weight)
    with pytest.raises(NotImplementedError, match="lm_head: there is no kernel"):
        torch.ops.serveops.lm_head(*[weight] * 5, 1)


@pytest.mark.parametrize("check_scenario", SCENARIOS)
def test_step_gives_expected_tokens_in_scenario(check_scenario, npu):
    check_scenario(npu)


@pytest.mark.parametrize("case", list_kernel_cases(), ids=str)
def test_op_matches_reference_for_each_core_count(case, each_npu):
    verify_case(case, each_npu)


@pytest.mark.parametrize("case", select_npu_cases(get_example_cases()), ids=str)
def test_op_matches_reference_on_side_stream(case, npu):
    with torch.npu.stream(torch.npu.Stream()):
        verify_case(case, npu)


@pytest.mark.parametrize("case", select_npu_cases(get_example_cases()), ids=str)
def test_op_matches_reference_under_torch_compile(case, npu):
    def call_compiled(function, arguments):
        torch.compiler.reset()
        compiled_function = torch.compile(
            function, backend="aot_eager", fullgraph=True, dynamic=True
        )
        return compiled_function(**arguments)

    with torch.no_grad():
        verify_case(case, npu, mode=call_compiled)


@pytest.mark.parametrize("mode", [0, 1, 2])
def test_ops_match_reference_in_each_task_queue_mode(mode):
    output = run_python(
        """
        from serveops.testing.cases import get_example_cases
        from serveops.testing.devices import TorchDevice
        from serveops.testing.layouts import get_layouts
        from serveops.testing.verify import verify_case
        from tests.ascend.edge_cases import list_kernel_cases, select_npu_cases

        npu = TorchDevice("npu")
        small_cases = [case for case in list_kernel_cases() if 1 < case.element_count < 300]
        cases = select_npu_cases(get_example_cases()) + small_cases
        for case in cases:
            for layout in get_layouts(case)[:4]:
                verify_case(case, npu, layout)
        print("ran", len(cases) > 100)
        """,
        TASK_QUEUE_ENABLE=mode,
    )
    assert "ran True" in output
