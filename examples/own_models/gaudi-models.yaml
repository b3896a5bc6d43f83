# Run `pytest` in this folder, or `gaudi-models check --models gaudi-models.yaml`. Paths start from this file.
version: 1

models:
  - name: smol
    checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
    flags: --bf16 --use_kv_cache --use_flash_attention --trim_logits
    ranks: [1, 2]
    prompts: prompts.jsonl

  - name: smol_stock
    checkpoint: HuggingFaceTB/SmolLM2-135M-Instruct
    engine: transformers
    ranks: 1
    tasks: [piqa]

  - checkpoint: openai-community/gpt2
    engine: transformers
    ranks: 1

  # A server is judged as it is configured.
  # - name: production
  #   checkpoint: /models/Llama-3.1-8B-Instruct
  #   engine: openai
  #   flags: --base_url http://localhost:8000/v1
  #   prompts: prompts.jsonl
