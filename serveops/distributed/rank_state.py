"""One rank's computation in a call of `serveops.distributed`, without the collectives."""

from typing import Any

from serveops.arguments.filters import FilterOrder, encode_filter_order
from serveops.arguments.per_row import Ints, OptionalInts, OptionalReals, split_setting
from serveops.arguments.scalars import to_float, to_int, to_optional_tensor, to_seed
from serveops.backends.dispatch import get_backend
from serveops.backends.frameworks import Tensor, is_torch
from serveops.sampling import MAX_LOGPROBS, Logprobs
from serveops.vocab import VocabShard, to_shard_bounds

# Key counts of a summary: the maximum, the minimum if sampling from candidates, and the count for a
# `top_k` with no known bound.
_MAX_KEYS, _CANDIDATE_KEYS, _DEFAULT_KEYS = MAX_LOGPROBS, 48, 64
# A search finds 6 bits of a logit per all-reduce. A float16 has 19 significant bits as a float32.
_DIGITS = {"torch.bfloat16": 3, "torch.float16": 4, "torch.float32": 6}
_ANY_TOP_K = 2**31
# The int64 words of a row in each message, as in csrc_common/ops/shards/messages.h.
SUMMARY_WORDS, TOTALS_WORDS = 139, 96


class RankState:
    """With `tokens` the call is `top_logprobs`, and otherwise `sample`.

    Pass all ranks' `summary` to `merge_message`. Then, `rounds` times, pass it the sum of all
    ranks' `compute_totals()`.
    """

    def __init__(
        self,
        logits: Tensor,
        shard: VocabShard,
        *,
        seeds: Ints = 0,
        steps: Ints = 0,
        tokens: Tensor | None = None,
        k: int = 0,
        temperature: OptionalReals = 1.0,
        top_k: OptionalInts = 0,
        top_p: OptionalReals = 1.0,
        min_p: OptionalReals = 0.0,
        filter_order: FilterOrder = "min_p_first",
        token_bitmask: Tensor | None = None,
        rows: Tensor | None = None,
        max_top_k: int | None = None,
    ) -> None:
        self._is_sampling = tokens is None
        op = "sample" if self._is_sampling else "top_logprobs"
        if not is_torch(logits):
            raise TypeError(f"{op}: logits must be a torch tensor, got {type(logits).__name__}")
        if (device := logits.device.type) not in ("cpu", "cuda", "meta"):
            raise NotImplementedError(f"{op}: there is no kernel for shards on the {device} device")
        backend = get_backend(op, "logits", logits)

        def split_argument(name: str, value: Any, convert_scalar: Any) -> tuple[Tensor | None, Any]:
            return split_setting(backend, op, name, value, logits, convert_scalar)

        seed_table, seed = split_argument("seeds", seeds, to_seed)
        step_table, step = split_argument("steps", steps, to_seed)
        temperatures, temperature = split_argument("temperature", temperature, to_float)
        top_ks, top_k = split_argument("top_k", top_k, to_int)
        top_ps, top_p = split_argument("top_p", top_p, to_float)
        min_ps, min_p = split_argument("min_p", min_p, to_float)
        order_code = encode_filter_order(op, filter_order)
        self._is_joint = filter_order == "joint"
        self._ops, self._logits, self._shard = backend.ops, logits, to_shard_bounds(op, shard)
        self._mask = to_optional_tensor(backend, op, "token_bitmask", token_bitmask, logits)
        self._k, self._digits = to_int(op, "k", k), _DIGITS.get(str(logits.dtype), 1)
        self._max_top_k = _ANY_TOP_K if max_top_k is None else to_int(op, "max_top_k", max_top_k)
        if self._max_top_k < 0:
            raise ValueError(f"{op}: max_top_k must be at least 0, got {max_top_k}")

        if (temperatures is None and temperature == 0) or (top_ps is None and top_p == 0):
            self._width, self.rounds = self._plan_collectives(1, False, False)
        else:
            self._width, self.rounds = self._plan_collectives(
                top_k if top_ks is None else None,
                top_ps is not None or top_p != 1,
                min_ps is not None or min_p != 0,
            )
        self.summary = backend.ops.shard_summary(
            logits,
            to_optional_tensor(backend, op, "tokens", tokens, logits),
            *(seed_table, step_table, temperatures, top_ks, top_ps, min_ps, self._mask),
            to_optional_tensor(backend, op, "rows", rows, logits),
            *(seed, step, temperature, top_k, top_p, min_p, order_code, self._k),
            *(self._width, self.rounds, self._max_top_k, *self._shard),
        )
        self._plans: Tensor | None = None

    def _plan_collectives(self, top_k: Any, has_top_p: bool, has_min_p: bool) -> tuple[int, int]:
        """Returns the keys in a summary, and the all-reduce count. `top_k` is None for a tensor."""
        if top_k is not None and 0 < top_k <= _MAX_KEYS:
            return max(top_k, self._k), int(not self._is_sampling or (has_top_p and self._is_joint))
        top_k_bound = self._max_top_k if top_k is None else min(top_k, self._max_top_k)
        has_large_top_k = top_k_bound > _MAX_KEYS
        key_count = _DEFAULT_KEYS if has_large_top_k else max(top_k_bound, 1)
        if not self._is_sampling:
            return max(key_count, self._k), 1 + self._digits * (has_large_top_k + has_top_p)
        if top_k is None or top_k > 0 or has_top_p or has_min_p:
            key_count = max(key_count, _CANDIDATE_KEYS)
        needs_search = has_large_top_k and has_top_p and not self._is_joint
        return key_count, (has_large_top_k or has_top_p) + self._digits * needs_search

    def merge_message(self, received_message: Tensor) -> None:
        self._plans, *self._results = self._ops.shard_merge(
            received_message,
            self._plans,
            self._is_sampling,
            self._k,
            self._width,
            self._max_top_k,
            self._digits,
        )

    def compute_totals(self) -> Tensor:
        return self._ops.shard_totals(self._logits, self._mask, self._plans, *self._shard)

    def get_result(self) -> Any:
        results, token_logprobs, top_ids, top_logprobs = self._results
        return (
            results
            if self._is_sampling
            else Logprobs(token_logprobs, results, top_ids, top_logprobs)
        )
