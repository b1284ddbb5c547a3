"""`vllm serve` on loopback, with its core and each of three ranks in a process of its own."""

import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import transformers

from tests.vllm.engine.engines import (
    MODEL,
    RELEASE_ONLY,
    SEEDED_SETTINGS,
    format_cpu_options,
    sample_reference_tokens,
)

pytestmark = RELEASE_ONLY
PROMPT = "The capital of France is"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as port_socket:
        port = port_socket.getsockname()[1]
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        MODEL,
        *format_cpu_options(),
    ]
    # The model has nine heads, which two ranks cannot divide.
    command += ["--host=127.0.0.1", f"--port={port}", "--tensor-parallel-size=3"]
    log_path = tmp_path / "log"
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(command, stdout=log_file, stderr=log_file) as process,
    ):
        try:
            deadline = time.monotonic() + 1800
            while "Application startup complete" not in log_path.read_text():
                assert process.poll() is None, log_path.read_text()
                assert time.monotonic() < deadline, log_path.read_text()
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1/completions", log_path
        finally:
            process.terminate()


def test_serve_on_three_ranks_matches_sampling_without_engine(server, reference_model):
    url, log_path = server
    assert log_path.read_text().count("serveops handles the sampling of vllm") == 3
    request_body = {
        "model": MODEL,
        "prompt": PROMPT,
        "max_tokens": 6,
        "logprobs": 1,
        **SEEDED_SETTINGS,
    }
    request = urllib.request.Request(
        url, json.dumps(request_body).encode(), {"Content-Type": "application/json"}
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    [choice] = json.load(opener.open(request, timeout=600))["choices"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    assert choice["text"] == tokenizer.decode(
        sample_reference_tokens(reference_model, (*tokenizer.encode(PROMPT),))
    )
    assert len(choice["logprobs"]["token_logprobs"]) == 6
