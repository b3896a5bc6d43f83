"""Adapters that PEFT saved: LoRA is merged while the weights load, and a prefix joins the cache."""
