"""Replaces the sampling inside FastDeploy's `Sampler` and `SpeculativeSampler`.

Their `forward_cuda` methods still run, so grammar masks, penalties, log-probabilities and the
verification of drafts remain FastDeploy's. They run with a `softmax` that only tags the logits with
the step, and the replaced functions read that tag. In a step that needs real probabilities the
softmax runs, and the same functions sample from its result.
"""

import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import paddle
import wrapt

from serveops.backends.frameworks import Tensor
from serveops.integrations.fastdeploy.distribution import (
    Distribution,
    describe_logits,
    describe_probabilities,
    select_rows,
)
from serveops.integrations.fastdeploy.patch_targets import (
    FORWARD_PARAMETERS,
    FUNCTION_SIGNATURES,
    find_unknown_probability_use,
)
from serveops.integrations.fastdeploy.readiness import (
    guard_replacement,
    log_fallback,
    log_replacement,
)

_PROBABILITY_PASSES = "softmax and min-p, and samples from their result"


class _Step(NamedTuple):
    """One call of `forward_cuda`. The step replaces `paddle.nn.functional` in that call."""

    metadata: Any
    share_inputs: Any  # None without speculation.
    has_min_p: bool

    def softmax(self, logits: Tensor, axis: int = -1) -> Tensor:
        tagged_logits = logits.detach()
        tagged_logits.serveops_step = self
        return tagged_logits

    def __getattr__(self, name: str) -> Any:
        return getattr(paddle.nn.functional, name)


def _get_step(probs: Tensor) -> _Step | None:
    """Returns the step if `probs` holds logits, or None if it holds probabilities."""
    return getattr(probs, "serveops_step", None)


def _get_output_slots(share_inputs: Any, row_count: int) -> Tensor | None:
    """Returns the slot of each of `row_count` logits rows, or None without speculation.

    Under speculation, a slot has any number of rows of logits, and an idle slot has none.
    """
    return None if share_inputs is None else share_inputs["batch_id_per_token_output"][:row_count]


