"""The step ops on strided, overlapping and invalid state, and in whole steps."""

from contextlib import suppress

import numpy as np
import pytest
import torch

import serveops
from serveops.testing.devices import Device
from tests.support.step_scenarios import SCENARIOS

pytestmark = pytest.mark.filterwarnings("ignore:serveops found an invalid input")
SLOTS, LENGTH, BLOCK, WIDTH, GUARD = 5, 24, 4, 3, -77
EXTREME_VALUES = [
    -1,
    -2,
    0,
    LENGTH,
    LENGTH + 1,
    2**31 - 1,
    2**31,
    -(2**31),
    2**32 + 1,
    2**62,
    -(2**63),
]


@pytest.fixture(params=["numpy", "torch"])
def state_device(request, device):
    return Device() if request.param == "numpy" else device


def mutate_values(random, array):
    return np.where(
        random.random(array.shape) < 0.04, random.choice(EXTREME_VALUES, array.shape), array
    )


@pytest.mark.compute_sanitizer
def test_fuzz_step_writes_only_its_rows_for_invalid_state(device):
    random, finished_step_count = np.random.default_rng(0), 0
    blocks_per_slot = LENGTH // BLOCK
    for _ in range(400):
        # Every other row, and a margin on each side, must keep the guard value.
        memory = np.full((2 * SLOTS + 1, LENGTH + 2), GUARD)
        memory[1::2, 1:-1] = random.integers(0, 3, (SLOTS, LENGTH))
        total_lens = random.integers(1, LENGTH - WIDTH, SLOTS)
        computed_lens = np.maximum(total_lens - random.choice([0, 1, 1, 1, 9], SLOTS), 0)
        table = mutate_values(
            random, np.arange(SLOTS * blocks_per_slot).reshape(SLOTS, blocks_per_slot) + 100
        )
        buffer = device.to_tensor(memory)
        state = (
            buffer[1::2, 1:-1],
            *(
                device.to_tensor(mutate_values(random, lengths))
                for lengths in (computed_lens, total_lens)
            ),
        )
        max_lens, quotas = (mutate_values(random, np.full(SLOTS, size)) for size in (LENGTH, 6))
        with suppress(ValueError):  # The CPU raises for an invalid value.
            draft_lens = serveops.ngram_draft_(*state, max_lens, k=WIDTH - 1, min_n=1)
            draft_lens = mutate_values(random, device.to_numpy(draft_lens))
            sizes = {"block_size": BLOCK, "capacity": 20, "width": WIDTH}
            step = serveops.pack_step(*state, quotas, table, draft_lens=draft_lens, **sizes)
            tokens = zip(*(field.tolist() for field in step[1:5]), strict=True)
            for column, slot, source, row in (token for token in tokens if token[3] >= 0):
                assert divmod(source, LENGTH) == (row, column)
                assert slot >= 0
                assert divmod(slot, BLOCK) == (table[row, column // BLOCK], column % BLOCK)
            kv_lens = mutate_values(random, device.to_numpy(step.kv_lens))
            sampled_tokens = mutate_values(random, random.integers(0, 3, SLOTS * WIDTH))
            serveops.append_tokens_(*state, sampled_tokens, kv_lens, max_lens)
            finished_step_count += 1
        with suppress(ValueError):
            serveops.check()
        assert np.array_equal(device.to_numpy(buffer) == GUARD, memory == GUARD)
    assert finished_step_count > 100


@pytest.mark.parametrize("check_scenario", SCENARIOS)
def test_step_gives_expected_tokens_in_scenario(check_scenario, state_device):
    check_scenario(state_device)


def test_adjust_logits_reads_strided_rule_tables_without_copying(state_device):
    def expand_row(row):
        """Expands `row` to a zero-stride table, a copy of which would take terabytes."""
        array = state_device.to_tensor(np.array([row]))
        expand_array = np.broadcast_to if isinstance(array, np.ndarray) else torch.broadcast_to
        return expand_array(array, (2**40, *array.shape[1:]))

    tables = {
        "bias_sequences": expand_row(np.int32([[0, 1], [2, -1]])),
        "bias_values": expand_row([1.5, 3.0]),
        "bias_until": expand_row(np.int32([9, 1])),
    }
    logits = state_device.to_tensor(np.zeros((1, 3), np.float32))
    adjusted_logits = serveops.adjust_logits(
        logits, expand_row(np.int32([0])), [1], [1], rows=[0], **tables
    )
    assert adjusted_logits.tolist() == [[0, 1.5, 0]]


def test_append_tokens_accepts_columns_of_one_buffer(state_device):
    table = state_device.to_tensor(np.array([[5, 6, 0, 1, 2, 9], [7, 0, 0, 0, 1, 9]]))
    ids, computed_lens, total_lens, max_lens = table[:, :3], table[:, 3], table[:, 4], table[:, 5]
    serveops.append_tokens_(ids, computed_lens, total_lens, [3, 4], total_lens, max_lens)
    assert table.tolist() == [[5, 6, 3, 3, 3, 9], [7, 4, 0, 1, 2, 9]]


@pytest.mark.parametrize(
    "make_views",
    [
        lambda ids, lens: (lens[:2], lens[:2], lens[4:]),
        lambda ids, lens: (lens[:2], lens[1:3], lens[4:]),
        lambda ids, lens: (lens[:2], lens[2:4], lens[3:5]),
        lambda ids, lens: (ids[:, 2], lens[:2], lens[4:]),
        lambda ids, lens: (lens[:2], lens[2:4], ids[1, :2]),
    ],
)
def test_step_ops_reject_written_argument_that_overlaps_another(make_views, state_device):
    ids = state_device.to_tensor(np.ones((2, 3), np.int64))
    lengths = state_device.to_tensor(np.ones(6, np.int64))
    computed_lens, total_lens, kv_lens = make_views(ids, lengths)
    with pytest.raises(ValueError, match="is written, so it must not share memory"):
        serveops.append_tokens_(ids, computed_lens, total_lens, [3, 4], kv_lens, [3, 3])
    with pytest.raises(ValueError, match="must not share memory with total_lens"):
        serveops.ngram_draft_(ids, [0, 0], ids[:, 0], [3, 3], k=1)


def test_append_tokens_rejects_lengths_that_cannot_be_written(device):
    ids = device.to_tensor(np.ones((2, 3), np.int64))
    lengths = device.to_tensor(np.ones(2, np.int64))
    for host_lengths in ([0, 0], np.zeros(2, np.int64)):
        with pytest.raises(TypeError, match="computed_lens"):
            serveops.append_tokens_(ids, host_lengths, lengths, [3, 4], [1, 1], [3, 3])
    with pytest.raises(ValueError, match="computed_lens must not be an expanded"):
        serveops.append_tokens_(
            ids, torch.zeros_like(lengths)[:1].expand(2), lengths, [3, 4], [1, 1], [3, 3]
        )
