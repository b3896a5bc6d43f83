"""The verdicts. Each takes what an engine did and what is stored, and runs nothing itself."""
