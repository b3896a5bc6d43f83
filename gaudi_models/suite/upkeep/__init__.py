"""Keeping the baselines folder: what is in it, what changed, what is stale."""
