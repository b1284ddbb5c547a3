"""Embedding layers as vLLM builds them, of whichever class is registered under the name."""

from types import SimpleNamespace

import torch
from vllm.distributed import parallel_state
from vllm.model_executor.layers import vocab_parallel_embedding as upstream

VOCAB_SIZE, ADDED_TOKEN_COUNT, HIDDEN_SIZE = 1010, 16, 8


class Int8Method(upstream.UnquantizedEmbeddingMethod):
    """A quantised method that `isinstance` would report as unquantised."""

    def embedding(self, layer, input_):
        return super().embedding(layer, input_) * 0.5


INT8_CONFIG = SimpleNamespace(get_quant_method=lambda layer, prefix: Int8Method())


def create_table(dtype, added_token_count=0):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(
        -99, 99, (VOCAB_SIZE + added_token_count, HIDDEN_SIZE), generator=generator
    ).to(dtype)


def list_token_ids(table, dtype=torch.int64):
    return torch.arange(len(table), dtype=dtype).flip(0)


def simulate_rank(monkeypatch, rank, rank_count):
    """Installs a stub group whose all-reduce returns its input, so that a test sums the ranks."""
    group = SimpleNamespace(
        rank_in_group=rank, world_size=rank_count, all_reduce=lambda embeddings: embeddings
    )
    monkeypatch.setattr(parallel_state, "_TP", group)
    # vllm-ascend 0.35 reduces through this op, which finds a group by its name.
    group.unique_name = "tp"
    monkeypatch.setattr(torch.ops.vllm, "all_reduce", lambda embeddings, name: embeddings)


def load_layer(table, **options):
    """Returns this rank's embedding layer, loaded with its shard of `table`.

    Rows past `VOCAB_SIZE` are LoRA's added vocabulary, which follows a shard's padding.
    """
    layer = upstream.VocabParallelEmbedding(
        len(table), HIDDEN_SIZE, table.dtype, VOCAB_SIZE, **options
    )
    layer.weight_loader(layer.weight, table[:VOCAB_SIZE])
    shard = layer.shard_indices
    added_rows = table[shard.added_vocab_start_index : shard.added_vocab_end_index]
    layer.weight.data[shard.num_org_elements_padded :][: len(added_rows)] = added_rows
    return layer
