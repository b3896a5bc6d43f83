"""The regression suite: cases, the rank pool, the reference, baselines and the three gates."""
