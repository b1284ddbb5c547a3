"""vllm-ascend's real layer, on the simulated NPU.

The simulator has neither CANN's built-in operators nor HCCL. So the layer's lookup and fill run on
the host, and the test sums the ranks. The mask runs on serveops's AscendC kernel.
"""

import inspect

import pytest
import torch

from serveops.integrations.status import get_statuses
from serveops.integrations.vllm_ascend.patch_targets import get_embedding_target
from tests.ascend.host_operators import HostOperatorMode
from tests.support.processes import run_python
from tests.support.snippets import read_snippet
from tests.vllm import embeddings
from tests.vllm.plugin import alter_source, reload_plugin

MASK_OP = "serveops::get_masked_input_and_mask"


def sum_rank_embeddings(table, ids, rank_count, monkeypatch, **options):
    embedding_sum = 0
    for rank in range(rank_count):
        embeddings.simulate_rank(monkeypatch, rank, rank_count)
        layer, npu_ids = embeddings.load_layer(table, **options).npu(), ids.npu()
        assert type(layer).__name__ == "AscendVocabParallelEmbedding"
        with torch.no_grad(), HostOperatorMode() as operator_mode:
            rank_embeddings = layer(npu_ids)
        assert rank_embeddings.is_npu
        assert operator_mode.op_names.count(MASK_OP) == (rank_count > 1)
        embedding_sum += rank_embeddings.cpu()
    return embedding_sum


@pytest.mark.parametrize(
    ("rank_count", "added_token_count"),
    [(1, 0), (2, 0), (2, embeddings.ADDED_TOKEN_COUNT), (8, embeddings.ADDED_TOKEN_COUNT)],
)
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
def test_embedding_sum_over_ranks_equals_table_rows(
    rank_count, added_token_count, id_dtype, monkeypatch
):
    table = embeddings.create_table(torch.bfloat16, added_token_count)
    ids = embeddings.list_token_ids(table, id_dtype)
    assert torch.equal(sum_rank_embeddings(table, ids, rank_count, monkeypatch), table[ids])


def test_embedding_uses_quant_method_for_quantized_table(monkeypatch):
    table = embeddings.create_table(torch.int8)
    ids = embeddings.list_token_ids(table)
    embedding_sum = sum_rank_embeddings(
        table, ids, 2, monkeypatch, quant_config=embeddings.INT8_CONFIG
    )
    assert torch.equal(embedding_sum, table[ids] * 0.5)


def test_get_statuses_reports_only_vllm_ascend():
    assert [status.name for status in get_statuses()[1:] if status.active] == [
        "vllm-ascend",
        "vllm-ascend sampler",
    ]


def test_documented_check_initializes_no_device(monkeypatch):
    monkeypatch.delenv("SERVEOPS_VLLM")
    # Excludes vllm-ascend's general plugins, which import its ops in some releases.
    monkeypatch.setenv("VLLM_PLUGINS", "ascend,serveops")
    output = run_python(
        read_snippet("vllm.md", "Check the installation", "python")
        + """
import sys, torch
from vllm.model_executor.custom_op import op_registry_oot
assert not torch.npu.is_initialized() and "serveops.backends.torch.cpu" not in sys.modules
assert "VocabParallelEmbedding" not in op_registry_oot and "vllm_ascend.ops" not in sys.modules
"""
        + read_snippet("vllm-ascend.md", "The embedding", "python"),
        timeout=300,
    )
    assert "serveops handles the vocabulary-parallel embedding of vllm-ascend\n" in output


@pytest.fixture
def get_mask_method(monkeypatch):
    """Removes the plugin's patches from the layer, and returns a getter for its mask method."""
    from vllm_ascend.ops.vocab_parallel_embedding import AscendVocabParallelEmbedding as layer_class

    [method_name] = get_embedding_target().signatures
    monkeypatch.setattr(layer_class, "__init__", inspect.unwrap(layer_class.__init__))
    monkeypatch.setattr(layer_class, method_name, None)
    embeddings.simulate_rank(monkeypatch, 0, 2)

    def create_layer_and_get_method():
        embeddings.load_layer(embeddings.create_table(torch.float32))
        return getattr(layer_class, method_name)

    return create_layer_and_get_method


def test_register_patches_layer_that_was_imported_first(get_mask_method, monkeypatch):
    reload_plugin(monkeypatch)
    masked_ids, _ = get_mask_method()(None, torch.tensor([4, 11, 12]).npu(), 4, 12, 0, 0, 0)
    assert masked_ids.tolist() == [0, 7, 0]


def test_layer_falls_back_if_library_fails_to_load(
    get_mask_method, build_failure_warning, monkeypatch, get_warnings
):
    reload_plugin(monkeypatch)
    assert get_mask_method() is None
    assert get_warnings() == [build_failure_warning]


def test_layer_falls_back_for_unknown_signature(
    get_mask_method, monkeypatch, tmp_path, get_warnings
):
    alter_source(monkeypatch, tmp_path, get_embedding_target(), "num_org_vocab_padding: int,", "")
    reload_plugin(monkeypatch)
    assert get_mask_method() is None
    [warning] = get_warnings()
    assert warning.startswith("serveops falls back to vllm-ascend's embedding: expected Ascend")
