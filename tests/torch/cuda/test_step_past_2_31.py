import torch

import serveops


def test_step_ops_index_token_ids_past_2_31():
    max_length, block_size = 2**31 - 1, 2**20
    token_ids = torch.zeros(2, max_length, dtype=torch.int32, device="cuda")
    token_ids[1, :4] = torch.tensor([5, 6, 7, 8])
    token_ids[1, -5:-3] = torch.tensor([5, 6])
    state = token_ids, *torch.tensor([[0, max_length - 4], [0, max_length - 3]], device="cuda")
    block_table = torch.arange(4096).view(2, -1)

    draft_lens = serveops.ngram_draft_(*state, [max_length] * 2, k=2)
    sizes = {"block_size": block_size, "capacity": 3, "width": 3}
    step = serveops.pack_step(*state, 3, block_table, draft_lens=draft_lens, **sizes)
    assert step.ids.tolist() == [6, 7, 8]
    assert step.slots.tolist() == [
        2**31 + max_length - offset_from_end for offset_from_end in (4, 3, 2)
    ]
    assert step.sources.tolist() == [
        2 * max_length - offset_from_end for offset_from_end in (4, 3, 2)
    ]

    appended = serveops.append_tokens_(*state, [[0] * 3, [7, 8, 9]], step.kv_lens, [max_length] * 2)
    assert appended.finish.tolist() == [serveops.Finish.NONE, serveops.Finish.LENGTH]
    assert token_ids[1, -3:].tolist() == [7, 8, 9]
    assert [lens.tolist() for lens in state[1:]] == [[0, max_length]] * 2
