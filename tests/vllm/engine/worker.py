"""Lets vLLM's CUDA wheel run a whole engine on the CPU, with its GPU model runner and sampler.

That wheel lacks the compiled CPU attention, so plain torch replaces it. Triton's interpreter
runs the runner's own kernels.
"""

import torch

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip
from vllm import _cpu_ops
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample import sampler, states


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    slots = slots[: len(key)]
    indices = (slots >= 0).nonzero()[:, 0]
    block_ids, offsets = slots[indices] // key_cache.shape[2], slots[indices] % key_cache.shape[2]
    key_cache[block_ids, :, offsets] = key[indices]
    value_cache[block_ids, :, offsets] = value[indices]


def compute_attention(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
):
    query_offsets, block_size = query_start_loc.tolist(), key_cache.shape[2]
    requests = zip(query_offsets, query_offsets[1:], seq_lens.tolist(), block_table, strict=False)
    for start, end, seq_len, block_ids in requests:
        keys, values = (
            cache[block_ids[: -(-seq_len // block_size)]].transpose(0, 1).flatten(1, 2)[:, :seq_len]
            for cache in (key_cache, value_cache)
        )
        causal_mask = torch.ones(end - start, seq_len, dtype=torch.bool).tril(seq_len - end + start)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1),
            keys,
            values,
            causal_mask,
            scale=options["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


def apply_filters_in_torch(logits, top_k, top_p, **_):
    """Uses vLLM's torch implementation, because the interpreter cannot run the Triton one."""
    return apply_top_k_top_p_pytorch(logits, top_k, top_p)


_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = compute_attention
torch.ops._C.init_cpu_memory_env = lambda nodes: None
sampler.apply_top_k_top_p = states.apply_top_k_top_p = apply_filters_in_torch


class Worker(CPUWorker):
    pass
