"""The torch ops that an NPU uses, against the Triton kernel."""

import torch

from serveops.integrations.vllm import torch_acceptance, triton_acceptance


def test_torch_acceptance_matches_triton():
    generator = torch.Generator().manual_seed(0)
    row_counts = torch.randint(1, 5, (40,), generator=generator)
    row_offsets = torch.nn.functional.pad(row_counts.cumsum(0), (1, 0)).int()
    row_tokens, draft_tokens = torch.randint(-1, 2, (2, row_offsets[-1]), generator=generator)
    logits = torch.zeros(len(row_tokens), 2)
    slots = torch.randperm(40, generator=generator)
    seq_lens, prefill_lens = torch.randint(3, (2, 40), generator=generator).int()
    results = []
    for module in (triton_acceptance, torch_acceptance):
        tokens, token_counts = module.accept_drafts(
            row_tokens.clone(), logits, row_offsets, draft_tokens, 4
        )
        accepted_tokens = [
            row[:token_count].tolist()
            for row, token_count in zip(tokens, token_counts, strict=True)
        ]
        first_tokens = row_tokens[:40].clone()
        sampled_counts, rejected_counts = module.accept_tokens(
            first_tokens, logits, torch.arange(41), seq_lens, slots, prefill_lens
        )
        tensors = (token_counts, first_tokens, sampled_counts, rejected_counts)
        results.append((accepted_tokens, [(tensor.dtype, tensor.tolist()) for tensor in tensors]))
    assert results[0] == results[1]
    assert {1, 2, 3} <= set(map(len, results[0][0]))
