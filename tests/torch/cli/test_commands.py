import json

from serveops.cli import main
from serveops.core.op_table import OPS


def test_demo_passes_every_stage(device, capsys):
    assert main(["demo", "--device", device.name]) == 0
    assert capsys.readouterr().out.count(" ok ") == 7


def test_selfcheck_passes_cases_of_every_op(device, capsys):
    assert main(["selfcheck", "--device", device.name, "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["devices"]
    assert [op for op, pass_count in report["passed"].items() if pass_count] == list(OPS)


def test_doctor_fails_only_when_library_cannot_be_built(capsys, monkeypatch, tmp_path):
    def get_library_finding(exit_code):
        assert main(["doctor", "--json"]) == exit_code
        findings = json.loads(capsys.readouterr().out)["findings"]
        return next(finding for finding in findings if finding["name"] == "torch_cpu")

    monkeypatch.setenv("SERVEOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("serveops.builder.library.PREBUILT_DIR", tmp_path)
    assert get_library_finding(0)["status"] == "absent"
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "Install g++" in get_library_finding(1)["detail"]


def test_selfcheck_rejects_missing_device(capsys):
    assert main(["selfcheck", "--device", "cuda:99"]) == 1
    assert "cannot use the device cuda:99" in capsys.readouterr().err
