"""One GPTQ weight, for the loader that reads a layer at a time."""

from gaudi_models.suite.reference.formats.gptq import dequantized

__all__ = ["dequantized"]
