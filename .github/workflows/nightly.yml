# Needs runners labelled gaudi and cards-N, the variable GAUDI_IMAGE and the secret HF_TOKEN: see docs/nightly.md.
name: Gaudi nightly

on:
  schedule:
    - cron: "17 1 * * *"
  workflow_dispatch:
    inputs:
      tier:
        description: full adds the published checkpoints
        type: choice
        options: [small, full]
      record_thresholds:
        description: Record throughput thresholds, and upload them to be committed
        type: boolean

permissions:
  contents: read

concurrency:
  group: gaudi-nightly

jobs:
  test:
    name: ${{ matrix.cards }} cards
    if: vars.GAUDI_IMAGE != '' || github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, gaudi, "cards-${{ matrix.cards }}"]
    timeout-minutes: 720
    strategy:
      fail-fast: false
      matrix:
        cards: [1, 4, 8]
    container:
      image: ${{ vars.GAUDI_IMAGE }}
      options: --runtime=habana --cap-add=sys_nice --ipc=host
      env:
        HABANA_VISIBLE_DEVICES: all
        HF_HOME: /hub
      volumes:
        - gaudi-models-hub:/hub
        - /tmp/gaudi-models-cards:/tmp/gaudi-models-cards # card locks, shared by the host's containers
    defaults:
      run:
        shell: bash
    env:
      TIER: ${{ inputs.tier || vars.GAUDI_TIER || 'small' }}
      BUDGET: ${{ vars.GAUDI_BUDGET || '7h' }} # within the step's own timeout
      MODE: ${{ vars.GAUDI_MODE }}
      CARDS: ${{ matrix.cards }} # a runner with fewer fails
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Let git read the checkout, which another user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Say that the run has not finished
        run: make hpu_unfinished
      - name: Fetch the earlier runs
        uses: actions/cache/restore@v4
        with:
          path: |
            reports/*/history
            reports/*/first_seen.json
          key: history-${{ matrix.cards }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-${{ matrix.cards }}-
      - name: Install beside the container's torch
        timeout-minutes: 30
        run: make hpu_environment
      - name: Check the cards
        id: doctor
        timeout-minutes: 20
        run: mkdir -p reports && .venv-hpu/bin/python -m gaudi_models doctor --device hpu | tee reports/doctor.txt
      - name: Record throughput thresholds
        if: inputs.record_thresholds
        timeout-minutes: 180
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: make hpu_thresholds && cp -r baselines/throughput reports/
      - name: Test
        if: ${{ !cancelled() && steps.doctor.outcome != 'skipped' }}
        timeout-minutes: 480
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: make test_hpu ARGS="--budget $BUDGET ${MODE:+--hpu-mode $MODE}" 2>&1 | tee reports/test_hpu.txt
      - name: Show the summaries
        if: always()
        run: find reports -name summary.md -exec cat {} + >> "$GITHUB_STEP_SUMMARY"
      - name: Keep this run for the next
        if: always()
        uses: actions/cache/save@v4
        with:
          path: |
            reports/*/history
            reports/*/first_seen.json
          key: history-${{ matrix.cards }}-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports-${{ matrix.cards }}-cards
          path: reports/
