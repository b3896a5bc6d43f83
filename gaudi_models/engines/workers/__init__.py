"""The rank processes that run an engine, and the jobs that they are given."""
