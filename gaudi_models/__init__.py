"""LLM implementations for Intel Gaudi, CPU and CUDA, with a regression and accuracy suite.

Nothing here imports torch: Gaudi's execution mode has to be set before that happens.
"""

__version__ = "0.1.0"
