import contextlib
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import pytest
import torch

import serveops
from serveops.testing.cases import SUITES, get_valid_cases
from serveops.testing.fuzz import verify_random_case
from serveops.testing.verify import verify_case

FUZZ_CASES = int(os.environ.get("SERVEOPS_FUZZ_CASES", "3000"))


@pytest.mark.filterwarnings("ignore:serveops found an invalid input")
@pytest.mark.parametrize("op", SUITES)
@pytest.mark.compute_sanitizer
def test_fuzzed_call_matches_reference(op, device):
    for seed in range(-(-FUZZ_CASES // len(SUITES))):
        verify_random_case(op, device, Random(f"{op} {seed}"))


def test_ops_match_reference_on_eight_threads_and_streams(device):
    def verify_partition(start_index):
        is_cuda = device.device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if is_cuda else contextlib.nullcontext():
            for case in get_valid_cases()[start_index::8]:
                verify_case(case, device)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(verify_partition, range(8)))


def test_memory_does_not_grow_over_100_000_calls(device):
    def get_resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def call_ops(round_count):
        for _ in range(round_count):
            packed = serveops.remove_padding(x.T, lengths, capacity=9)
            serveops.mrope_positions(packed.values, cu_seqlens=packed.cu_seqlens)
            serveops.shuffle_rows(x, 1)
            with contextlib.suppress(TypeError):
                serveops.batch_gather(x, float_indices)
        device.synchronize()

    x = torch.arange(12, device=device.device).view(4, 3)
    lengths, float_indices = x[0], x.float()
    call_ops(1000)
    initial_usage = get_resident_bytes(), torch.cuda.memory_allocated()
    call_ops(25_000)
    assert get_resident_bytes() - initial_usage[0] < 1 << 20
    assert torch.cuda.memory_allocated() == initial_usage[1]


def test_forked_child_runs_ops_and_exits_without_warning(device):
    program = f"""
import os, sys, torch, serveops
serveops.batch_gather(torch.arange(3, device="{device.device}"), [1])
if os.fork() == 0:
    serveops.check()
    sys.exit(serveops.batch_gather(torch.arange(9), [7]).item())
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    process = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200
    )
    assert process.stdout.strip() == "7", process.stderr
    assert "Traceback" not in process.stderr
    assert "invalid input" not in process.stderr
