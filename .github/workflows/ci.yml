name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # The CUDA stand-in needs a CPU build of torch, which PyPI lacks for Linux. See CONTRIBUTING.md.
  PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}

jobs:
  quick:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint
      - run: make test-quick

  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      REQUIRE_GPU_TESTS: ${{ vars.TORCH_CPU_INDEX && '1' || '0' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run
