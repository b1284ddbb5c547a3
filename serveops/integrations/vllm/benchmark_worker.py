"""The part of `serveops.integrations.vllm_bench` that runs in the workers. It imports vLLM."""

import functools
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from serveops.integrations.vllm.drafter import has_draft_sampler
from serveops.integrations.vllm.installation import install_sampler, uninstall_sampler
from serveops.integrations.vllm.runner_hook import find_fallback_cause


class WorkerExtension:
    """vLLM adds these methods to each worker."""

    model_runner: Any
    rank: int
    _is_fp8_head_selected = False

    def describe_sampling(self) -> dict[str, Any]:
        runner = self.model_runner
        if runner.sampler is None:
            return {}
        self.select_sampler("vllm")
        return {
            "fallback_cause": find_fallback_cause(runner),
            "uses_flashinfer": getattr(runner.sampler, "use_flashinfer", False),
            "has_drafts": runner.rejection_sampler is not None,
            "has_quantized_head": hasattr(runner, "quantized_heads"),
        }

    def select_sampler(self, sampler_name: str) -> None:
        """Activates `sampler_name`, a benchmark column. No request may be running."""
        runner = self.model_runner
        if runner.sampler is None:
            return
        previous_key = self._get_draft_graph_key()
        vars(runner.sampler).pop("sample_tokens", None)
        uninstall_sampler(runner)
        if sampler_name not in ("vllm", "vllm fp8 head"):
            install_sampler(runner)
        if sampler_name == "no sampling":
            runner.sampler.sample_tokens = lambda logits, rows, slots, steps: torch.zeros_like(
                steps
            )
        if hasattr(runner, "quantized_heads"):
            runner.quantized_heads.is_selected = sampler_name == "lm_head"
        self._is_fp8_head_selected = sampler_name == "vllm fp8 head"
        if runner.speculator is not None and self._get_draft_graph_key() != previous_key:
            self._swap_draft_graphs(previous_key)

    def _get_draft_graph_key(self) -> tuple[bool, ...]:
        """Returns flags for the drafter's sampler and LM head, which its graphs capture."""
        runner = self.model_runner
        uses_lm_head = hasattr(runner, "quantized_heads") and runner.quantized_heads.is_selected
        return has_draft_sampler(runner.speculator), uses_lm_head, self._is_fp8_head_selected

    @torch.inference_mode()
    def _swap_draft_graphs(self, previous_key: tuple[bool, ...]) -> None:
        """Stores the drafter's graphs, and restores or captures those of the current key."""
        runner = self.model_runner
        attributes = vars(runner.speculator).values()
        managers = [value for value in attributes if isinstance(value, CudaGraphManager)]
        if not any(manager.graphs for manager in managers):
            return
        graphs_by_key = vars(self).setdefault("_draft_graphs_by_key", {})
        graphs_by_key[previous_key] = [manager.graphs for manager in managers]
        stored_graphs = graphs_by_key.get(self._get_draft_graph_key())
        for index, manager in enumerate(managers):
            manager.graphs = stored_graphs[index] if stored_graphs else {}
        if not stored_graphs:
            with set_current_vllm_config(runner.vllm_config), runner.draft_context():
                runner.speculator.capture()

    def _find_lm_heads(self) -> list[Any]:
        """Returns the heads of the target and the drafter, and a shared head once."""
        runner = self.model_runner
        models = [model for model in (runner.model, runner.get_draft_model()) if model is not None]
        modules = torch.nn.ModuleList(models).modules()
        return [module for module in modules if isinstance(module, ParallelLMHead)]

    def create_fp8_heads(self) -> None:
        """Makes vLLM's per-channel FP8 copy of each head, for the column "vllm fp8 head"."""
        from vllm.model_executor.layers.quantization.online.lm_head import quantized_lm_head_copy

        def apply_selected_head(
            apply_upstream_head: Any, fp8_head: Any, layer: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if self._is_fp8_head_selected:
                return fp8_head.quant_method.apply(fp8_head, *args, **kwargs)
            return apply_upstream_head(layer, *args, **kwargs)

        for head in self._find_lm_heads():
            with set_current_vllm_config(self.model_runner.vllm_config):
                fp8_head, quant_method = quantized_lm_head_copy(head, "fp8"), head.quant_method
            quant_method.apply = functools.partial(
                apply_selected_head, quant_method.apply, fp8_head
            )

    @torch.no_grad()
    def randomize_lm_head(self, logit_deviation: float) -> None:
        """Randomizes the heads. The next step scales their logits to `logit_deviation`."""
        model = self.model_runner.model
        weights = {head.weight.data_ptr(): head.weight for head in self._find_lm_heads()}.values()
        for weight in weights:
            # With one seed, a drafter that has the target's config remains equal to the target.
            weight.normal_(generator=torch.Generator(weight.device).manual_seed(self.rank))

        def scale_head_and_compute_logits(*args: Any, **kwargs: Any) -> torch.Tensor:
            del model.compute_logits
            scale = logit_deviation / model.compute_logits(*args, **kwargs).float().std()
            for weight in weights:
                weight.mul_(scale)
            return model.compute_logits(*args, **kwargs)

        model.compute_logits = scale_head_and_compute_logits
