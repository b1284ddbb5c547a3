from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import envs
from vllm.distributed import parallel_state
from vllm.lora.layers import VocabParallelEmbeddingWithLoRA
from vllm.model_executor.layers import vocab_parallel_embedding as upstream

import serveops
from serveops.integrations.common import vllm_worker
from tests.vllm.embeddings import (
    ADDED_TOKEN_COUNT,
    Int8Method,
    create_table,
    list_token_ids,
    load_layer,
    simulate_rank,
)
from tests.vllm.plugin import reload_plugin


@pytest.fixture(autouse=True)
def loaded_plugin(isolated_registries, monkeypatch):
    reload_plugin(monkeypatch)


def run_and_compare_forward(layer, ids, *, expected_call_count):
    """Returns the layer's result, which must equal that of vLLM's own forward."""
    kernel = serveops.vocab_parallel_embedding
    with mock.patch("serveops.vocab_parallel_embedding", wraps=kernel) as kernel_spy:
        with torch.compiler.set_stance("force_eager"):
            embeddings, expected = layer(ids), upstream.VocabParallelEmbedding.forward(layer, ids)
        assert kernel_spy.call_count == expected_call_count
    assert embeddings.dtype == expected.dtype
    assert torch.equal(embeddings.view(torch.int8), expected.view(torch.int8))
    return embeddings


@pytest.mark.parametrize("rank_count", [1, 2, 8])
@pytest.mark.parametrize("added_token_count", [0, ADDED_TOKEN_COUNT])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_forward_equals_upstream_on_each_rank(rank_count, added_token_count, dtype, monkeypatch):
    table = create_table(dtype, added_token_count)
    for ids in (
        list_token_ids(table),
        list_token_ids(table, torch.int32).view(2, -1),
        list_token_ids(table)[:0],
    ):
        embedding_sum = 0
        for rank in range(rank_count):
            simulate_rank(monkeypatch, rank, rank_count)
            embedding_sum += run_and_compare_forward(
                load_layer(table), ids, expected_call_count=rank_count > 1
            ).float()
        if (
            rank_count > 1 or not added_token_count
        ):  # A single rank of vLLM does not skip the padding.
            assert torch.equal(embedding_sum, table.float()[ids])


def test_forward_uses_upstream_for_quantized_table(monkeypatch):
    table, embedding_sum = create_table(torch.int8), 0
    for rank in range(2):
        simulate_rank(monkeypatch, rank, 2)
        layer = load_layer(table, quant_method=Int8Method())
        embedding_sum += run_and_compare_forward(
            layer, list_token_ids(table), expected_call_count=0
        )
    assert torch.equal(embedding_sum, table.flip(0) * 0.5)


@pytest.mark.parametrize("reduce_results", [True, False])
def test_forward_reduces_in_parallel_group_if_requested(reduce_results, monkeypatch):
    simulate_rank(monkeypatch, 0, 1)
    group = SimpleNamespace(
        rank_in_group=1, world_size=2, all_reduce=lambda embeddings: embeddings + 1
    )
    table = create_table(torch.float32)
    layer = load_layer(table, parallel_group=group, reduce_results=reduce_results)
    embeddings = run_and_compare_forward(layer, torch.tensor([600]), expected_call_count=1)
    assert torch.equal(embeddings[0], table[600] + reduce_results)


def test_layer_class_is_recognized_by_lora_and_quantization(monkeypatch):
    simulate_rank(monkeypatch, 0, 2)
    layer = load_layer(create_table(torch.float32))
    assert VocabParallelEmbeddingWithLoRA.can_replace_layer(layer, None, [])
    assert type(layer) is not upstream.VocabParallelEmbedding
    assert type(layer).__name__ == "VocabParallelEmbedding"
    assert type(upstream.ParallelLMHead(64, 8)) is upstream.ParallelLMHead


def test_init_loads_kernels_only_with_several_ranks(monkeypatch):
    with (
        mock.patch("serveops.load") as load,
        mock.patch.dict(vllm_worker.load_failures, clear=True),
    ):
        for rank_count in (1, 2):
            simulate_rank(monkeypatch, 0, rank_count)
            load_layer(create_table(torch.float32))
            assert load.call_count == rank_count - 1


def test_forward_falls_back_if_library_fails_to_load(
    build_failure_warning, monkeypatch, get_warnings
):
    factor_with_kernels = envs.compile_factors()["SERVEOPS_VLLM"]
    table = create_table(torch.float32)
    for rank in range(2):
        simulate_rank(monkeypatch, rank, 2)
        run_and_compare_forward(load_layer(table), list_token_ids(table), expected_call_count=0)
    assert get_warnings() == [build_failure_warning]
    assert envs.compile_factors()["SERVEOPS_VLLM"] != factor_with_kernels


def run_rank(rank, store_url):
    torch.set_num_threads(1)
    parallel_state.init_distributed_environment(2, rank, store_url, rank, "gloo")
    parallel_state._TP = parallel_state.init_model_parallel_group([[0, 1]], rank, "gloo")
    parallel_state._PP = parallel_state._TP
    assert vllm_worker.agree_on_sampler("sampler", None, "cpu")
    assert not vllm_worker.agree_on_sampler("sampler", "no compiler" if rank else None, "cpu")
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        table = create_table(dtype, ADDED_TOKEN_COUNT)
        layer = load_layer(table)
        compiled_layer = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        for ids in (list_token_ids(table), list_token_ids(table)[::100]):
            expected = table.float()[ids]
            assert torch.equal(
                run_and_compare_forward(layer, ids, expected_call_count=1).float(), expected
            )
            assert torch.equal(compiled_layer(ids).float(), expected)


def test_two_processes_reduce_embedding_and_agree_on_sampler(tmp_path):
    store_url = (tmp_path / "store").as_uri()
    torch.multiprocessing.start_processes(run_rank, [store_url], 2, start_method="fork")
