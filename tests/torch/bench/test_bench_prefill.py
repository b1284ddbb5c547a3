import json

import pytest

from serveops.bench import prefill


def test_prefill_times_each_workload_with_and_without_patch(device, capsys):
    prefill.main(["--model=tiny", f"--device={device.device}", "--seconds=0"])
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["tokens"] for result in results] == [290, 546, 2744]
    for result in results:
        for timing_key in ("transformers_ms", "patched_ms"):
            assert result["positions"][timing_key] > 0
            assert result["prefill"][timing_key] > 0


def test_prefill_rejects_7b_model_on_cpu(capsys):
    with pytest.raises(SystemExit):
        prefill.main(["--device=cpu"])
    assert "use --model tiny" in capsys.readouterr().err