class _SamplerFunctions:
    """The replacements of the sampler module's functions, with FastDeploy's parameter names."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._upstream = dict(vars(module))

    @property
    def _sampling_class(self) -> str:
        return self._module.FD_SAMPLING_CLASS.lower()

    def skip_min_p(self, probs: Tensor, min_p_arr: Any, min_p_arr_cpu: Any) -> Tensor:
        if _get_step(probs):
            return probs
        return self._upstream["min_p_sampling"](probs, min_p_arr, min_p_arr_cpu)

    def sample_with_filters(
        self,
        probs: Tensor,
        sampling_metadata: Any,
        top_p: Tensor | None = None,
        top_k: Tensor | None = None,
        topp_seed: Tensor | None = None,
    ) -> Tensor:
        """Samples a token from each row of `probs` with top-k and top-p.

        `top_p`, `top_k` and `topp_seed` have one value per row, unless they are the per-slot tables
        of `sampling_metadata`.
        """
        metadata, row_count = sampling_metadata, probs.shape[0]
        if step := _get_step(probs):
            return self._sample_logits(step, probs, topp_seed)
        slots = None
        if top_p is metadata.top_p:  # The naive speculative method passes per-slot tables.
            slots = _get_output_slots(getattr(metadata, "share_inputs", None), row_count)
        top_k_rows, top_p_rows, seeds = (
            select_rows(table if override is None else override, row_count, slots)
            for override, table in (
                (top_k, metadata.top_k),
                (top_p, metadata.top_p),
                (topp_seed, metadata.seed),
            )
        )
        return self._sample_rows(describe_probabilities(probs, top_k_rows, top_p_rows), seeds)

    def sample_without_filters(self, probs: Tensor, topp_seed: Tensor | None = None) -> Tensor:
        """Samples from `probs` for the `triton` class, which filters real probabilities itself."""
        if step := _get_step(probs):
            return self._sample_logits(step, probs, topp_seed)
        seeds = select_rows(topp_seed, probs.shape[0])
        return self._sample_rows(describe_probabilities(probs), seeds)

    def _sample_logits(self, step: _Step, logits: Tensor, row_seeds: Tensor | None) -> Tensor:
        metadata, row_count = step.metadata, logits.shape[0]
        slots = _get_output_slots(step.share_inputs, row_count)
        if row_seeds is None or row_seeds is metadata.seed:
            seeds = select_rows(metadata.seed, row_count, slots)
        else:
            seeds = select_rows(row_seeds, row_count)
        return self._sample_rows(
            describe_logits(logits, metadata, slots, step.has_min_p, self._sampling_class), seeds
        )

    def _sample_rows(self, distribution: Distribution, seeds: Tensor | None) -> Tensor:
        log_replacement(f"sampling, with the distribution of the {self._sampling_class} class")
        if seeds is None:
            seeds = paddle.randint(0, 2**31 - 1, [distribution.logits.shape[0]])
        return distribution.sample_tokens(seeds, self._sampling_class)

    def compute_mask(
        self, probs: Tensor, top_p: Tensor, top_k: Tensor | None = None, top_k_list: Any = None
    ) -> tuple[Tensor, Tensor, Tensor, int]:
        log_replacement("sampling mask")
        if step := _get_step(probs):
            slots = _find_accepted_slots(step.share_inputs)
            distribution = describe_logits(
                probs, step.metadata, slots, step.has_min_p, self._sampling_class
            )
        elif self._sampling_class == "triton":
            distribution = describe_probabilities(probs)
        else:
            tables = (select_rows(table, probs.shape[0]) for table in (top_k, top_p))
            distribution = describe_probabilities(probs, *tables)
        return distribution.compute_mask()


def _find_accepted_slots(share_inputs: Any) -> Tensor | None:
    """Returns the slot of each accepted token, or None without speculation.

    Under speculation, the sampling mask has a row for each accepted token.
    """
    if share_inputs is None:
        return None
    slot_count = share_inputs["seq_lens_this_time"].shape[0]
    accepted_counts = share_inputs["accept_num"][:slot_count].flatten()
    return paddle.arange(slot_count).repeat_interleave(accepted_counts)


def patch_sampler(module: ModuleType) -> None:
    mismatches = {
        name: f"expected {name}({', '.join(expected_parameters)})"
        for name, expected_parameters in FUNCTION_SIGNATURES.items()
        if hasattr(module, name)
        and _get_parameter_names(getattr(module, name)) != expected_parameters
    }
    if "_sample_from_probs" in mismatches or not hasattr(module, "_sample_from_probs"):
        expected_parameters = ", ".join(FUNCTION_SIGNATURES["_sample_from_probs"])
        log_fallback("sampling", f"expected _sample_from_probs({expected_parameters})")
        return
    functions = _SamplerFunctions(module)
    replacements: dict[str, Callable[..., Any]] = {
        "_sample_from_probs": functions.sample_with_filters,
        "_random_sample": functions.sample_without_filters,
        "_compute_sampling_mask": functions.compute_mask,
        "min_p_sampling": functions.skip_min_p,
    }
    for name, replacement in replacements.items():
        if hasattr(module, name) and name not in mismatches:
            setattr(module, name, guard_replacement(replacement, getattr(module, name)))
    for class_name in filter(vars(module).get, FORWARD_PARAMETERS):
        sampler_class = getattr(module, class_name)
        if reason := next(iter(mismatches.values()), None) or _check_class(sampler_class):
            log_fallback(_PROBABILITY_PASSES, reason)
        else:
            _patch_class(module, sampler_class)


def _get_parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def _check_class(sampler_class: Any) -> str | None:
    """Returns why the softmax of `sampler_class` cannot be skipped, or None."""
    name = sampler_class.__name__
    expected_parameters, forward = FORWARD_PARAMETERS[name], vars(sampler_class).get("forward_cuda")
    is_plain_function = isinstance(forward, FunctionType) and not hasattr(forward, "__wrapped__")
    if (
        not is_plain_function
        or _get_parameter_names(forward)[: len(expected_parameters)] != expected_parameters
    ):
        return f"expected {name}.forward_cuda({', '.join(expected_parameters)}, ...)"
    try:
        line = find_unknown_probability_use(inspect.getsource(sampler_class))
    except (OSError, TypeError):
        return f"the source of {name} is unavailable"
    return line and f"{name} uses probabilities in `{line}`"


def _patch_class(module: ModuleType, sampler_class: Any) -> None:
    """Replaces `forward_cuda` of `sampler_class`.

    Must run before the first instance is created, because the constructor binds that method.
    """
    upstream = sampler_class.forward_cuda
    is_speculative = sampler_class.__name__ == "SpeculativeSampler"

    def run_forward(
        sampler: Any, logits: Tensor, sampling_metadata: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        if reason := _find_probability_consumer(module, sampler, sampling_metadata):
            log_fallback(*reason)
            return upstream(sampler, logits, sampling_metadata, *arguments, **keywords)
        log_replacement("softmax, min-p and top-k passes")
        share_inputs, has_min_p = None, True
        if is_speculative:
            share_inputs = arguments[1] if len(arguments) > 1 else keywords["share_inputs"]
            # FastDeploy ignores min-p when it verifies drafts.
            has_min_p = _uses_naive_method(sampler)
        overrides = {
            "F": _Step(sampling_metadata, share_inputs, has_min_p),
            "_apply_triton_top_k_top_p": lambda logits, *_, **__: logits,
        }
        forward = _override_globals(upstream, overrides)
        return forward(sampler, logits, sampling_metadata, *arguments, **keywords)

    sampler_class.forward_cuda = guard_replacement(run_forward, upstream)
    wrapt.wrap_function_wrapper(sampler_class, "__init__", _record_entropy_flag)


def _override_globals(function: FunctionType, overrides: dict[str, Any]) -> FunctionType:
    """Returns a copy of `function` with `overrides` in its globals. The module is unchanged."""
    copy = FunctionType(
        function.__code__,
        function.__globals__ | overrides,
        argdefs=function.__defaults__,
        closure=function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _record_entropy_flag(
    initialize: Callable[..., None], sampler: Any, arguments: Any, keywords: Any
) -> None:
    initialize(*arguments, **keywords)
    config = arguments[0] if arguments else keywords.get("fd_config")
    model_config = getattr(config, "model_config", None)
    sampler.serveops_has_entropy = getattr(model_config, "enable_entropy", False)


def _uses_naive_method(sampler: Any) -> bool:
    return sampler.spec_method is None or sampler.spec_method.name == "NAIVE"


def _find_probability_consumer(
    module: ModuleType, sampler: Any, metadata: Any
) -> tuple[str, str] | None:
    """Returns the fallback's component and reason, if this step needs FastDeploy's passes."""
    strategy = getattr(sampler, "verify_strategy", None)
    if strategy is not None and strategy.name == "TOPP" and not _uses_naive_method(sampler):
        return "sampling", "the topp verification strategy samples inside its own kernel"
    if metadata.enable_early_stop:
        return _PROBABILITY_PASSES, "early stopping reads the probabilities"
    if module.envs.FD_DETERMINISTIC_LOG_MODE:
        return _PROBABILITY_PASSES, "FD_DETERMINISTIC_LOG_MODE records the probabilities"
    if module.FD_SAMPLING_CLASS.lower() == "triton" and sampler.serveops_has_entropy:
        return _PROBABILITY_PASSES, "entropy is computed from the logits that triton has filtered"
    return None
