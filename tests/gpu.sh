#!/usr/bin/env bash
# Checks the CUDA kernels on a GPU, with no nox and no network. Runs the named steps, or every check.
set -uo pipefail
cd "$(dirname "$0")/.."
export SERVEOPS_TEST_DEVICES=cuda

run_build() {
  python -m serveops build torch --device cuda
}

run_suite() {
  OMP_NUM_THREADS=2 python -m pytest -q --tb=short -n auto --maxprocesses 14 tests/torch \
    --ignore-glob '*past_2_31*'
}

# Apart from the rest, since each takes most of the GPU's memory.
run_large() {
  python -m pytest -q --tb=short tests/torch/cuda -k past_2_31
}

# SERVEOPS_SANITIZE_TESTS, a `pytest -k` expression, selects a subset.
run_sanitize() {
  local runs=() status=0 port=49152 tool shard directory
  directory=$(mktemp -d)
  python -m pytest -q --collect-only tests/torch -m compute_sanitizer \
    -k "${SERVEOPS_SANITIZE_TESTS:-}" > "$directory/ids" || return
  # The sampling cases of 70,000 rows are excluded: a block for each row is too slow here.
  local slow='(sample|mask|logprobs|penalties_|adjust_logits|head)-70000'
  # racecheck follows every access to shared memory, and does not finish these in minutes.
  local slower='at_every_cluster_size|top_p_candidates|2500_rules|finite_logprobs.152064'
  slower+='|mixed_batch.cuda-8|head-int32_overflow'
  # The tests copy whole results to the host, with the padding rows that adjust_logits leaves unset.
  for tool in memcheck 'racecheck --kernel-name kns=serveops' 'initcheck --check-api-memory-access no'; do
    local name=${tool%% *} excluded=$slow shard_count=3
    [ "$name" != racecheck ] || { excluded="$slow|$slower" shard_count=10; }
    # Under racecheck, pytest-xdist's workers can hang at start-up, so each shard is a command.
    grep :: "$directory/ids" | grep -Ev "$excluded" |
      split --number="r/$shard_count" --elide-empty-files - "$directory/$name-"
    for shard in "$directory/$name"-*; do
      port=$((port + 10))
      # With the caching allocator, an access just outside a tensor would still be inside a block.
      PYTORCH_NO_CUDA_MEMORY_CACHING=1 SERVEOPS_FUZZ_CASES=${SERVEOPS_FUZZ_CASES:-1000} OMP_NUM_THREADS=1 \
        compute-sanitizer --tool $tool --port $port --error-exitcode 1 \
        python -m pytest -q --tb=short "@$shard" > >(sed -u "s/^/${shard##*/}: /") &
      runs+=($!)
    done
  done
  for run in "${runs[@]}"; do wait "$run" || status=1; done
  rm -r "$directory"
  return $status
}

run_demo() {
  python -m serveops demo --device torch:cuda
}

# Only when named, and with nothing else on the GPU.
run_measure() {
  local output_directory=${SERVEOPS_RESULTS:-build/benchmarks} status=0
  mkdir -p "$output_directory"
  python -m serveops bench --neighbours --json "$output_directory/ops.json" || status=1
  python examples/benchmark_engine.py > "$output_directory/engine.json" || status=1
  python -m serveops.bench.prefill > "$output_directory/prefill.json" || status=1
  return $status
}

[ $# -gt 0 ] || set -- build suite large sanitize demo
failed=0
for step in "$@"; do "run_$step" || failed=1; done
exit $failed
