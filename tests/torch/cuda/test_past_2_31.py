"""Each kind of kernel on more than 2^31 elements. The largest needs about 65 GiB."""

import pytest
import torch

import serveops

ELEMENT_COUNT = 2**31 + 4099


@pytest.fixture(autouse=True)
def _use_cuda_and_free_cache():
    with torch.device("cuda"):
        yield
    torch.cuda.empty_cache()


def generate_bytes(*shape):
    return torch.randint(1, 256, shape, dtype=torch.uint8)


@pytest.mark.parametrize("width", [2**20, 2**20 + 1])
def test_row_moves_address_large_tensors(width):
    x = generate_bytes(2100, width)
    assert torch.equal(serveops.batch_gather(x, torch.arange(2099, -1, -1)), x.flip(0))
    embeddings = serveops.vocab_parallel_embedding(
        torch.arange(2100), x, serveops.VocabShard(0, 2100)
    )
    assert torch.equal(embeddings, x)
    packed = serveops.remove_padding(x.view(3, 700, width), [700, 700, 699], capacity=2100)
    assert torch.equal(packed.values[:-1], x[:-1])
    x[-1] = 0
    assert torch.equal(
        serveops.restore_padding(packed.values, packed.cu_seqlens, 700).view_as(x), x
    )
    assert torch.equal(serveops.gather_last_token(x, packed.cu_seqlens), x[[699, 1399, 2098]])


def test_batch_gather_reads_large_indices_tensor():
    indices = torch.zeros(ELEMENT_COUNT, dtype=torch.int32)
    indices[-1] = 1
    result = serveops.batch_gather(torch.tensor([0, 5], dtype=torch.uint8), indices)
    assert (result[-1].item(), result[:-1].any().item()) == (5, False)


def test_remove_padding_reads_large_buffer():
    ids = torch.empty(2**11 + 1, 2**20, dtype=torch.int32)
    ids[-1] = torch.arange(2**20)
    assert torch.equal(serveops.remove_padding(ids, [2**20], row_map=[2**11]).values, ids[-1])


def test_remove_padding_fills_maximum_capacity():
    packed = serveops.remove_padding(
        torch.tensor([[4, 5]], dtype=torch.int32), [2], capacity=2**31 - 1, fill=9
    )
    for result, expected_prefix, fill_value in zip(
        packed[::2], ([4, 5], [0, 0]), (9, -1), strict=True
    ):
        assert result[:2].tolist() == expected_prefix
        assert (result[2:] == fill_value).all()


def test_get_masked_input_and_mask_covers_large_input():
    ids = torch.randint(200, (ELEMENT_COUNT,), dtype=torch.int32)
    masked_ids, mask = serveops.get_masked_input_and_mask(ids, 100, 200, 0, 0, 0)
    assert torch.equal(mask, ids < 100)
    assert torch.equal(masked_ids, ids.sub_(100).clamp_(min=0))


def test_row_generators_fill_large_output():
    like = torch.empty(0)
    indices = serveops.populate_indices(2049, 2**20 + 1, like=like)
    assert (indices == torch.arange(2**20 + 1, dtype=torch.int32)).all()
    logits = serveops.geometric_decay_logits(2049, 2**20 + 1, 3, 20.0, like=like)
    assert (logits == serveops.geometric_decay_logits(1, 2**20 + 1, 3, 20.0, like=like)).all()


def test_shuffle_rows_permutes_large_input():
    values = generate_bytes(2049, 2**20 + 1)
    shuffled_values, indices = serveops.shuffle_rows(values, 3)
    for row in (0, 2047, 2048):
        assert torch.equal(indices[row].sort().values.long(), torch.arange(2**20 + 1))
        assert torch.equal(shuffled_values[row], values[row][indices[row]])


def test_position_ops_cover_large_prompt():
    ids = torch.zeros(ELEMENT_COUNT, dtype=torch.int32)
    ids[-6:] = torch.tensor([151652, *[151655] * 4, 151653])
    expected_suffix = (
        torch.tensor([[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]])
        + ELEMENT_COUNT
        - 6
    )
    positions, deltas = serveops.mrope_positions(ids, image_grid_thw=[[1, 4, 4]])
    assert torch.equal(positions[:, -6:], expected_suffix)
    assert (positions[:, :-6:4093] == torch.arange(0, ELEMENT_COUNT - 6, 4093)).all()
    assert deltas.item() == -2
    out = serveops.get_position_ids(positions.zero_().T, ids, [[1, 4, 4]])
    assert torch.equal(out[-6:].T, expected_suffix)


def test_sampling_ops_cover_large_batch():
    row_count, vocab_size = 14_200, 152_064
    logits = torch.zeros(row_count, vocab_size, dtype=torch.bfloat16)
    argmax_ids = torch.arange(row_count) * 10
    logits.scatter_(1, argmax_ids[:, None], 60)
    for settings in ({}, {"top_k": 50}, {"top_p": 0.9}):
        assert torch.equal(serveops.sample(logits, 0, 0, **settings), argmax_ids)
    assert torch.equal(serveops.top_logprobs(logits, argmax_ids, 1).top_ids[:, 0], argmax_ids)
    ones = torch.ones_like(argmax_ids)
    adjusted_logits = serveops.adjust_logits(logits, argmax_ids[:, None], ones, ones, repetition=2)
    serveops.apply_penalties_(adjusted_logits, argmax_ids[:, None], ones, ones, repetition=2)
    assert (adjusted_logits.amax(1) == 15).all()


def test_sampling_ops_cover_maximum_vocabulary():
    logits, last_id = torch.zeros(1, 2**31 - 1, dtype=torch.bfloat16), 2**31 - 2
    logits[0, last_id] = 60
    for settings in ({}, {"top_k": 50}, {"top_p": 0.9}):
        assert serveops.sample(logits, 0, 0, **settings).item() == last_id
    result = serveops.top_logprobs(logits, [0], 2)
    assert (result.ranks.item(), result.top_ids.tolist()) == (last_id + 1, [[last_id, 0]])
    adjusted_logits = serveops.adjust_logits(logits, [[last_id]], [1], [1], repetition=2)
    assert (
        serveops.apply_penalties_(adjusted_logits, [[last_id]], [1], [1], repetition=2)[0, last_id]
        == 15
    )
