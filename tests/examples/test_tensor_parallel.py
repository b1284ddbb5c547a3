import os
import subprocess

from tests.support.snippets import ROOT, read_documented_command


def test_example_matches_one_process_with_two_ranks_and_cold_cache(tmp_path):
    launcher, *options, script = read_documented_command("distributed.md", "Example")
    output = subprocess.run(
        [launcher, *options, "--local-addr=127.0.0.1", script, "--device=cpu", "--max-tokens=12"],
        cwd=ROOT,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "SERVEOPS_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        timeout=900,
    ).stdout
    summary, *rank_lines = sorted(output.splitlines())
    names, texts = zip(*(line.split(": ", 1) for line in rank_lines), strict=True)
    assert names == ("rank 0, ids [0, 24576)", "rank 1, ids [24576, 49152)")
    assert texts[0] == texts[1]
    assert summary == "one process gives the same 12 tokens"
    assert len(list(tmp_path.glob("*.so"))) == 1
