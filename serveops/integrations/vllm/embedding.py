"""The replacement for vLLM's `VocabParallelEmbedding`. Importing this imports vLLM."""

from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers import vocab_parallel_embedding as upstream
from vllm.platforms import current_platform

import serveops
from serveops.integrations.common.vllm_worker import find_load_failure


# The subclass keeps vLLM's class name, by which quantisation configs select their layers.
class VocabParallelEmbedding(upstream.VocabParallelEmbedding):
    """Masks, looks up and zeroes in one kernel. A quantised table or one rank uses vLLM's code."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The library loads here because a graph from vLLM's cache calls it without Python.
        self._has_kernels = self._is_unquantized_shard() and not find_load_failure(
            current_platform.device_type
        )

    def _is_unquantized_shard(self) -> bool:
        return self.tp_size > 1 and type(self.quant_method) is upstream.UnquantizedEmbeddingMethod

    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        if not (self._has_kernels and self._is_unquantized_shard()):
            return super().forward(input_)
        shard_bounds = [getattr(self.shard_indices, name) for name in serveops.VocabShard._fields]
        embeddings = serveops.vocab_parallel_embedding(
            input_, self.weight, serveops.VocabShard(*shard_bounds)
        )
        if not self.reduce_results:
            return embeddings
        group = self.parallel_group
        all_reduce = tensor_model_parallel_all_reduce if group is None else group.all_reduce
        if embeddings.element_size() == 1:
            # Collectives cannot add fp8. A row is nonzero on one rank, so an int8 sum is exact.
            return all_reduce(embeddings.view(torch.int8)).view(embeddings.dtype)
        return all_reduce(embeddings)
