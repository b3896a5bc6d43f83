name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: cpu
            python: "3.11"
            command: make lint test
          - name: emulator
            python: "3.11"
            command: make install && .venv/bin/pytest -n 2 --device hpu-emulated --tier tiny
          - name: optimum-habana
            python: "3.11"
            command: make test_peers ARGS="-k optimum_habana"
          - name: gaudi-1.24
            python: "3.12"
            command: make test_gaudi_stack
          - name: gaudi-1.22
            python: "3.10"
            command: make test_gaudi_stack STACK=1.22
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints*.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface
          key: hub-${{ matrix.name }}-${{ hashFiles('baselines/**') }}
      - run: ${{ matrix.command }}
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('reports/summary.md') != '' }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports-${{ matrix.name }}
          path: reports/
          if-no-files-found: ignore
