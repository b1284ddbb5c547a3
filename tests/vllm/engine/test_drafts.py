"""Drafts that share the target's noise, in whole engines."""

import pytest
import torch
import transformers

import serveops
from serveops.integrations.vllm import drafter, patch_targets
from tests.vllm.engine.engines import (
    SEEDED_SETTINGS,
    generate_tokens,
    get_runner,
    record_token_counts,
    sample_reference_tokens,
    start_engine,
)
from tests.vllm.plugin import alter_source

PROMPT = {"prompt_token_ids": [7, 8, 9]}
VOCAB_SIZE = 256
MODEL_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
# The ids of a reduced draft vocabulary.
DRAFT_IDS = torch.arange(3, VOCAB_SIZE, 4)


@pytest.fixture(scope="class")
def llm(tiny_model):
    """An engine with `tiny_model` as both the target and the draft model, and 3 drafts per step."""
    speculative_config = {"model": tiny_model, "num_speculative_tokens": 3}
    return start_engine(tiny_model, speculative_config=speculative_config)


class TestDraftModel:
    def test_engine_accepts_every_draft_and_keeps_text_when_models_are_equal(
        self, llm, tiny_model, monkeypatch
    ):
        token_counts = record_token_counts(llm, monkeypatch)
        unseeded_settings = {"temperature": 2, "top_k": 3}
        tokens, _ = generate_tokens(
            llm, [(PROMPT, SEEDED_SETTINGS), (PROMPT, unseeded_settings)], 9
        )
        assert sorted(token_counts) == [1] * 2 + [4] * 4
        reference_model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
        assert tokens == sample_reference_tokens(reference_model, (7, 8, 9), 9)

    def test_sampler_tables_keep_addresses_as_requests_are_added(self, llm, monkeypatch):
        """A captured graph reads the tables at the addresses that they had during capture."""
        addresses, sample = set(), serveops.sample
        seeds_address = get_runner(llm).speculator.seeds.data_ptr()

        def record_addresses_and_sample_tokens(logits, seeds, steps, **tables):
            if seeds.data_ptr() == seeds_address:
                addresses.add(tuple(table.data_ptr() for table in tables.values()))
            return sample(logits, seeds, steps, **tables)

        monkeypatch.setattr(serveops, "sample", record_addresses_and_sample_tokens)
        for top_k in (2, 3):
            generate_tokens(llm, [(PROMPT, {"top_k": top_k})], 1)
        assert len(addresses) == 1

    def test_sample_draft_gives_valid_ids_for_padding_and_nan_rows(self, llm):
        speculator = get_runner(llm).speculator
        hidden_states = torch.tensor([1.0, torch.nan])[:, None].repeat(1, 64)
        arguments = torch.tensor([0, 0]), torch.tensor([-1, 0]), speculator.temperature
        tokens = speculator.sample_draft(hidden_states, *arguments, speculator.seeds, None, None)
        assert tokens.tolist() == [0, 0]

    @pytest.mark.parametrize("cause", ["use_local_argmax_reduction", "sample_draft"])
    def test_install_draft_sampler_warns_once_for_unsupported_speculator(
        self, llm, cause, monkeypatch, tmp_path, get_warnings
    ):
        runner = get_runner(llm)
        monkeypatch.delitem(vars(runner.speculator), "sample_draft")
        if cause == "sample_draft":
            alter_source(
                monkeypatch, tmp_path, patch_targets.SPECULATOR, "num_steps: int", "n: int"
            )
        else:
            monkeypatch.setattr(runner.speculator.speculative_config, cause, True)
        drafter.install_draft_sampler(runner.speculator, runner.sampler)
        assert not drafter.has_draft_sampler(runner.speculator)
        [warning] = get_warnings()
        assert warning.startswith("serveops falls back to greedy drafts: ")
        assert cause in warning


def start_eagle3_engine(directory):
    architectures = ["LlamaForCausalLM"], ["LlamaForCausalLMEagle3"]
    target_config = transformers.LlamaConfig(
        **MODEL_SIZES, num_hidden_layers=8, architectures=architectures[0]
    )
    draft_config = transformers.LlamaConfig(
        **MODEL_SIZES, num_hidden_layers=1, architectures=architectures[1]
    )
    draft_config.draft_vocab_size = len(DRAFT_IDS)
    target_config.save_pretrained(directory / "target")
    draft_config.save_pretrained(directory / "draft")
    speculative_config = {
        "method": "eagle3",
        "model": str(directory / "draft"),
        "num_speculative_tokens": 3,
    }
    llm = start_engine(
        str(directory / "target"), load_format="dummy", speculative_config=speculative_config
    )
    offsets = get_runner(llm).speculator.model.draft_id_to_target_id
    offsets.data = DRAFT_IDS - torch.arange(len(DRAFT_IDS))
    return llm


def start_mtp_engine(directory):
    config = transformers.Qwen2Config(
        **MODEL_SIZES, num_hidden_layers=1, num_nextn_predict_layers=1
    )
    config.architectures = ["MiMoForCausalLM"]
    config.save_pretrained(directory)
    speculative_config = {"method": "mtp", "num_speculative_tokens": 3}
    return start_engine(str(directory), load_format="dummy", speculative_config=speculative_config)


@pytest.mark.parametrize(
    "start_draft_engine", [start_eagle3_engine, start_mtp_engine], ids=["eagle3", "mtp"]
)
def test_drafter_uses_target_positions_and_token_ids(start_draft_engine, tmp_path, monkeypatch):
    """With equal logits for `DRAFT_IDS` in both models, the noise alone selects each token."""
    llm = start_draft_engine(tmp_path)

    def replace_logits(module, inputs, logits):
        if logits.shape[1] == len(DRAFT_IDS):
            return torch.zeros_like(logits)
        return torch.full_like(logits, -torch.inf).index_fill_(1, DRAFT_IDS, 0)

    runner = get_runner(llm)
    for module in {*runner.model.modules(), *runner.speculator.model.modules()}:
        if type(module).__name__ == "LogitsProcessor":
            module.register_forward_hook(replace_logits)
    token_counts = record_token_counts(llm, monkeypatch)
    [tokens] = generate_tokens(llm, [(PROMPT, {"seed": 1})], 9)
    assert token_counts == [1, 4, 4]
    assert len(set(tokens)) > 5
