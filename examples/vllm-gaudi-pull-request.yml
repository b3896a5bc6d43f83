# Judges a pull request to vllm-gaudi on a host with no card. It goes in that repository's .github/workflows/.
#
# The runner has two environments, which the repository's variables name:
#   SUITE              a clone of gaudi-models, after `make install`, with the known failures that you have declared
#   VLLM_GAUDI_PYTHON  an interpreter that has vLLM and vllm-gaudi, as docs/vllm-gaudi.md describes
# A pull request's code runs on that host, so give each job a fresh one.
name: Emulated card

on: pull_request

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  judge:
    name: ${{ matrix.family }} on ${{ matrix.ranks }} of ${{ matrix.card }}
    runs-on: [self-hosted, cpu]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { family: llama, ranks: 1, card: gaudi2 }
          - { family: mistral, ranks: 2, card: gaudi3 }
          - { family: qwen3_moe, ranks: 1, card: gaudi3 }
    steps:
      - uses: actions/checkout@v4
        with:
          path: change
          persist-credentials: false
      - name: Judge the change
        working-directory: ${{ vars.SUITE }}
        env:
          PYTHONPATH: ${{ github.workspace }}/change # It takes the place of the installed vllm-gaudi.
          VLLM_GAUDI_PYTHON: ${{ vars.VLLM_GAUDI_PYTHON }}
        run: >
          .venv/bin/pytest --report-dir="$GITHUB_WORKSPACE/reports"
          --engine vllm --engine-python="$VLLM_GAUDI_PYTHON" --device hpu-emulated --emulated-card ${{ matrix.card }}
          --world-size ${{ matrix.ranks }} -k ${{ matrix.family }}-tiny
      - name: Show the summary
        if: ${{ !cancelled() && hashFiles('reports/summary.md') != '' }}
        run: cat reports/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports-${{ matrix.family }}
          path: reports/
