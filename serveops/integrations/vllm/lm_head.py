"""Computes vLLM's logits with `serveops.lm_head`. Importing this imports vLLM.

Only the projection in `LogitsProcessor` is replaced. The gather, the soft cap, the scale and the
model's own `compute_logits` remain vLLM's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

import serveops
from serveops.integrations.common import vllm_worker
from serveops.integrations.common.signature_check import find_incompatibility
from serveops.integrations.common.startup_check import find_failure
from serveops.integrations.vllm.patch_targets import LM_HEAD_TARGETS
from serveops.integrations.vllm.sampler import Sampler

EXACT_LOGIT_COUNT = 64
# A step with more rows uses vLLM's head, whose time hardly grows with the row count.
MAX_ROW_COUNTS = {"cuda": 32, "cpu": 4}

type ComputeLogits = Callable[[torch.Tensor], torch.Tensor]


def install_lm_head_or_fall_back(runner: Any) -> None:
    """Installs the int8 LM heads in `runner`, or warns and keeps vLLM's.

    `runner` must have serveops's sampler. Must run before memory profiling and graph capture.
    """
    heads = QuantizedHeads(runner)
    if not heads.add_model(
        "vllm's LM head", runner.model, runner.model_config, heads.compute_target_logits
    ):
        return
    runner.quantized_heads = heads
    runner.sample = heads.wrap_sample(runner.sample)
    runner.on_target_weights_replaced = heads.wrap_weight_update(runner.on_target_weights_replaced)
    vllm_worker.logger.info("serveops handles the LM head of vllm")

    drafter = runner.speculator
    if isinstance(drafter, DraftModelSpeculator) and heads.add_model(
        "the drafter's LM head",
        drafter.model,
        drafter.draft_model_config,
        heads.compute_draft_logits,
    ):
        drafter.compute_draft_logits = heads.wrap_draft_logits(drafter.compute_draft_logits)
        vllm_worker.logger.info("serveops handles the LM head of the drafter")
    runner.model_memory_usage += heads.count_bytes()


class QuantizedHeads:
    """The int8 copies of one runner's LM heads, which are used only while `is_enabled`."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self.heads: dict[torch.nn.Module, serveops.QuantizedHead] = {}  # Keyed by layer.
        self.is_enabled = self.is_probing = self.needs_refresh = False
        self.probed_layer_count = 0
        self.is_selected = True  # The benchmark sets False to measure vLLM's head.

    def add_model(
        self, component: str, model: Any, model_config: Any, compute_logits: ComputeLogits
    ) -> bool:
        """Quantizes the heads that `compute_logits` uses. On failure, warns and reverts them."""
        previous_heads, patched_modules = dict(self.heads), []

        def patch_and_probe_model() -> None:
            if cause := _find_unsupported_option(self.runner):
                raise AssertionError(cause)
            for module in model.modules():
                if isinstance(module, LogitsProcessor) and "_apply_head" not in vars(module):
                    module._apply_head = functools.partial(
                        self.project_hidden_states, module, module._apply_head
                    )
                    patched_modules.append(module)
            self.probe_model(model_config, compute_logits)

        cause = find_failure(patch_and_probe_model)
        if not vllm_worker.agree_on_sampler(component, cause, self.runner.device.type):
            self.heads = previous_heads
            for module in patched_modules:
                del module._apply_head
            return False
        # RL trainers call `load_weights` directly, and its writes to `.data` are undetectable.
        model.load_weights = self.wrap_weight_update(model.load_weights)
        return True

    def compute_target_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.runner.model_state.compute_sample_logits(hidden)

    def compute_draft_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        with self.runner.draft_context():
            return self.runner.speculator.compute_draft_logits(hidden, 0)

    @torch.inference_mode()
    def probe_model(self, model_config: Any, compute_logits: ComputeLogits) -> None:
        """Raises unless the largest logits of random hidden states agree with vLLM's."""
        generator = torch.Generator().manual_seed(0)
        hidden = torch.randn(2, model_config.get_hidden_size(), generator=generator, device="cpu")
        hidden = hidden.to(self.runner.device, model_config.dtype)
        expected = compute_logits(hidden.clone()).float()
        self.is_enabled = self.is_probing = True
        self.probed_layer_count = 0
        try:
            actual = compute_logits(hidden).float()
        finally:
            self.is_enabled = self.is_probing = False
        if not self.probed_layer_count:
            raise AssertionError(
                f"compute_logits of {model_config.model} does not project with a LogitsProcessor"
            )
        top_logits, top_ids = expected.topk(min(EXACT_LOGIT_COUNT // 2, expected.shape[-1]))
        tolerance = max(4 * torch.finfo(model_config.dtype).eps, 1e-4) * top_logits.abs().max()
        max_error = (actual.gather(-1, top_ids) - top_logits).abs().max()
        if not max_error <= tolerance:
            raise AssertionError(
                f"the largest logits differ from those of compute_logits by {max_error:.3g}, "
                f"which exceeds the tolerance {tolerance:.3g}"
            )

    def add_layer(self, layer: Any, bias: torch.Tensor | None) -> None:
        if not isinstance(
            layer.quant_method, (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
        ):
            raise AssertionError(
                f"quant_method {type(layer.quant_method).__name__} is not supported"
            )
        if bias is not None:
            raise AssertionError(f"the head's bias must be None, got shape {tuple(bias.shape)}")
        # A drafter often shares the target's weight.
        shared_heads = (head for head in self.heads.values() if head.weight.is_set_to(layer.weight))
        self.heads[layer] = next(shared_heads, None) or serveops.quantize_lm_head(layer.weight)
        self.probed_layer_count += 1

    def project_hidden_states(
        self,
        processor: Any,
        apply_upstream_head: Callable[..., torch.Tensor],
        layer: Any,
        hidden: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """Replaces `LogitsProcessor._apply_head`."""
        if self.is_probing:
            self.add_layer(layer, bias)
        if self.is_enabled:
            self.refresh_stale_heads()
        head = self.heads.get(layer) if self.is_enabled and bias is None else None
        if head is None or hidden.ndim != 2 or len(hidden) > MAX_ROW_COUNTS[hidden.device.type]:
            return apply_upstream_head(layer, hidden, bias)
        # vLLM later drops the rows past the vocabulary, which may have the largest logits.
        row_count = len(head.weight)
        token_count = processor.org_vocab_size - layer.shard_indices.org_vocab_start_index
        k = min(EXACT_LOGIT_COUNT + max(row_count - token_count, 0), row_count)
        # With vLLM's rounding, the largest logits do not depend on which head a step used.
        return serveops.lm_head(hidden, head, k).to(processor.head_dtype or hidden.dtype)

    def count_bytes(self) -> int:
        return sum(
            head.codes.nbytes + head.token_stats.nbytes + head.column_stats.nbytes
            for head in {id(head): head for head in self.heads.values()}.values()
        )

    def refresh_stale_heads(self) -> None:
        for layer, head in self.heads.items():
            is_replaced = not head.weight.is_set_to(layer.weight)
            if is_replaced:
                head = self.heads[layer] = head._replace(weight=layer.weight)
            if is_replaced or self.needs_refresh or head.is_stale:
                head.refresh()
        self.needs_refresh = False

    def call_with_heads(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.is_enabled = self.is_selected
        try:
            return function(*args, **kwargs)
        finally:
            self.is_enabled = False

    def wrap_sample(self, sample: Callable[..., Any]) -> Callable[..., Any]:
        def sample_with_heads(hidden_states: Any, input_batch: Any, grammar_output: Any) -> Any:
            self.refresh_stale_heads()  # The drafter's graphs read the heads in every step.
            if grammar_output is not None or _reads_tail_logits(self.runner.sampler, input_batch):
                return sample(hidden_states, input_batch, grammar_output)
            return self.call_with_heads(sample, hidden_states, input_batch, grammar_output)

        return sample_with_heads

    def wrap_draft_logits(self, compute_logits: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the drafter's `compute_logits` to use the int8 heads for every request.

        Drafts never change the text, so their tail logits need not be exact.
        """
        return functools.partial(self.call_with_heads, compute_logits)

    def wrap_weight_update(self, update_weights: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(update_weights)
        def invalidate_heads_and_update_weights(*args: Any, **kwargs: Any) -> Any:
            self.needs_refresh = True
            return update_weights(*args, **kwargs)

        return invalidate_heads_and_update_weights


def _reads_tail_logits(sampler: Any, input_batch: Any) -> bool:
    """Whether a request in `input_batch` has a logits processor or reports log-probabilities.

    Either can expose a tail logit, for which `lm_head` gives only an estimate.
    """
    slots = input_batch.idx_mapping_np
    return isinstance(sampler, Sampler) and bool(
        sampler.uses_processors[slots].any() or sampler.get_logprobs_dims(slots)
    )


def _find_unsupported_option(runner: Any) -> str | None:
    options = {
        f"the {runner.device.type} device": runner.device.type not in MAX_ROW_COUNTS,
        "LoRA": runner.lora_config is not None,
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        "masked_token_ids": runner.masked_token_ids is not None,
        "batch-sharded sampling": runner.batch_sharder is not None,
    }
    causes = (f"{name} is not supported" for name, is_used in options.items() if is_used)
    return next(causes, None) or find_incompatibility(*LM_HEAD_TARGETS)
