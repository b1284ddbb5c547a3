"""A real model's LM head and hidden states, repeated with perturbations to any size.

The number of logits that `lm_head` recomputes depends on the data, and random weights have other
margins than trained ones. The arrays are cached like those of model_logits.py.
"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from serveops.bench import model_logits

# The tokenizer gives frequent tokens low ids, so these include most rows' largest logits.
_STORED_TOKEN_COUNT = 16_384


def create_model_head(batch_size: int, vocab_size: int, hidden_size: int) -> tuple[Tensor, Tensor]:
    """Returns bfloat16 `[batch_size, hidden_size]` states and `[vocab_size, hidden_size]` weights.

    Each added token mixes two stored ones, which preserves the columns' means and variances.
    Repeated columns get 1% noise, and divide their hidden value, which preserves the logits.
    """
    hidden, stored_weight = (torch.tensor(array).float() for array in _load_head(get_head_path()))
    mean = stored_weight.mean(0)
    first_ids, second_ids = torch.randint(
        len(stored_weight), (2, max(vocab_size - len(stored_weight), 0))
    )
    added_weight = (
        mean + (stored_weight[first_ids] + stored_weight[second_ids] - 2 * mean) * 0.5**0.5
    )
    columns = torch.arange(hidden_size) % stored_weight.shape[1]
    weight = torch.cat([stored_weight[:vocab_size], added_weight]).bfloat16()[:, columns]
    weight.addcmul_(weight, torch.randn_like(weight), value=0.01)
    rows = torch.randperm(len(hidden)).repeat(-(-batch_size // len(hidden)))[:batch_size]
    return (hidden[rows][:, columns] / columns.bincount()[columns]).bfloat16(), weight


def get_head_path() -> Path:
    return model_logits.get_logits_path().with_name("smollm2-135m-head.npz")


@cache
def _load_head(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not path.exists():
        hidden, weight = (
            tensor.half().numpy() for tensor in model_logits.compute_head_inputs(path)
        )
        model_logits.save_arrays(path, hidden=hidden, weight=weight[:_STORED_TOKEN_COUNT])
    with np.load(path) as arrays:
        return arrays["hidden"], arrays["weight"]
