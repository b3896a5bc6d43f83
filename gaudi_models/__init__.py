"""LLM implementations for Intel Gaudi, CPU and CUDA, with a regression and accuracy suite.

Nothing here imports torch: Gaudi's execution mode has to be set before that happens.
"""

from gaudi_models.api import from_pretrained
from gaudi_models.errors import GaudiModelsError

__all__ = ["GaudiModelsError", "from_pretrained"]
__version__ = "0.1.0"
