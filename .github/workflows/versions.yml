name: Versions

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        only: [oldest, middle, newest]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # This Python only runs uv, which fetches the one that the suite runs on.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-versions
        env:
          ONLY: ${{ matrix.only }}
