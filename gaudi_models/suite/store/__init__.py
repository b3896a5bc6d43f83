"""The formats of the baselines, their folder, and the known failures."""
