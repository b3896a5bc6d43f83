"""Servers as engines: one that runs already, and a vLLM that the suite starts."""
