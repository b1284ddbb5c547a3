"""The small kernels around a model in a serving step.

Each op takes NumPy arrays, torch tensors or Paddle tensors, and returns results of the same
framework on the same device. Importing this package imports no framework and compiles nothing.
"""

import importlib
from types import ModuleType

from serveops.backends.dispatch import load
from serveops.backends.faults import check
from serveops.bias import BiasRules, bias_rules
from serveops.core.errors import BackendError
from serveops.gather import batch_gather, gather_last_token
from serveops.mrope.config import MRopeConfig
from serveops.padding import (
    Packed,
    SystemOffsets,
    get_padding_offset_system,
    remove_padding,
    restore_padding,
)
from serveops.penalties import adjust_logits, apply_penalties_
from serveops.positions import MRopePositions, get_position_ids, mrope_positions
from serveops.quantized_head import QuantizedHead, lm_head, quantize_lm_head
from serveops.sampler_data import Shuffled, geometric_decay_logits, populate_indices, shuffle_rows
from serveops.sampling import Logprobs, SamplingMask, sample, sampling_mask, top_logprobs
from serveops.step import Appended, Finish, PackedStep, append_tokens_, ngram_draft_, pack_step
from serveops.vocab import (
    MaskedInput,
    VocabShard,
    get_masked_input_and_mask,
    vocab_parallel_embedding,
)

__version__ = "0.3.0.dev0"

__all__ = [
    "Appended",
    "BackendError",
    "BiasRules",
    "Finish",
    "Logprobs",
    "MRopeConfig",
    "MRopePositions",
    "MaskedInput",
    "Packed",
    "PackedStep",
    "QuantizedHead",
    "SamplingMask",
    "Shuffled",
    "SystemOffsets",
    "VocabShard",
    "adjust_logits",
    "append_tokens_",
    "apply_penalties_",
    "batch_gather",
    "bias_rules",
    "check",
    "gather_last_token",
    "geometric_decay_logits",
    "get_masked_input_and_mask",
    "get_padding_offset_system",
    "get_position_ids",
    "lm_head",
    "load",
    "mrope_positions",
    "ngram_draft_",
    "pack_step",
    "populate_indices",
    "quantize_lm_head",
    "remove_padding",
    "restore_padding",
    "sample",
    "sampling_mask",
    "shuffle_rows",
    "top_logprobs",
    "vocab_parallel_embedding",
]


def __getattr__(name: str) -> ModuleType:
    if name not in ("distributed", "fastdeploy", "testing"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
