import json
import os
import re
import subprocess
import sys

import pytest

from serveops.backends.numpy_cpu import ops
from serveops.builder import installed
from serveops.cli import main
from serveops.testing.cases import get_all_cases
from tests.support.snippets import ROOT


@pytest.fixture
def wrong_batch_gather(monkeypatch):
    """Makes `batch_gather` return a different result on each call."""
    original_op, call_counter = ops.batch_gather, iter(range(10**9))
    monkeypatch.setattr(ops, "batch_gather", lambda *args: original_op(*args) + next(call_counter))


def test_demo_passes_every_stage_on_numpy(capsys):
    assert main(["demo", "--device", "numpy"]) == 0
    assert capsys.readouterr().out.count(" ok ") == 7


@pytest.mark.usefixtures("wrong_batch_gather")
def test_demo_fails_on_mismatched_result(capsys):
    assert main(["demo", "--device", "numpy"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.usefixtures("wrong_batch_gather")
def test_selfcheck_reports_only_mismatched_op(capsys):
    assert main(["selfcheck", "--device", "numpy", "--json"]) == 1
    (report,) = json.loads(capsys.readouterr().out)["devices"]
    assert {failure.split("-")[0] for failure in report["failures"]} == {"batch_gather"}
    cases = [case for case in get_all_cases() if case.op == "remove_padding"]
    known_outcome_cases = [
        case for case in cases if case.expected or case.fault or case.argument_error
    ]
    assert 0 < report["passed"]["remove_padding"] == len(known_outcome_cases) < len(cases)


def test_commands_print_install_hint_for_missing_framework(capsys, monkeypatch):
    monkeypatch.setattr("serveops.builder.installed.list_frameworks", list)
    assert main(["doctor"]) == 0
    assert "pip install paddlepaddle" in capsys.readouterr().out
    for command in (["build"], ["build", "torch"], ["bench"], ["selfcheck", "--device", "cuda"]):
        assert main(command) == 1
        assert "install torch" in capsys.readouterr().err


def test_list_frameworks_ignores_directory_with_framework_name(tmp_path, monkeypatch):
    (tmp_path / "notes").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(installed, "FRAMEWORKS", {"notes": "", "numpy": ""})
    assert installed.list_frameworks() == ["numpy"]


def test_commands_print_one_line_when_framework_import_fails(tmp_path, monkeypatch, capsys):
    (tmp_path / "paddle.py").write_text("raise ImportError('libgomp.so.1 is missing\\nand more')")
    monkeypatch.syspath_prepend(tmp_path)
    expected_message = (
        "paddle does not import: libgomp.so.1 is missing. Run `pip install --force-reinstall"
    )
    for command in (["build", "paddle"], ["bench", "--paddle"], ["demo"], ["selfcheck"]):
        assert main(command) == 1
        (error_line,) = capsys.readouterr().err.splitlines()
        assert expected_message in error_line
    assert main(["doctor"]) == 1
    assert expected_message in capsys.readouterr().out


def test_commands_print_one_line_for_unusable_path(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("serveops.cli.build.run_command", lambda options: tmp_path.write_text(""))
    for command in (["build"], ["bench", "--show", str(tmp_path)]):
        assert main(command) == 1
        (error_line,) = capsys.readouterr().err.splitlines()
        assert f"{tmp_path}: Is a directory. " in error_line


def test_doctor_aligns_columns_after_long_name(monkeypatch, capsys):
    monkeypatch.setattr("serveops.builder.installed.list_frameworks", list)
    monkeypatch.setattr("serveops.builder.tools.TOOLS", {"n" * 30: lambda: "/bin/tool"})
    main(["doctor"])
    lines = capsys.readouterr().out.splitlines()[1:]
    assert ["ok", "toolchain", "n" * 30, "/bin/tool"] in [line.split() for line in lines]
    assert len({re.match(r"(.+?  +){3}", line).end() for line in lines}) == 1


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(
    "arguments",
    ["doctor", "demo --device numpy", "bench --show docs/benchmarks/paddle.json", "--help"],
)
def test_command_exits_silently_when_output_pipe_is_closed(arguments, unbuffered):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end) as closed_pipe:
        process = subprocess.run(
            [sys.executable, "-m", "serveops", *arguments.split()],
            cwd=ROOT,
            env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
            stdout=closed_pipe,
            stderr=subprocess.PIPE,
            text=True,
        )
    assert process.stderr == ""
