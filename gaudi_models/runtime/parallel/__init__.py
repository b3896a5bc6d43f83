"""Tensor parallelism: starting ranks, joining them, and dealing out a model's weights."""
