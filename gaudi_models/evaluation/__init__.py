"""lm-eval on these models: the model class, and lm-eval's own tasks with data from the hub or a folder."""

DATA_VARIABLE = "GAUDI_MODELS_EVAL_DATA"
DEFAULT_BUCKETS = (16, 32, 64, 128, 189, 284, 384)
