"""Sparing a process the garbage collector's passes over torch and transformers, which hold many objects."""

import atexit
import gc

_YOUNG_PASSES_TO_A_FULL_ONE = 100


def spare_the_collector() -> None:
    """For a process that is ours. Young cycles, which may hold a step's tensors, are freed as often as before."""
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_PASSES_TO_A_FULL_ONE)
    atexit.register(gc.freeze)
