name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      cuda:
        description: Also test on a self-hosted runner labelled cuda
        type: boolean
      paddle-gpu:
        description: Also test on a self-hosted runner labelled paddle-gpu
        type: boolean
      npu:
        description: Also test on a self-hosted runner labelled npu
        type: boolean

permissions:
  contents: read

jobs:
  sessions:
    runs-on: ubuntu-24.04
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v6
      - id: list
        run: echo "names=$(make list-sessions | jq --compact-output '[.[].name] | unique')" >> "$GITHUB_OUTPUT"

  hosted:
    needs: sessions
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.sessions.outputs.names) }}
    env:
      # The default torch wheel brings gigabytes of CUDA libraries.
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v6
      - name: Cache downloads
        uses: actions/cache@v5
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/rattler
            ~/.cache/uv
          key: downloads-${{ matrix.session }}-${{ hashFiles('noxfile.py', 'pyproject.toml', 'tests/**/requirements*.txt') }}
      - name: Cache built libraries
        uses: actions/cache@v5
        with:
          path: .nox/build-cache
          key: libraries-${{ matrix.session }}-${{ hashFiles('noxfile.py', 'CMakeLists.txt', 'cmake/**', 'csrc_*/**', 'tests/ascend/simulator/**') }}
      - run: make test-${{ matrix.session }}

  cuda:
    if: inputs.cuda
    runs-on: [self-hosted, cuda]
    steps:
      - uses: actions/checkout@v6
      - run: make test-cuda

  paddle-gpu:
    if: inputs.paddle-gpu
    runs-on: [self-hosted, paddle-gpu]
    env:
      # The runner's uv must know Paddle's own index, which is where this wheel comes from.
      SERVEOPS_TEST_PADDLE: paddlepaddle-gpu==3.3.1
    steps:
      - uses: actions/checkout@v6
      - run: make test-paddle
      - run: .nox/environments/paddle-*/bin/serveops selfcheck --device paddle:gpu

  npu:
    if: inputs.npu
    runs-on: [self-hosted, npu]
    env:
      # torch-npu aborts at import beside a CUDA build of torch.
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v6
      - run: make test-ascend
      - run: .nox/environments/ascend-*/bin/serveops selfcheck --device torch:npu
