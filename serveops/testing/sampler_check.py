"""A statistical test of any sampler's distribution."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from serveops.arguments.filters import FilterOrder, encode_filter_order
from serveops.arguments.scalars import to_float, to_int
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor
from serveops.gather import batch_gather
from serveops.reference.checks import Checks
from serveops.reference.filters import Filters, compute_probabilities
from serveops.sampler_data import geometric_decay_logits, populate_indices, shuffle_rows

Sampler = Callable[[Tensor, float, int, float], Any]

_OP = "check_sampler"
_LOGITS_PER_CALL = 2**23
_TOP_P_TOLERANCE = 1e-4  # The error of a float32 sum over a large vocabulary.
# Kind of row, temperature, top_k and approximate top_p. No cutoff splits a tie, because samplers
# differ in their tie rules.
_TRIALS = (
    ("peaked", 1.0, 0, 1.0),
    ("peaked", 1.0, 1, 1.0),
    ("peaked", 1.0, 5, 1.0),
    ("peaked", 0.7, 0, 0.6),
    ("Zipf", 0.7, 0, 1.0),
    ("Zipf", 1.5, 20, 1.0),
    ("Zipf", 1.0, 0, 0.9),
    ("Zipf", 0.7, 0, 0.8),
    ("Zipf", 1.3, 20, 0.7),
    ("unshuffled flat", 1.0, 0, 1.0),
    ("unshuffled Zipf", 1.0, 20, 0.9),
    ("nearly flat", 1.0, 50, 1.0),
    ("nearly flat", 1.0, 0, 0.5),
    ("masked", 2.0, 0, 1.0),
    ("masked", 1.0, 50, 1.0),
    ("masked", 1.0, 50, 0.9),
)


@dataclass(frozen=True)
class Trial:
    rows: str
    temperature: float
    top_k: int
    top_p: float
    problem: str | None

    def __str__(self) -> str:
        settings = f"temperature={self.temperature}, top_k={self.top_k}, top_p={self.top_p}"
        line = f"{self.rows} rows, {settings}"
        return f"FAIL {line}: {self.problem}" if self.problem else f"ok   {line}"


@dataclass(frozen=True, repr=False)
class SamplerReport:
    """The result of `check_sampler`, which is true if every trial passed.

    Its string has a line for each trial, with any failure.
    """

    trials: tuple[Trial, ...]
    draws: int
    false_alarm: float

    @property
    def passed(self) -> bool:
        return not any(trial.problem for trial in self.trials)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        passed_count = sum(not trial.problem for trial in self.trials)
        summary = (
            f"{'PASSED' if self.passed else 'FAILED'}: {passed_count} of {len(self.trials)} trials "
            f"hold, at {self.draws} draws each and a false-alarm rate of at most "
            f"{self.false_alarm:g}"
        )
        return "\n".join([summary, *map(str, self.trials)])


def check_sampler(
    fn: Sampler,
    *,
    like: Tensor,
    vocab_size: int = 1000,
    draws: int = 8192,
    false_alarm: float = 1e-6,
    filter_order: FilterOrder = "min_p_first",
    truncate_top_p: bool = False,
) -> SamplerReport:
    """Tests `fn(logits, temperature, top_k, top_p) -> tokens`, which has its own random state.

    It gets float32 `[B, vocab_size]` logits on the device of `like`, which it may overwrite, and
    scalar settings that mean what they do for `serveops.sample`: `top_k=0` and `top_p=1.0` are
    off. Each trial checks that no filtered token is drawn, and that the frequencies fit. A correct
    sampler fails the whole check with a probability of at most `false_alarm`.

    `filter_order` and `truncate_top_p` state which of the rules of `serveops.sample` `fn` follows.

    >>> def sample_greedily(logits, temperature, top_k, top_p):
    ...     return logits.argmax(axis=1)
    >>> check_sampler(sample_greedily, like=np.empty(0), vocab_size=64, draws=1024).passed
    False
    """
    backend, checks = get_backend(_OP, "like", like), Checks(_OP)
    vocab_size = to_int(_OP, "vocab_size", vocab_size)
    checks.expect_in_range("vocab_size", vocab_size, 64, 2**20)
    checks.expect_in_range("draws", draws := to_int(_OP, "draws", draws), 1024, 2**31)
    if not 0 < (false_alarm := to_float(_OP, "false_alarm", false_alarm)) < 1:
        checks.reject_argument(f"false_alarm must be between 0 and 1, got {false_alarm}")
    encode_filter_order(_OP, filter_order)
    rows_by_kind = _make_descending_rows(vocab_size, like)
    settings = [
        (kind, _center_top_p(rows_by_kind[kind], temperature, top_k, top_p, filter_order))
        for kind, temperature, top_k, top_p in _TRIALS
    ]

    # A token is counted by its rank; the last count is for invalid ids. Shuffling each row would
    # average out a bias by id, so some trials leave the ranks in order.
    rank_counts = np.zeros((len(settings), vocab_size + 1), np.int64)
    for start in range(0, draws, _LOGITS_PER_CALL // vocab_size):
        batch_size = min(draws - start, _LOGITS_PER_CALL // vocab_size)
        unshuffled_ranks = populate_indices(batch_size, vocab_size, like=like)
        shuffled_ranks = shuffle_rows(unshuffled_ranks, start).values
        for trial_counts, (kind, trial_settings) in zip(rank_counts, settings, strict=True):
            ranks = unshuffled_ranks if kind.startswith("unshuffled") else shuffled_ranks
            row = backend.to_device(_OP, "logits", rows_by_kind[kind], like)
            logits = batch_gather(row, ranks.reshape([-1])).reshape([batch_size, vocab_size])
            sampled_ranks = _get_token_ranks(fn(logits, *trial_settings), ranks)
            trial_counts += np.bincount(sampled_ranks, minlength=vocab_size + 1)

    trials = []
    for trial_counts, (kind, trial_settings) in zip(rank_counts, settings, strict=True):
        filters = Filters(*trial_settings, filter_order=filter_order, truncate_top_p=truncate_top_p)
        failure = _find_failure(
            trial_counts, rows_by_kind[kind], filters, false_alarm / len(settings)
        )
        trials.append(Trial(kind, *trial_settings, failure))
    return SamplerReport(tuple(trials), draws, false_alarm)


def _make_descending_rows(vocab_size: int, like: Tensor) -> dict[str, np.ndarray]:
    ranks = np.arange(vocab_size)
    # Eight logits near log(V) leave 8% of the mass to the tail, whatever V is.
    peaked_logits = geometric_decay_logits(
        1, vocab_size, 8, math.log(vocab_size), like=like
    ).tolist()[0]
    rows = {
        "peaked": sorted(peaked_logits, reverse=True),
        "Zipf": -np.log1p(ranks),
        "unshuffled Zipf": -np.log1p(ranks),
        "unshuffled flat": np.zeros(vocab_size),
        "nearly flat": -ranks / vocab_size,
        "masked": np.where(ranks < 12, -np.log1p(ranks), -np.inf),
    }
    return {kind: np.array(row, np.float32) for kind, row in rows.items()}


def _center_top_p(
    row: np.ndarray, temperature: float, top_k: int, top_p: float, filter_order: FilterOrder
) -> tuple[float, int, float]:
    """Moves `top_p` to the middle of its last token's mass, where rounding cannot matter."""
    if top_p < 1:
        filters = Filters(temperature, 0 if filter_order == "joint" else top_k)
        probabilities = compute_probabilities(row[None], filters)[0]
        cutoff_rank = np.searchsorted(probabilities.cumsum(), top_p)
        top_p = round(float(probabilities[:cutoff_rank].sum() + probabilities[cutoff_rank] / 2), 5)
    return temperature, top_k, top_p


