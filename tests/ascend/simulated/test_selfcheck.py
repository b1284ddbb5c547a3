"""Runs `serveops selfcheck`, and the example of docs/ascend.md, on the simulated NPU."""

import json

import numpy as np
import pytest

from serveops.cli import main
from serveops.core.op_table import OPS
from serveops.testing.case import make_case_factory
from serveops.testing.verify import verify_case
from tests.support.snippets import read_snippet


def test_documented_ascend_example_passes():
    exec(read_snippet("ascend.md", "Using", "python"), {})


def test_selfcheck_passes_every_npu_op(capsys):
    assert main(["selfcheck", "--device", "npu", "--json"]) == 0
    [report] = json.loads(capsys.readouterr().out)["devices"]
    assert report["chip"] == "Ascend910B1"
    checked_ops = {op for op, case_count in report["passed"].items() if case_count > 0}
    assert checked_ops == {op for op, signature in OPS.items() if "npu" in signature.devices}


def test_npu_tolerance_accepts_imprecise_ln_and_rejects_wrong_ln(npu, monkeypatch):
    logits = np.zeros((1, 4000), np.float32)
    case = make_case_factory("top_logprobs")("equal logits", logits=logits, tokens=[0], k=0)
    monkeypatch.setenv("SIMULATED_FAILURE", "imprecise_Ln")
    verify_case(case, npu)
    with monkeypatch.context() as patch:
        patch.setattr(npu, "exp_ln_ulps", 0)
        with pytest.raises(AssertionError, match="Not equal to tolerance"):
            verify_case(case, npu)
    monkeypatch.setenv("SIMULATED_FAILURE", "Ln")
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        verify_case(case, npu)
