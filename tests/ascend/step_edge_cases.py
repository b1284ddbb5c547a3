"""Cases at the tile boundaries of the AscendC kernels for a decode step."""

import numpy as np

from serveops.testing.case import make_case_factory, make_seeded_ints
from serveops.testing.sampling_inputs import make_normal_logits, to_float32

PIVOT_SAMPLE_SIZE = 512  # The number of logits from which pivots are chosen.


def make_row_with_unrepresentative_sample(vocab_size):
    """Returns a row whose pivots are all equal, so that one bucket exceeds a core's buffer."""
    row = make_normal_logits(1, vocab_size)[0]
    row[:: (vocab_size // PIVOT_SAMPLE_SIZE - 1) | 1] = -50
    return row


def _generate_sampling_cases():
    make_sample_case, make_logprobs_case = (
        make_case_factory("sample", seeds=3, steps=9),
        make_case_factory("top_logprobs", k=7),
    )
    for vocab_size in (4095, 4097, 16_384, 16_385):
        common_arguments = {
            "logits": make_normal_logits(4, vocab_size, "float16"),
            "top_k": [0, vocab_size - 1, 4100, 0],
            "top_p": [1, 0.99, 1, 0.5],
            "min_p": [0, 0, 1e-4, 1e-3],
            "token_bitmask": make_seeded_ints(-(2**31), 2**31, 4, vocab_size // 32 - 3).astype(
                np.int32
            ),
        }
        yield make_sample_case(f"{vocab_size} masked", **common_arguments)
        yield make_case_factory("sampling_mask")(
            f"{vocab_size} masked", **common_arguments, max_ids=4100
        )
        yield make_logprobs_case(
            f"{vocab_size} masked", **common_arguments, tokens=[0, vocab_size - 1, 4000, 77]
        )
    large_bucket_arguments = {
        "logits": to_float32([make_row_with_unrepresentative_sample(30_000)] * 2),
        "top_k": [25_000, 9],
    }
    yield make_sample_case("bucket exceeds the core buffer", **large_bucket_arguments, top_p=0.8)
    yield make_logprobs_case(
        "bucket exceeds the core buffer", **large_bucket_arguments, tokens=[1, 2], top_p=0.8
    )
    tie_arguments = {"logits": np.zeros((3, 9000), np.float32), "top_k": [4096, 4097, 8999]}
    yield make_sample_case("ties across tiles", **tie_arguments)
    yield make_logprobs_case("ties across tiles", **tie_arguments, tokens=[4096, 4096, 8999])
    for op, arguments in (
        ("sampling_mask", {"max_ids": 5000}),
        ("sample", {"seeds": 3, "steps": 9}),
    ):
        make_case = make_case_factory(op, **arguments)
        yield make_case(
            "top_p among ties across tiles", logits=tie_arguments["logits"], top_p=[0.2, 0.5, 0.999]
        )
        # The summaries of 34 tiles are summed in two chunks.
        yield make_case("34 tiles", logits=make_normal_logits(1, 33 * 4096 + 5), top_p=0.7)
    zipf_logits = to_float32([-np.log(np.arange(1, 301))] * 30)
    yield make_logprobs_case(
        "on min_p's threshold", logits=zipf_logits, tokens=np.arange(30), min_p=1 / np.arange(1, 31)
    )


def _generate_penalty_cases():
    vocab_size, history_length = 2 * 8192 + 1, 2100
    ids = np.array([0, 8191, 8192, vocab_size - 1, -1])[make_seeded_ints(0, 5, 3, history_length)]
    ids[0] = make_seeded_ints(-1, vocab_size, history_length)
    common_arguments = {
        "logits": make_normal_logits(3, vocab_size),
        "token_ids": ids,
        "prompt_lens": [1024, 1025, 0],
        "total_lens": [2100, 2049, 1024],
        "repetition": 1.3,
        "frequency": [0.1, 0, -0.01],
    }
    yield make_case_factory("apply_penalties_")("across tiles", **common_arguments)
    sequences = np.array(
        [[[8191, -1], [ids[row, -1], 8192], [vocab_size - 1, -1]] for row in range(3)]
    )
    yield make_case_factory("adjust_logits")(
        "across tiles",
        **common_arguments,
        bias_sequences=sequences,
        bias_values=[[1, 2, -np.inf]] * 3,
    )

    # Lengths around the minimum and maximum count for which one sort merges duplicates.
    total_lens = [63, 64, 504, 505, 1024]
    for vocab_size in (300, 8213):  # Only a row of several tiles is interleaved.
        yield make_case_factory("adjust_logits", repetition=1.3, frequency=0.1)(
            f"duplicates among {vocab_size} logits",
            logits=make_normal_logits(5, vocab_size, "float16"),
            token_ids=make_seeded_ints(0, 16, 5, 1024),
            prompt_lens=[0] * 5,
            total_lens=total_lens,
        )


def _generate_step_cases():
    make_case = make_case_factory(
        "pack_step", token_ids=make_seeded_ints(0, 999, 3, 1700), quotas=2000, capacity=4000
    )
    lengths = {"computed_lens": [0, 511, 1683], "total_lens": [1700, 1600, 1699]}
    for block_size, first_block in (
        (1, 0),
        (3, 9),
        (511, 0),
        (512, 2**22 - 9),
        (700, 0),
        (16, 2**40),
    ):
        block_table = first_block + make_seeded_ints(0, 9, 3, -(-1700 // block_size))
        yield make_case(
            f"long chunks in blocks of {block_size}",
            **lengths,
            block_table=block_table,
            block_size=block_size,
        )

    ids = np.arange(5 * 4200).reshape(5, -1)
    for row, match_end in enumerate((1, 3, 2149, 2150, 2151)):
        ids[row, max(match_end - 5, 0) : match_end] = ids[row, 4197 - min(match_end, 5) : 4197]
    for name, tokens in (("int32", np.int32(ids)), ("equal in 32 bits", ids << 32)):
        yield make_case_factory("ngram_draft_")(
            f"matches at tile boundaries {name}",
            token_ids=tokens,
            computed_lens=[4196] * 5,
            total_lens=[4197] * 5,
            max_lens=[4200] * 5,
            k=2,
            min_n=1,
            max_n=6,
        )


def list_step_edge_cases():
    return (*_generate_sampling_cases(), *_generate_penalty_cases(), *_generate_step_cases())