def _get_token_ranks(sampler_result: Any, ranks: Tensor) -> np.ndarray:
    batch_size, vocab_size = ranks.shape
    tokens = np.array(
        sampler_result.tolist() if hasattr(sampler_result, "tolist") else sampler_result
    )
    if tokens.shape not in ((batch_size,), (batch_size, 1)) or tokens.dtype.kind != "i":
        description = f"{tokens.dtype} of shape {list(tokens.shape)}"
        raise ValueError(
            f"{_OP}: fn must return an integer for each of {batch_size} rows, got {description}"
        )
    tokens = tokens.reshape(batch_size, 1)
    token_ranks = np.array(batch_gather(ranks, tokens.clip(0, vocab_size - 1)).tolist())
    return np.where((tokens >= 0) & (tokens < vocab_size), token_ranks, vocab_size).ravel()


def _find_failure(
    rank_counts: np.ndarray, row: np.ndarray, filters: Filters, false_alarm: float
) -> str | None:
    """Returns how `rank_counts` contradicts `filters`, or None if the counts fit."""
    probabilities = compute_probabilities(row[None], filters)[0]
    kept_count = np.count_nonzero(probabilities)
    widened_filters = filters._replace(top_p=np.minimum(np.add(filters.top_p, _TOP_P_TOLERANCE), 1))
    allowed_count = np.count_nonzero(compute_probabilities(row[None], widened_filters))
    if rank_counts[-1]:
        return f"{rank_counts[-1]} draws were outside the vocabulary"
    if masked_count := rank_counts[:-1][row == -np.inf].sum():
        return f"{masked_count} draws were of a masked token"
    if rank_counts[allowed_count:].any():
        return (
            f"{rank_counts[allowed_count:].sum()} draws were outside the {kept_count} tokens "
            f"that the filters keep, down to rank {np.flatnonzero(rank_counts)[-1] + 1}"
        )

    # The events are each rank, and each prefix of the ranks. Chernoff's bound on a binomial tail,
    # summed over both tails of all events, needs no large-sample approximation.
    rank_counts = np.append(rank_counts[: kept_count - 1], rank_counts[kept_count - 1 :].sum())
    probabilities, sample_count = probabilities[:kept_count], rank_counts.sum()
    actual = np.concatenate([rank_counts, rank_counts.cumsum()]) / sample_count
    expected = np.concatenate([probabilities, probabilities.cumsum()]).clip(1e-12, 1 - 1e-12)
    divergence = np.add(
        *(
            frequency * np.log(frequency.clip(1e-300) / probability)
            for frequency, probability in ((actual, expected), (1 - actual, 1 - expected))
        )
    )
    index = int(np.argmax(divergence))
    if sample_count * divergence[index] < math.log(2 * len(actual) / false_alarm):
        return None
    event = (
        f"rank {index + 1}" if index < kept_count else f"the best {index - kept_count + 1} tokens"
    )
    return f"{event} got {actual[index]:.2%} of the draws, expected {expected[index]:.2%}"
