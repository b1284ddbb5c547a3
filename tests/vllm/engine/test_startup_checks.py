"""What a worker decides once its model is loaded, for altered copies of a later vLLM's classes."""

import importlib

import pytest

from serveops.integrations.vllm import patch_targets
from serveops.integrations.vllm.installation import uninstall_sampler
from serveops.integrations.vllm.runner_hook import install_sampler_or_fall_back
from serveops.integrations.vllm.sampler import Sampler
from tests.vllm.engine.engines import NGRAM_DRAFTS, generate_tokens, get_runner, start_engine
from tests.vllm.plugin import read_altered_source, set_vllm_version

REQUEST = ({"prompt_token_ids": [7, 8, 9]}, {"allowed_token_ids": [9]})


@pytest.fixture(scope="module")
def llm(tiny_model):
    return start_engine(tiny_model, speculative_config=dict(NGRAM_DRAFTS))


@pytest.fixture
def runner(llm, monkeypatch):
    set_vllm_version(monkeypatch, "0.37.0")
    uninstall_sampler(get_runner(llm))
    return get_runner(llm)


def alter_method(monkeypatch, target, method_name, old_text, new_text):
    """Replaces one method of vLLM's class with that of an altered copy of its module."""
    module = importlib.import_module(target.module)
    namespace = {"__name__": module.__name__}
    source = read_altered_source(target, old_text, new_text)
    exec(compile(source, module.__file__, "exec"), namespace)
    altered_method = getattr(namespace[target.class_name], method_name)
    namespace.update(vars(module))  # Keeps the patches of the CPU worker.
    monkeypatch.setattr(getattr(module, target.class_name), method_name, altered_method)


def test_later_release_uses_serveops_sampler_if_comparison_agrees(llm, runner, get_warnings):
    install_sampler_or_fall_back(runner)
    assert get_warnings() == []
    assert type(runner.sampler) is Sampler
    assert generate_tokens(llm, [REQUEST], 2) == [[9, 9]]


@pytest.mark.parametrize(
    ("target", "method_name", "old_text", "new_text", "expected"),
    [
        pytest.param(
            *(patch_targets.SAMPLER, "apply_sampling_params", "# Apply temperature in place."),
            "self.sampling_states.apply_min_p(logits, expanded_idx_mapping, idx_mapping_np)",
            "its sampler returns different log-probabilities for {'temperature': 2, 'min_p': 0.15}",
            id="min_p_before_temperature",
        ),
        pytest.param(
            *(patch_targets.REJECTION_SAMPLER, "_verify"),
            "return processed_logits, sampled, num_sampled",
            "return processed_logits, sampled, num_sampled - 1",
            "its rejection sampler returns different token counts",
            id="num_sampled_without_bonus_token",
        ),
    ],
)
def test_later_release_falls_back_if_comparison_differs(
    runner, target, method_name, old_text, new_text, expected, monkeypatch, get_warnings
):
    alter_method(monkeypatch, target, method_name, old_text, new_text)
    install_sampler_or_fall_back(runner)
    assert type(runner.sampler) is not Sampler
    [warning] = get_warnings()
    assert f"falls back to vllm's sampler: vLLM 0.37.0 is untested, and {expected}" in warning


def test_later_release_falls_back_if_attribute_is_missing(runner, monkeypatch, get_warnings):
    monkeypatch.delattr(runner.sampler, "trace_replay_state")
    install_sampler_or_fall_back(runner)
    assert type(runner.sampler) is not Sampler
    [warning] = get_warnings()
    assert "vLLM 0.37.0 raised AttributeError" in warning
    assert "trace_replay_state" in warning


def test_engine_falls_back_if_library_fails_to_load(
    llm, runner, build_failure_warning, get_warnings
):
    install_sampler_or_fall_back(runner)
    assert type(runner.sampler) is not Sampler
    assert get_warnings() == [build_failure_warning]
    assert generate_tokens(llm, [REQUEST], 1) == [[9]]


def test_serveops_sampler_keeps_may_mask_logits_and_skips_processors_for_filters(
    llm, runner, monkeypatch
):
    monkeypatch.undo()
    install_sampler_or_fall_back(runner)
    monkeypatch.setattr(Sampler, "apply_processors", None)
    runner.sampler.may_mask_logits[:] = False
    generate_tokens(llm, [(REQUEST[0], {"top_k": 2})], 1)
    assert runner.sampler.may_mask_logits.any()
