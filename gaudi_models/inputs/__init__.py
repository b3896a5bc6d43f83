"""What users bring: checkpoints, tokenizers, prompts, adapters and task data."""

DATA_VARIABLE = "GAUDI_MODELS_EVAL_DATA"
