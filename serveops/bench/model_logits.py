"""A real model's logits, whose nucleus is far smaller than that of Zipf-distributed logits.

They are computed once and stored in the cache directory. Copy that file to a machine with no
network.
"""

import tempfile
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from serveops.builder.library import get_cache_directory

MODEL = "HuggingFaceTB/SmolLM2-135M"
_ROWS_PER_TEXT = 16
# A logit is stored as one byte: its distance below the row's maximum, in units of _STEP. That is
# the spacing of bfloat16 values from 16 to 32.
_STEP = 1 / 8


class ModelUnavailableError(Exception):
    """The arrays are not cached, and the model cannot be loaded."""


def create_model_logits(batch_size: int, vocab_size: int) -> Tensor:
    """Random rows of the stored logits, widened to `[batch_size, vocab_size]` float32.

    The added tokens repeat logits from the lower half of their row. Like the rare tokens of a large
    vocabulary, they have high ids and almost no mass, so the nucleus keeps its size.
    """
    distances, maxima = map(torch.tensor, _load_logits(get_logits_path()))
    rows = torch.randperm(len(maxima)).repeat(-(-batch_size // len(maxima)))[:batch_size]
    distances = distances[rows].float()
    token_count = distances.shape[1]
    lower_half = distances.topk(token_count // 2).values
    added_distances = lower_half.gather(
        1, torch.randint(token_count // 2, (batch_size, vocab_size - token_count))
    )
    distances = torch.cat([distances, added_distances], 1)
    # Dithering within a step removes the ties that quantization made.
    return maxima[rows, None] - (distances + torch.rand_like(distances) - 0.5) * _STEP


def get_logits_path() -> Path:
    return get_cache_directory() / "smollm2-135m-logits.npz"


@cache
def _load_logits(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if not path.exists():
        save_logits(compute_logits(), path)
    with np.load(path) as arrays:
        return arrays["distances"], arrays["maxima"]


def save_logits(logits: np.ndarray, path: Path) -> None:
    maxima = logits.max(1)
    distances = ((maxima[:, None] - logits) / _STEP).round().clip(max=255).astype(np.uint8)
    save_arrays(path, distances=distances, maxima=maxima)


def save_arrays(path: Path, **arrays: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
    Path(file.name).chmod(0o644)
    Path(file.name).replace(path)  # Atomic, since precompilation runs several processes.


def compute_logits() -> np.ndarray:
    hidden, weight = compute_head_inputs(get_logits_path())
    return (hidden @ weight.T).numpy()


@torch.no_grad()
def compute_head_inputs(cache_path: Path) -> tuple[Tensor, Tensor]:
    """Returns the LM head's inputs and weight.

    The inputs are the hidden states at the last `_ROWS_PER_TEXT` positions of each text.
    """
    texts = tomllib.loads(Path(__file__).with_name("model_texts.toml").read_text("utf-8"))
    with torch.device("cpu"):
        try:
            from transformers import AutoModelForCausalLM, AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(MODEL)
            model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        except (ImportError, OSError) as error:
            raise ModelUnavailableError(
                f"transformers cannot load {MODEL} ({type(error).__name__}). "
                f"Copy {cache_path} from a machine where it can."
            ) from error
        outputs = [model.model(**tokenizer(text, return_tensors="pt")) for text in texts.values()]
    hidden = torch.cat([output.last_hidden_state[0, -_ROWS_PER_TEXT:] for output in outputs])
    return hidden, model.lm_head.weight.detach()
